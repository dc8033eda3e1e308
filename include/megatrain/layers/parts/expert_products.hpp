// The experts' own work, on batches of the rows that a dispatch has sorted.
//
// Backward needs no expert's output again. Its gradient is w dy, whose product with that output is what the
// router needs; and that equals the activation's product with its own gradient, plus the bias's with w dy.
#pragma once

#include <algorithm>
#include <cstddef>

#include "megatrain/layers/parts/mlp.hpp"
#include "megatrain/ops/dispatch.hpp"

namespace megatrain::detail {

template <class Stream, Scalar T>
class ExpertProducts {
 public:
  /// The experts are declared one after another from `first_param`. `saved` has room for all rows' expansion,
  /// or for none.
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

  /// The batch's rows become their outputs.
  void forward(const Tile<const T>& weights, const RowBatch& batch, Matrix<T> rows) const {
    const auto activated = activated_.slice_rows(0, batch.count);
    activate(*stream_, expert_->activation, expert_->clamp, activated, expand(weights, batch, rows));
    for (const auto& share : batch.shares)
      bind(weights, share, expert_->down).forward(scratch_, share(rows), share(activated));
  }

  /// They become their gradients, and `s` what `RouterGradient` takes. An expert without rows is never
  /// touched, so its gradient stays exactly zero.
  void backward(const Tile<const T>& weights, const Tile<float>& grads, const RowBatch& batch, Matrix<T> rows,
                Matrix<const T> outputs_grad, DeviceView<float> s) const {
    const auto expanded = expand(weights, batch, rows);
    const auto activated = activated_.slice_rows(0, batch.count);
    const auto through = [&](const RowBatch::Share& share, const Linear& linear, Matrix<const T> grad,
                             auto use) {
      Scratch scratch = scratch_;
      use(LinearBackward(bind(weights, share, linear), scratch, grads, share(grad)));
    };
    for (const auto& share : batch.shares)
      through(share, expert_->down, outputs_grad, [&](const auto& down) { down.to_input(share(activated)); });
    activate_backward(
        expert_->activation, expert_->clamp, expanded, activated, [&]<class Kernel>(const Kernel& kernel) {
          stream_->for_each_row(batch.count, activated.cols, SumAlongRows<Kernel>{kernel, activated.cols, s});
        });
    for (const auto& share : batch.shares) {
      if (const Matrix<const T> bias = weights[first_weight(share, expert_->down) + 1]; !bias.empty()) {
        stream_->for_each_row(share.count, bias.cols,
                              AddRowProducts<T>{s.slice(share.first, share.count),
                                                share(outputs_grad),
                                                {bias.data, share.count, bias.cols, 0}});
      }
      through(share, expert_->down, outputs_grad,
              [&](const auto& down) { down.to_weights(share(activated)); });
      through(share, expert_->up, expanded, [&](const auto& up) {
        up.to_weights(share(rows));
        up.to_input(share(rows));
      });
    }
  }

 private:
  /// Each weight has a bias behind it.
  [[nodiscard]] std::size_t first_weight(const RowBatch::Share& share, const Linear& linear) const {
    const std::size_t ups = 2 * expert_->up.outputs.size();
    return first_param_ + static_cast<std::size_t>(share.expert) * (ups + 2 * expert_->down.outputs.size()) +
           (&linear == &expert_->down ? ups : 0);
  }

  [[nodiscard]] BoundLinear<Stream, T> bind(const Tile<const T>& weights, const RowBatch::Share& share,
                                            const Linear& linear) const {
    return {*stream_, weights, first_weight(share, linear), linear.outputs.size(), linear.bias};
  }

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
  Matrix<T> expanded_{}, activated_;
};

}  // namespace megatrain::detail
