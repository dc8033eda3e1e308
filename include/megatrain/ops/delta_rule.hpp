// The gated delta rule. Each head has a state S, a matrix that maps keys to values, which starts at zero in
// each sample. A token lets it decay by a, corrects what it holds for the token's key with strength b, and
// reads it:
//
//   u = b (v - a S^T k)        S <- a S + k u^T        o = S^T q
//
// It runs in chunks of 64 tokens, on batched products: see delta/forward.hpp. Only the state at the start of
// each span of chunks is left for the backward pass, which finds each chunk's again.
#pragma once

#include "megatrain/ops/combine.hpp"
#include "megatrain/ops/delta/backward.hpp"

namespace megatrain {
namespace detail {

inline void check_delta(const DeltaShape& s) {
  require(s.key_heads > 0 && s.value_heads > 0 && s.key_size > 0 && s.value_size > 0 && s.span_chunks > 0,
          "delta rule: the numbers and sizes of heads, and the span, must be positive");
  require(s.value_heads % s.key_heads == 0, "delta rule: ", s.key_heads, " key heads do not divide ",
          s.value_heads, " value heads");
}

/// A micro-batch's spans, and a state for each of its rows and heads.
class DeltaSpans {
 public:
  DeltaSpans(const DeltaShape& shape, const Sequences& sequences) : shape_(shape), sequences_(sequences) {
    check_delta(shape);
    require(sequences.tokens() > 0 && sequences.positions.size == sequences.tokens(),
            "delta rule: it needs sequences, with a position for each token");
  }

  [[nodiscard]] Index count() const { return ceil_div(sequences_.length, shape_.span_chunks * chunk_tokens); }
  [[nodiscard]] Index state_rows() const { return sequences_.count * shape_.value_heads * shape_.key_size; }

  [[nodiscard]] ChunkGrid operator[](Index span) const {
    const Index before = span * shape_.span_chunks;
    return {static_cast<int>(sequences_.count), static_cast<int>(shape_.value_heads),
            static_cast<int>(lesser(shape_.span_chunks, ceil_div(sequences_.length, chunk_tokens) - before)),
            sequences_.length, before * chunk_tokens};
  }

  template <class Stream>
  Blocks<float> zero_state(Stream& stream, Scratch& scratch) const {
    const Blocks<float> state(scratch, sequences_.count * shape_.value_heads, shape_.key_size,
                              shape_.value_size);
    combine(stream, state.all, 0, Matrix<float>{});
    return state;
  }

  /// That at the start of a span. The first span's is absent.
  [[nodiscard]] Matrix<float> start_of(Matrix<float> states, Index span) const {
    return span == 0 ? Matrix<float>{} : states.slice_rows((span - 1) * state_rows(), state_rows());
  }

 private:
  DeltaShape shape_;
  Sequences sequences_;
};

}  // namespace detail

/// Of the matrix `states` below, which has `value_size` columns.
inline Index delta_state_rows(const DeltaShape& shape, const Sequences& sequences) {
  const detail::DeltaSpans spans(shape, sequences);
  return (spans.count() - 1) * spans.state_rows();
}

/// Sets `out`, and the `states` that the backward pass needs.
template <class Stream, class T>
void delta_rule(Stream& stream, Scratch scratch, const DeltaShape& shape, const Sequences& sequences,
                Matrix<T> out, Matrix<float> states, const DeltaInputs<T>& in) {
  const detail::DeltaSpans spans(shape, sequences);
  const auto state = spans.zero_state(stream, scratch);
  for (Index i = 0; i < spans.count(); ++i) {
    if (i > 0) combine(stream, spans.start_of(states, i), 1, state.all);
    Scratch own = scratch;
    const detail::DeltaSpan<T> span(own, shape, spans[i]);
    span.advance(stream, state, in, sequences.positions);
    span.read_out(stream, out);
  }
}

/// Sets `grads`, which may lie where `in` does. Its `strength` is the gradient of the strength's logarithm.
template <class Stream, class T>
void delta_rule_backward(Stream& stream, Scratch scratch, const DeltaShape& shape, const Sequences& sequences,
                         const DeltaInputs<T>& grads, ConstMatrix<T> out_grad, Matrix<float> states,
                         const DeltaInputs<T>& in) {
  const detail::DeltaSpans spans(shape, sequences);
  const auto state = spans.zero_state(stream, scratch);
  const auto state_grad = spans.zero_state(stream, scratch);
  for (Index i = spans.count() - 1; i >= 0; --i) {
    combine(stream, state.all, 1, spans.start_of(states, i));
    Scratch own = scratch;
    const detail::DeltaSpan<T> span(own, shape, spans[i]);
    const detail::DeltaSpanGrads<T> backward(own, shape, span);
    span.advance(stream, state, in, sequences.positions);
    backward.retreat(stream, state_grad, out_grad);
    backward.scatter(stream, grads, sequences.positions);
  }
}

}  // namespace megatrain
