// Lets latent attention decode without expanding the cached latents to keys and values.
//
// The projection `kv_up` gives head h the front of its key as K[h] c, and its value as V[h] c, for a latent
// c. Both are linear, so they can move to the other side of the attention, where there is only one token:
//
//   q . (K[h] c) = (K[h]^T q) . c        the sum of p V[h] c = V[h] (the sum of p c)
//
// An adapter adds scale B A to the projection. It is multiplied apart, as in training, because most of it
// would be rounded away if it were added to a bf16 weight.
#pragma once

#include <cstddef>
#include <optional>

#include "megatrain/layers/parts/linear.hpp"

namespace megatrain::detail {

/// Whether the projection is one plain matrix, as in every published model.
inline bool can_absorb(const Linear& kv_up) {
  return kv_up.outputs.size() == 1 && !kv_up.transposed && !kv_up.bias;
}

/// Refers to the weights of `kv_up` for one pass. All its arguments have a row for each token and head.
template <class Stream, Scalar T>
class AbsorbedProjection {
 public:
  AbsorbedProjection(const Pass<Stream, T>& pass, const Linear& kv_up, Index heads, Index front_size)
      : stream_(&pass.stream), heads_(heads), front_size_(front_size) {
    const Layout& layout = pass.weights.layout();
    const std::size_t number = layout.number(kv_up.outputs.front().name);
    weight_ = pass.weights[number];
    if (const std::optional<Adapter>& adapter = layout.params()[number].projection->adapter) {
      a_ = pass.weights[adapter->a];
      b_ = pass.weights[adapter->b];
      scale_ = adapter->scale;
    }
  }

  /// Sets each head's `absorbed` query to K[h]^T times the front of its query.
  void absorb_keys(Scratch scratch, Matrix<T> absorbed, Matrix<T> query_fronts) const {
    if (has_adapter()) {
      const auto sums = scratch.matrix<float>(absorbed.rows, a_.rows);
      stream_->gemm({.out = by_head(sums), .a = by_head(query_fronts), .b = key_rows(b_), .batch = heads_});
      stream_->gemm({.out = absorbed, .a = scaled_and_rounded(scratch, sums), .b = a_});
    }
    stream_->gemm({.out = by_head(absorbed),
                   .a = by_head(query_fronts),
                   .b = key_rows(weight_),
                   .addend = has_adapter() ? by_head(absorbed) : Operand{},
                   .batch = heads_});
  }

  /// Sets each head's `output` to V[h] times its weighted sum of latents.
  void expand_values(Scratch scratch, Matrix<T> output, Matrix<T> latents) const {
    if (has_adapter()) {
      const auto sums = scratch.matrix<float>(latents.rows, a_.rows);
      linear(*stream_, sums, latents, a_);
      stream_->gemm({.out = by_head(output),
                     .a = by_head(scaled_and_rounded(scratch, sums)),
                     .b = transposed(value_rows(b_)),
                     .batch = heads_});
    }
    stream_->gemm({.out = by_head(output),
                   .a = by_head(latents),
                   .b = transposed(value_rows(weight_)),
                   .addend = has_adapter() ? by_head(output) : Operand{},
                   .batch = heads_});
  }

 private:
  [[nodiscard]] bool has_adapter() const { return !a_.empty(); }

  /// Returns a batch with one matrix for each head, which has a row for each token.
  template <class U>
  [[nodiscard]] Operand by_head(Matrix<U> all) const {
    return batched(Matrix<U>(all.data, all.rows / heads_, all.cols, heads_ * all.stride), all.stride);
  }

  // These two return a batch with each head's rows of the weight, or of the adapter's B.
  [[nodiscard]] Operand key_rows(Matrix<const T> all) const {
    return batched(all.slice_rows(0, front_size_), all.rows / heads_ * all.stride);
  }
  [[nodiscard]] Operand value_rows(Matrix<const T> all) const {
    const Index head_rows = all.rows / heads_;
    return batched(all.slice_rows(front_size_, head_rows - front_size_), head_rows * all.stride);
  }

  Matrix<T> scaled_and_rounded(Scratch& scratch, Matrix<float> sums) const {
    const auto result = scratch.matrix<T>(sums.rows, sums.cols);
    combine(*stream_, result, scale_, sums);
    return result;
  }

  Stream* stream_;
  Index heads_;
  Index front_size_;
  Matrix<const T> weight_{};
  Matrix<const T> a_{};
  Matrix<const T> b_{};
  float scale_ = 0;
};

}  // namespace megatrain::detail
