// The mixer of a transformer. heads.hpp has the work between its two projections.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/layers/parts/heads.hpp"
#include "megatrain/layers/parts/linear.hpp"
#include "megatrain/ops/output_gate.hpp"

namespace megatrain {

/// Self-attention, as a mixer for a `Block`. It is causal unless `shape.mask` says otherwise:
///
///     q, k, v = qkv(x)
///     y       = out(attention(RoPE(q_norm(q)), RoPE(k_norm(k)), v_norm(v)))
///
/// Save level 1 holds attention's output, and level 2 the queries, keys and values. With two heads of 16:
///
///     Attention{.shape = {2, 2, 16}, .qkv = {32, {{"qkv", 96}}}, .rope = Rope{}, .out = {32, {{"out", 32}}}}
struct Attention {
  AttentionShape shape{};
  Linear qkv{};  ///< Its output has the queries, the keys and the values side by side.
  /// Each of these two norms is absent, as wide as one head, or as wide as all its heads together.
  Normalization q_norm{};
  Normalization k_norm{};
  std::optional<Rope> rope{};
  Linear out{};
  std::string sinks{};     ///< Names a tensor of `Sinks`, with one score a head. Empty means none.
  Normalization v_norm{};  ///< It is absent, or as wide as one head.
  /// If set, each query head in the output of `qkv` is followed by a gate of the same size. The gate's
  /// sigmoid multiplies that head's output.
  bool gated = false;
  /// If set, `qkv` gives no values. The keys, before their norm and RoPE, serve as values too.
  bool keys_as_values = false;
  QueryGrowth query_growth{};

  /// What `start` leaves for `finish` and `backward`.
  template <class T>
  struct State {
    detail::Heads<T> heads;
    Matrix<T> gates;  ///< It has no columns unless the attention is `gated`.
  };

  [[nodiscard]] std::vector<Param> params() const {
    detail::check_attention(shape);
    detail::require(shape.value_head_size() == shape.head_size,
                    "attention: only a LatentAttention can have values of another size than its keys");
    detail::require(qkv.width() == gate_width() + shape.query_width() + projected_kv_width() &&
                        out.inputs == shape.query_width(),
                    "attention: projections to ", qkv.width(), " and from ", out.inputs,
                    " do not fit its heads");
    const auto check_width = [&](const Normalization& norm, Index widest) {
      detail::require(!norm.present() || norm.width == shape.head_size || norm.width == widest,
                      "attention: '", norm.name, "' must be as wide as a head, not ", norm.width);
    };
    check_width(q_norm, shape.query_width());
    check_width(k_norm, shape.kv_width());
    check_width(v_norm, shape.head_size);
    detail::require(query_growth.period >= 1, "attention: queries cannot grow every ", query_growth.period,
                    " tokens");
    std::vector<Param> all = params_of(qkv, q_norm, k_norm, v_norm, out);
    if (!sinks.empty()) all.push_back({.name = sinks, .shape = {shape.heads}, .init = qkv.init});
    return all;
  }

  /// The cache has each token's prepared keys and values, as far back as the window reaches. Without a
  /// mask a new token would change all earlier ones, so no cache could serve.
  [[nodiscard]] bool decodes() const { return shape.mask != AttentionMask::none; }

  /// Computes the heads' outputs, as far as they and their inputs were not saved.
  template <class Stream, class T>
  State<T> start(Pass<Stream, T>& pass, MixerInput<T>& input) const {
    std::optional<std::size_t> sinks_param;
    if (!sinks.empty()) sinks_param = pass.weights.layout().number(sinks, "");
    const detail::HeadSteps<T> steps(pass, *this);
    detail::Heads<T> heads(pass, input, shape, steps, sinks_param);
    const Matrix<T> gates = pass.keep(2, gate_width()).value;

    if (heads.qkv().missing) {
      input.forward(pass, [&, this](const Pass<Stream, T>& run_pass, const TokenRun& run) {
        project(run_pass, run(heads.qkv().value), run(gates));
      });
    }
    std::optional<CachedHeads<T>> cached;
    if (pass.cache.active()) cached = CachedHeads<T>::take(pass.cache, shape);
    if (pass.cache.decoding()) {
      heads.decode(pass, rope, *cached);
    } else {
      heads.attend(pass, cached);
    }
    return {std::move(heads), gates};
  }

  template <class Stream, class T>
  void finish(Pass<Stream, T> pass, const State<T>& state, const TokenRun& run, Matrix<T> y,
              ConstMatrix<T> residual) const {
    const Matrix<T> heads_output = gated_output(pass, state, run);
    out.forward(pass, y, heads_output, residual);
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T> pass, const State<T>& state, const MixerInput<T>& input) const {
    // 1. The gradient goes back through `out` and the gates. The heads ask for it, a group of them at a time.
    const auto set_output_grad = [&, this](const BackwardPass<Stream, T>& heads_pass, Index first_col,
                                           Matrix<T> grad) {
      const Matrix<T> gates = state.gates;
      const Matrix<T> output = state.heads.output();
      for (const TokenRun& run : input.runs()) {
        BackwardPass<Stream, T> run_pass = heads_pass;
        const auto through_out = out.backward(run_pass, run(pass.output_grad));
        // The gradient of the weights covers all heads, so only the first group adds it.
        if (first_col == 0) through_out.to_weights(gated_output(run_pass, state, run));
        through_out.to_input(run(grad), first_col);
        if (!gated) continue;
        // This kernel also overwrites the gates with their gradient.
        const detail::GateElementsBackward<T> through_gates{run(grad),
                                                            run(gates.slice_cols(first_col, grad.cols)),
                                                            run(output.slice_cols(first_col, grad.cols))};
        for_each_pack(run_pass.stream, run.count, grad.cols, through_gates);
      }
    };

    // 2. It goes back through attention, RoPE and the heads' norms.
    const Matrix<T> qkv_grad = state.heads.backward(pass, set_output_grad);

    // 3. It goes back through `qkv`.
    input.backward(pass, [&, this](const BackwardPass<Stream, T>& run_pass, const TokenRun& run) {
      project_backward(run_pass, run(qkv_grad), run(state.gates));
    });
  }

 private:
  enum class Direction : bool { split, join };

  [[nodiscard]] Index gate_width() const { return gated ? shape.query_width() : 0; }
  [[nodiscard]] Index projected_kv_width() const { return (keys_as_values ? 1 : 2) * shape.kv_width(); }

  /// Returns the memory for the output of `qkv`, or for its gradient. That is `heads` itself, unless gates
  /// lie between the query heads.
  template <class Stream, class T>
  Matrix<T> projection_memory(Pass<Stream, T>& pass, Matrix<T> heads) const {
    return gated ? pass.temporary(qkv.width()) : heads.slice_cols(0, qkv.width());
  }

  /// Splits the output of a gated `qkv` into `heads` and `gates`, or joins their gradients again.
  template <class Stream, class T>
  void move_gates(Stream& stream, Direction direction, Matrix<T> projected, Matrix<T> heads,
                  Matrix<T> gates) const {
    const bool splits = direction == Direction::split;
    const detail::MoveGatedHeads<T> move{projected, heads, gates, static_cast<int>(shape.head_size), splits};
    for_each_pack(stream, heads.rows, 2 * shape.heads * move.padded(), move);
    const Matrix<T> projected_kv = projected.slice_cols(2 * gates.cols, projected_kv_width());
    const Matrix<T> kv = heads.slice_cols(gates.cols, projected_kv.cols);
    if (splits) {
      cast(stream, kv, projected_kv);
    } else {
      cast(stream, projected_kv, kv);
    }
  }

  /// Sets `heads` to the queries, keys and values side by side, and sets the `gates`.
  template <class Stream, class T>
  void project(Pass<Stream, T> pass, Matrix<T> heads, Matrix<T> gates) const {
    const Matrix<T> projected = projection_memory(pass, heads);
    qkv.forward(pass, projected, pass.input);
    if (gated) move_gates(pass.stream, Direction::split, projected, heads, gates);
    if (keys_as_values) cast(pass.stream, split_qkv(heads, shape).v, split_qkv(heads, shape).k);
  }

  template <class Stream, class T>
  void project_backward(BackwardPass<Stream, T> pass, Matrix<T> heads_grad, Matrix<T> gates_grad) const {
    const Qkv<T> grads = split_qkv(heads_grad, shape);
    if (keys_as_values) combine(pass.stream, grads.k, 1, grads.v, grads.k);
    const Matrix<T> projected_grad = projection_memory(pass, heads_grad);
    if (gated) move_gates(pass.stream, Direction::join, projected_grad, heads_grad, gates_grad);
    qkv.backward(pass, pass.input_grad, projected_grad, pass.input);
  }

  /// Returns the input of `out` for one run: the heads' output, times the sigmoid of any gates.
  template <class Stream, class T>
  Matrix<T> gated_output(Pass<Stream, T>& pass, const State<T>& state, const TokenRun& run) const {
    const Matrix<T> output = run(state.heads.output());
    if (!gated) return output;
    const auto result = pass.scratch.template matrix<T>(run.count, out.inputs);
    for_each_pack(pass.stream, result.rows, result.cols,
                  detail::GateElements<T>{result, output, run(state.gates)});
    return result;
  }
};

}  // namespace megatrain
