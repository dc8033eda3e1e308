// Runs the routed experts on batches of rows that a dispatch has sorted. Each expert has a matrix
// multiplication of its own, and the activation is one kernel for the whole batch.
//
// The backward pass does not recompute an expert's output o = down(a) + bias, although the router needs
// w dL/dw for each choice, which is the dot product of o with its gradient do = w dy. That equals
//
//   a . da  +  bias . do
//
// where a is the activation's output, and the activation's backward kernel has both a and da at hand.
#pragma once

#include <cstddef>

#include "megatrain/layers/parts/mlp.hpp"
#include "megatrain/ops/dispatch.hpp"

namespace megatrain::detail {

/// A `RowBatch::Share` is the rows of a batch that belong to one expert.
template <class Stream, Scalar T>
class ExpertProducts {
 public:
  /// The experts' tensors are declared one expert after another, from number `first_param` of the tile.
  /// `saved` has room for the expansion of all rows, or is empty. A batch has at most `most_rows` rows.
  ExpertProducts(const Pass<Stream, T>& pass, const Mlp& expert, std::size_t first_param,
                 const Kept<T>& saved, Index most_rows)
      : stream_(&pass.stream),
        scratch_(pass.scratch),
        expert_(&expert),
        first_param_(first_param),
        saved_(saved) {
    if (saved.value.empty()) expanded_ = scratch_.matrix<T>(most_rows, expert.up.width());
    activated_ = scratch_.matrix<T>(most_rows, expert.down.inputs);
  }

  /// Overwrites the batch's `rows` with the experts' outputs.
  void forward(const Tile<const T>& weights, const RowBatch& batch, Matrix<T> rows) const {
    const Matrix<T> activated = activated_.slice_rows(0, batch.count);
    activate(*stream_, expert_->activation, expert_->clamp, activated, expand(weights, batch, rows));
    for (const auto& share : batch.shares)
      bind(weights, share, expert_->down).forward(scratch_, share(rows), share(activated));
  }

  /// Overwrites the batch's `rows` with their gradients, and sets each row's w dL/dw in `weight_slopes`. An
  /// expert without rows is never touched, so its gradient stays exactly zero.
  void backward(const Tile<const T>& weights, const Tile<float>& grads, const RowBatch& batch, Matrix<T> rows,
                Matrix<const T> outputs_grad, DeviceView<float> weight_slopes) const {
    const Matrix<T> expanded = expand(weights, batch, rows);
    const Matrix<T> activated = activated_.slice_rows(0, batch.count);
    // This calls `use` with the backward pass of one expert's `linear`, and then frees that pass's scratch.
    const auto with_backward = [&, this](const RowBatch::Share& share, const Linear& linear,
                                         Matrix<const T> y_grad, auto use) {
      Scratch scratch = scratch_;
      use(LinearBackward(bind(weights, share, linear), scratch, grads, share(y_grad)));
    };

    // 1. `activated` first holds da.
    for (const auto& share : batch.shares) {
      with_backward(share, expert_->down, outputs_grad,
                    [&](const auto& through_down) { through_down.to_input(share(activated)); });
    }

    // 2. One kernel overwrites `expanded` with its gradient and `activated` with a, and sums a . da.
    const auto launch = [&]<class Kernel>(const Kernel& kernel) {
      stream_->for_each_row(batch.count, activated.cols,
                            SumAlongRows<Kernel>{kernel, activated.cols, weight_slopes});
    };
    activate_backward(expert_->activation, expert_->clamp, expanded, activated, launch);

    // 3. Each expert adds bias . do, and computes the gradients of its weights and of its input.
    for (const auto& share : batch.shares) {
      const Matrix<const T> bias = weights[first_weight(share, expert_->down) + 1];
      if (!bias.empty()) {
        const Matrix<const T> bias_in_every_row(bias.data, share.count, bias.cols, /*row_stride=*/0);
        const DeviceView<float> slopes = weight_slopes.slice(share.first, share.count);
        stream_->for_each_row(share.count, bias.cols,
                              AddRowProducts<T>{slopes, share(outputs_grad), bias_in_every_row});
      }
      with_backward(share, expert_->down, outputs_grad,
                    [&](const auto& through_down) { through_down.to_weights(share(activated)); });
      with_backward(share, expert_->up, expanded, [&](const auto& through_up) {
        through_up.to_weights(share(rows));
        through_up.to_input(share(rows));
      });
    }
  }

 private:
  /// Returns the number in the tile of the first weight of one expert's `up` or `down`. A `Linear` declares a
  /// weight and a bias for each of its outputs, even if the biases are absent.
  [[nodiscard]] std::size_t first_weight(const RowBatch::Share& share, const Linear& linear) const {
    const std::size_t up_params = 2 * expert_->up.outputs.size();
    const std::size_t down_params = 2 * expert_->down.outputs.size();
    const std::size_t first =
        first_param_ + static_cast<std::size_t>(share.expert) * (up_params + down_params);
    return &linear == &expert_->down ? first + up_params : first;
  }

  [[nodiscard]] BoundLinear<Stream, T> bind(const Tile<const T>& weights, const RowBatch::Share& share,
                                            const Linear& linear) const {
    return {*stream_, weights, first_weight(share, linear), linear.outputs.size(), linear.bias};
  }

  /// Returns up(rows), which it computes unless it was saved.
  [[nodiscard]] Matrix<T> expand(const Tile<const T>& weights, const RowBatch& batch,
                                 Matrix<const T> rows) const {
    const auto expanded = saved_.value.empty() ? expanded_.slice_rows(0, batch.count) : batch(saved_.value);
    if (!saved_.missing) return expanded;
    for (const auto& share : batch.shares)
      bind(weights, share, expert_->up).forward(scratch_, share(expanded), share(rows));
    return expanded;
  }

  Stream* stream_;
  Scratch scratch_;
  const Mlp* expert_;
  std::size_t first_param_;
  Kept<T> saved_;
  Matrix<T> expanded_{};  // It holds one batch's expansion, where that is not saved.
  Matrix<T> activated_;
};

}  // namespace megatrain::detail
