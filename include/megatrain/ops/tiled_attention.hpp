// Attention on the backend's GEMM, for fp32, the CPU, and builds without fused kernels. A tile of queries
// meets all the keys it may see, so memory is linear in the sequence. With c the scale:
//
//   P = softmax(c Q K^T)     O = P V
//   dV += P^T dO     dP = dO V^T     dS = c P (dP - rowsum(P dP))     dQ = dS K     dK += dS^T Q
//
// Each product is batched over the key/value heads, and repeated for each query head that shares one.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "megatrain/core/backend.hpp"
#include "megatrain/core/scratch.hpp"
#include "megatrain/ops/cast.hpp"
#include "megatrain/ops/log_sum_exp.hpp"
#include "megatrain/ops/sinks.hpp"

namespace megatrain {

/// Queries, keys and values, or their gradients: a row per token, heads side by side.
template <class T>
struct Qkv {
  Matrix<T> q;
  Matrix<T> k;
  Matrix<T> v;
};

namespace detail {

/// Queries of one sample, the keys that any of them sees, and one query head of each key/value head.
struct AttentionTile {
  Index first_query;
  Index queries;
  Index first_key;
  Index keys;
  Index member;
  Index window;     // At least 1: the sample's length if there is none.
  bool sees_ahead;  // Each query also sees all of the tile's keys behind it.

  /// The keys of a row of scores that its query sees.
  template <class T>
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Matrix<T> visible(Matrix<T> scores, Index row) const {
    const Index causal_end = first_query + row % queries - first_key + 1;
    const Index begin = greater<Index>(causal_end - window, 0);
    const Index end = sees_ahead ? keys : causal_end;
    return scores.slice_rows(row, 1).slice_cols(begin, end - begin);
  }
};

/// Turns scores into probabilities; and, where their gradients are given, those into score gradients.
template <class T>
struct AttentionSoftmax {
  AttentionTile tile;
  float scale;
  Matrix<T> probabilities;
  Matrix<T> score_grads;
  Matrix<const float> scores;
  Matrix<const float> probability_grads;
  Matrix<const T> sinks;
  Matrix<float> sink_terms;  // Of their gradient, for each token and head.
  Index members;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index row) const {
    const auto seen = tile.visible(scores, row);
    const Index begin = seen.data - &scores(row, 0);
    const Index head = row / tile.queries * members + tile.member;
    float log_sum = log_sum_exp(team, seen, scale);
    if (!sinks.empty()) log_sum = log_add_exp(log_sum, static_cast<float>(sinks(0, head)));
    float along_p = 0;
    if (!score_grads.empty()) {
      for (Index i = team.rank(); i < seen.cols; i += team.size()) {
        along_p += expf(seen(0, i) * scale - log_sum) * probability_grads(row, begin + i);
      }
      along_p = team.sum(along_p);
      if (!sink_terms.empty() && team.rank() == 0)
        sink_terms(tile.first_query + row % tile.queries, head) =
            -expf(static_cast<float>(sinks(0, head)) - log_sum) * along_p;
    }
    for (Index key = team.rank(); key < tile.keys; key += team.size()) {
      const bool hidden = key < begin || key >= begin + seen.cols;
      const float p = hidden ? 0 : expf(scores(row, key) * scale - log_sum);
      probabilities(row, key) = T(p);
      if (!score_grads.empty())
        score_grads(row, key) = T(scale * p * (probability_grads(row, key) - along_p));
    }
  }
};

/// Returns the ranges of tokens that see ahead in attention that is otherwise causal.
inline HostView<const TokenRange> whole_images(const AttentionShape& shape, const Sequences& sequences) {
  return shape.mask == AttentionMask::whole_images ? sequences.images : HostView<const TokenRange>{};
}

/// The queries that the tiles compute.
enum class TiledQueries : std::uint8_t {
  all,
  images,  ///< Only those of `whole_images`. A causal kernel has done the others.
};

template <class T>
class TiledAttention {
 public:
  /// Takes its buffers from `scratch`, which it leaves at their end.
  TiledAttention(Scratch& scratch, const AttentionShape& shape, const Sequences& sequences, bool backward,
                 Matrix<const T> sinks = {}, Matrix<float> sink_terms = {})
      : shape_(shape), sequences_(sequences), sinks_(sinks), sink_terms_(sink_terms) {
    const Index keys = sequences.sample_bound();
    const Index rows = shape.kv_heads * std::min(tile_rows, keys);
    scores_ = scratch.aligned_matrix<float>(rows, keys);
    probabilities_ = scratch.aligned_matrix<T>(rows, keys);
    if (!backward) return;
    probability_grads_ = scratch.aligned_matrix<float>(rows, keys);
    score_grads_ = scratch.aligned_matrix<T>(rows, keys);
    kv_sums_ = scratch.matrix<float>(sequences.tokens(), shape.kv_width() + shape.value_width());
  }

  template <class Stream>
  void forward(Stream& stream, TiledQueries which, Matrix<T> out, const Qkv<T>& in) const {
    for_each_tile(which, [&, this](const AttentionTile& t) {
      multiply(stream, square(scores_, t), by_query(in.q, t), transposed(by_key(in.k, t)));
      softmax(stream, t);
      multiply(stream, by_query(out, t), square(probabilities_, t), by_key(in.v, t));
    });
  }

  /// For the images alone, it sets their queries' gradients, and adds to those of the keys and values.
  template <class Stream>
  void backward(Stream& stream, TiledQueries which, const Qkv<T>& grads, Matrix<const T> out_grad,
                const Qkv<T>& in) const {
    const auto k_sum = kv_sums_.slice_cols(0, shape_.kv_width());
    const auto v_sum = kv_sums_.slice_cols(shape_.kv_width(), shape_.value_width());
    if (which == TiledQueries::all) {
      zero(stream, kv_sums_.flat());
    } else {
      cast(stream, k_sum, grads.k);
      cast(stream, v_sum, grads.v);
    }
    for_each_tile(which, [&, this](const AttentionTile& t) {
      multiply(stream, square(scores_, t), by_query(in.q, t), transposed(by_key(in.k, t)));
      multiply(stream, square(probability_grads_, t), by_query(out_grad, t), transposed(by_key(in.v, t)));
      softmax(stream, t);
      multiply(stream, by_query(grads.q, t), square(score_grads_, t), by_key(in.k, t));
      multiply(stream, by_key(k_sum, t), transposed(square(score_grads_, t)), by_query(in.q, t), true);
      multiply(stream, by_key(v_sum, t), transposed(square(probabilities_, t)), by_query(out_grad, t), true);
    });
    cast(stream, grads.k, k_sum);
    cast(stream, grads.v, v_sum);
  }

 private:
  static constexpr Index tile_rows = 256;

  /// No tile has both text and an image, so one rule says what all of its queries see.
  template <class F>
  void for_each_tile(TiledQueries which, F f) const {
    const HostView<const TokenRange> images = whole_images(shape_, sequences_);
    Index next_image = 0;
    for (Index number = 0; number < sequences_.samples(); ++number) {
      const TokenRange sample{sequences_.starts[number], sequences_.starts[number + 1]};
      Token first = sample.first;
      for (; next_image < images.size && images[next_image].first < sample.end; ++next_image) {
        const TokenRange image = images[next_image];
        if (which == TiledQueries::all) for_tiles_of(sample, {first, image.first}, false, f);
        for_tiles_of(sample, image, true, f);
        first = image.end;
      }
      if (which == TiledQueries::all)
        for_tiles_of(sample, {first, sample.end}, shape_.mask == AttentionMask::none, f);
    }
  }

  /// Cuts a range of a sample's queries into tiles. If they see ahead, they see to the range's end.
  template <class F>
  void for_tiles_of(TokenRange sample, TokenRange range, bool sees_ahead, F& f) const {
    const Index window = shape_.window > 0 ? shape_.window : Index{sample.end} - sample.first;
    for (Index query = range.first; query < range.end; query += tile_rows) {
      const Index queries = std::min(tile_rows, range.end - query);
      const Index key = std::max<Index>(sample.first, query - window + 1);
      const Index keys = (sees_ahead ? range.end : query + queries) - key;
      for (Index member = 0; member < shape_.heads / shape_.kv_heads; ++member)
        f(AttentionTile{query, queries, key, keys, member, window, sees_ahead});
    }
  }

  /// `m` has a piece for each query head: the queries, the outputs, or their gradients.
  template <class U>
  [[nodiscard]] Operand by_query(Matrix<U> m, const AttentionTile& t) const {
    const Index size = m.cols / shape_.heads;
    return batched(m.slice_rows(t.first_query, t.queries).slice_cols(t.member * size, size),
                   m.cols / shape_.kv_heads);
  }

  /// `m` has a piece for each key/value head.
  template <class U>
  [[nodiscard]] Operand by_key(Matrix<U> m, const AttentionTile& t) const {
    const Index size = m.cols / shape_.kv_heads;
    return batched(m.slice_rows(t.first_key, t.keys).slice_cols(0, size), size);
  }

  template <class U>
  static Operand square(Matrix<U> m, const AttentionTile& t) {
    return batched(m.slice_rows(0, t.queries).slice_cols(0, t.keys), t.queries * m.stride);
  }

  template <class Stream>
  void multiply(Stream& stream, Operand out, Operand a, Operand b, bool add = false) const {
    stream.gemm({.out = out, .a = a, .b = b, .addend = add ? out : Operand{}, .batch = shape_.kv_heads});
  }

  template <class Stream>
  void softmax(Stream& stream, const AttentionTile& t) const {
    stream.for_each_row(
        shape_.kv_heads * t.queries, t.keys,
        AttentionSoftmax<T>{t, shape_.scale(), probabilities_, score_grads_, scores_, probability_grads_,
                            sinks_, sink_terms_, shape_.heads / shape_.kv_heads});
  }

  AttentionShape shape_;
  Sequences sequences_;
  Matrix<const T> sinks_;
  Matrix<float> sink_terms_;
  Matrix<float> scores_;
  Matrix<float> probability_grads_;
  Matrix<float> kv_sums_;
  Matrix<T> probabilities_;
  Matrix<T> score_grads_;
};

}  // namespace detail
}  // namespace megatrain
