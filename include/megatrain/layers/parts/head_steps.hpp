// Prepares queries, keys and values for attention, after their projection:
//
//   q' = growth(RoPE(q_norm(q)))        k' = RoPE(k_norm(k))        v' = v_norm(v)
//
// RoPE and the queries' growth work in place. A norm cannot, because its backward pass needs its input. So
// without norms the prepared heads share their memory with the projected ones, and with norms they get memory
// of their own.
#pragma once

#include <optional>

#include "megatrain/layers/parts/normalization.hpp"
#include "megatrain/ops/attention.hpp"
#include "megatrain/ops/decoding/new_heads.hpp"
#include "megatrain/ops/normalized_rope.hpp"
#include "megatrain/ops/query_growth.hpp"
#include "megatrain/ops/rope.hpp"

namespace megatrain::detail {

template <Scalar T>
class HeadSteps {
 public:
  /// `settings` is an `Attention`, which must outlive the object. RoPE's angles go into the pass's scratch.
  template <class Stream, class Settings>
  HeadSteps(Pass<Stream, T>& pass, const Settings& settings)
      : q_norm_(&settings.q_norm),
        k_norm_(&settings.k_norm),
        v_norm_(&settings.v_norm),
        growth_(settings.query_growth) {
    if (settings.rope && !pass.cache.decoding()) {
      angles_ = rope_angles(pass.stream, pass.scratch, *settings.rope, pass.sequences.positions,
                            settings.shape.head_size, pass.cache.samples(pass.sequences),
                            pass.sequences.grid_positions);
    }
  }

  /// These steps only let the queries grow. They are for a mixer that applies RoPE by itself.
  explicit HeadSteps(QueryGrowth growth)
      : q_norm_(&absent_norm()), k_norm_(&absent_norm()), v_norm_(&absent_norm()), growth_(growth) {}

  [[nodiscard]] bool has_norm() const {
    return q_norm_->present() || k_norm_->present() || v_norm_->present();
  }
  [[nodiscard]] Index widest_norm() const { return greater(q_norm_->width, k_norm_->width); }

  /// Picks each of the three matrices from `separate` if a norm gives it memory of its own, and otherwise
  /// from `shared`. Queries and keys go together, so that they stay side by side.
  [[nodiscard]] Qkv<T> pick(const Qkv<T>& separate, const Qkv<T>& shared) const {
    if (!has_norm()) return shared;
    return {separate.q, separate.k, v_norm_->present() ? separate.v : shared.v};
  }

  /// Returns memory for the prepared heads, given the projected ones. It serves for their gradients likewise.
  [[nodiscard]] Qkv<T> prepared_memory(const Qkv<T>& projected, Scratch& scratch) const {
    if (!has_norm()) return projected;
    const Index q_cols = projected.q.cols;
    const Index k_cols = projected.k.cols;
    const Matrix<T> qk = scratch.matrix<T>(projected.q.rows, q_cols + k_cols);
    const Matrix<T> v =
        v_norm_->present() ? scratch.matrix<T>(projected.v.rows, projected.v.cols) : projected.v;
    return {qk.slice_cols(0, q_cols), qk.slice_cols(q_cols, k_cols), v};
  }

  /// A matrix of `prepared` that no norm writes must already hold the projected values.
  template <class Stream>
  void forward(const Pass<Stream, T>& pass, const Qkv<T>& prepared, const Qkv<T>& projected) const {
    if (has_norm()) {
      normalize_then_rotate(pass, *q_norm_, prepared.q, projected.q);
      normalize_then_rotate(pass, *k_norm_, prepared.k, projected.k);
    } else if (angles_) {
      rope(pass.stream, queries_and_keys(prepared), *angles_);
    }
    if (v_norm_->present()) v_norm_->forward(pass, prepared.v, projected.v);
    grow_queries(pass.stream, prepared.q, growth_, pass.sequences.positions, pass.sequences.length);
  }

  /// A gradient that passes no norm is left in `prepared_grad`, and its matrix of `projected_grad` is not
  /// set.
  template <class Stream>
  void backward(const BackwardPass<Stream, T>& pass, const Qkv<T>& projected_grad,
                const Qkv<T>& prepared_grad, const Qkv<T>& projected) const {
    grow_queries(pass.stream, prepared_grad.q, growth_, pass.sequences.positions, pass.sequences.length);
    if (v_norm_->present()) v_norm_->backward(pass, projected_grad.v, prepared_grad.v, projected.v);
    if (has_norm()) {
      normalize_then_rotate_backward(pass, *q_norm_, projected_grad.q, prepared_grad.q, projected.q);
      normalize_then_rotate_backward(pass, *k_norm_, projected_grad.k, prepared_grad.k, projected.k);
    } else if (angles_) {
      rope_backward(pass.stream, queries_and_keys(prepared_grad), *angles_);
    }
  }

  /// Takes the place of `forward` in a decoding step. It prepares the queries where they are, and writes the
  /// prepared keys and values into the cache.
  template <class Stream>
  void decode(const Pass<Stream, T>& pass, const AttentionShape& shape, const std::optional<Rope>& rope,
              Matrix<T> qkv, const CachedHeads<T>& cached) const {
    // The kernel takes the usual norms, and any other runs before it.
    const auto leave_to_kernel = [&](bool applies, const Normalization& norm, Matrix<T> heads) {
      if (!applies || !norm.acts()) return HeadNorm<T>{};
      if (norm.width == shape.head_size && norm.norm.kind == NormKind::rms && norm.scale == 1)
        return HeadNorm<T>{.present = true, .norm = norm.norm, .gain = norm.gain(pass.weights)};
      norm.forward(pass, heads, heads);
      return HeadNorm<T>{};
    };
    const Qkv<T> heads = split_qkv(qkv, shape);
    const PrepareNewHeads<T> kernel{.qkv = qkv,
                                    .cached = cached,
                                    .samples = pass.cache.samples(pass.sequences),
                                    .heads = static_cast<int>(shape.heads),
                                    .kv_heads = static_cast<int>(shape.kv_heads),
                                    .head_size = static_cast<int>(shape.head_size),
                                    .q_norm = leave_to_kernel(has_norm(), *q_norm_, heads.q),
                                    .k_norm = leave_to_kernel(has_norm(), *k_norm_, heads.k),
                                    .v_norm = leave_to_kernel(v_norm_->present(), *v_norm_, heads.v),
                                    .growth = growth_,
                                    .rope = RopeTable::of(rope, shape.head_size),
                                    .grid_positions = pass.sequences.grid_positions};
    pass.stream.for_each_row(qkv.rows * (shape.heads + 2 * shape.kv_heads), shape.head_size, kernel);
  }

 private:
  static const Normalization& absent_norm() {
    static const Normalization absent;
    return absent;
  }

  /// Whether RoPE shares a kernel with this norm, as it does with the usual ones.
  static bool fuses(const Normalization& norm, const RopeAngles& angles, const Tile<const T>& weights,
                    Matrix<T> y, Matrix<const T> x) {
    return norm.present() && norm.scale == 1 &&
           can_normalize_and_rotate(norm.norm, y, x, norm.gain(weights), angles);
  }

  template <class Stream>
  void normalize_then_rotate(const Pass<Stream, T>& pass, const Normalization& norm, Matrix<T> y,
                             Matrix<const T> x) const {
    if (angles_ && fuses(norm, *angles_, pass.weights, y, x))
      return normalize_and_rotate(pass.stream, norm.norm, y, x, norm.gain(pass.weights), *angles_);
    norm.forward(pass, y, x);
    if (angles_) rope(pass.stream, y, *angles_);
  }

  /// It may overwrite `y_grad`.
  template <class Stream>
  void normalize_then_rotate_backward(const BackwardPass<Stream, T>& pass, const Normalization& norm,
                                      Matrix<T> x_grad, Matrix<T> y_grad, Matrix<const T> x) const {
    if (angles_ && fuses(norm, *angles_, pass.weights, x_grad, x) && is_whole(y_grad)) {
      return normalize_and_rotate_backward(pass.stream, pass.scratch, norm.norm,
                                           NormGrads<T>{x_grad, norm.gain_grad(pass.grads)}, y_grad, x,
                                           norm.gain(pass.weights), *angles_);
    }
    if (angles_) rope_backward(pass.stream, y_grad, *angles_);
    norm.backward(pass, x_grad, y_grad, x);
  }

  /// The keys lie directly behind the queries in every row, so one RoPE kernel rotates both.
  static Matrix<T> queries_and_keys(const Qkv<T>& heads) {
    return heads.q.slice_cols(0, heads.q.cols + heads.k.cols);
  }

  const Normalization* q_norm_;
  const Normalization* k_norm_;
  const Normalization* v_norm_;
  QueryGrowth growth_;
  std::optional<RopeAngles> angles_;
};

}  // namespace megatrain::detail
