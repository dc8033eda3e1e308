// Adafactor, as PyTorch has it. For a matrix, with b = t^beta2_decay:
//
//   r = (1 - b) r + b (row means of g^2)        c = (1 - b) c + b (column means of g^2)
//   u = g / sqrt(max(r c / max(mean r, epsilon1), epsilon1^2))
//   w = w (1 - lr decay) - max(epsilon2, rms w) min(lr, 1 / sqrt t) u / max(1, rms u / threshold)
//
// A vector keeps the mean of each g^2 instead of r c / mean r.
#pragma once

#include <cmath>
#include <limits>

#include "megatrain/optim/adafactor_kernels.hpp"

namespace megatrain {

/// Adafactor keeps no fp32 master, so bf16 weights are rounded stochastically. Its learning rate is relative
/// to the size of each tensor's weights, and so is much higher than AdamW's: PyTorch's default is 0.01.
struct Adafactor {
  double beta2_decay = -0.8;
  double epsilon1 = std::numeric_limits<float>::epsilon();
  double epsilon2 = 1e-3;
  double threshold = 1;  ///< PyTorch calls it `d`.
  double weight_decay = 0;

  static constexpr bool updates_runs = true;

  /// The state is the formula's c, with a value for each column, and then r, with one for each row.
  static Index state_size(const Param& param) {
    // A convolution's [channels, 1, taps] counts as a matrix, and so does any tensor of a tower.
    detail::require(
        param.shape.size() <= 2 || param.is_in_tower || (param.shape.size() == 3 && param.shape[1] == 1),
        "Adafactor takes vectors and matrices, but '", param.name, "' has ", param.shape.size(),
        " dimensions");
    const auto grid = detail::BlockGrid::of(param);
    return grid.cols + grid.rows;
  }

  static Index scratch_bytes(const Param& param) {
    Scratch scratch(detail::phantom_memory<Space::device>());
    detail::AdafactorSums::take(scratch, detail::BlockGrid::of(param));
    return scratch.used_bytes();
  }

  void check() const {
    detail::require(beta2_decay <= 0 && threshold >= 1 && weight_decay >= 0, "Adafactor: beta2_decay ",
                    beta2_decay, " must be at most 0, the threshold ", threshold,
                    " at least 1, and the weight decay ", weight_decay, " not negative");
    detail::require(epsilon1 >= 1e-18 && epsilon2 >= 0, "Adafactor: epsilon1 ", epsilon1,
                    " must be at least 1e-18, and epsilon2 ", epsilon2, " not negative");
  }

  template <class Stream>
  void update(Stream& stream, Scratch scratch, const TensorUpdate& tensor) const {
    using detail::BlockGrid;
    const auto grid = BlockGrid::of(*tensor.param);
    const TensorRun& run = tensor.run;
    const auto step = static_cast<double>(tensor.context.step);
    const double rate = tensor.context.learning_rate;
    const detail::AdafactorTensor arrays{.grid = grid,
                                         .factored = tensor.param->shape.size() >= 2,
                                         .weights = tensor.weights.data,
                                         .weights_are_fp32 = tensor.type == DType::fp32,
                                         .gradient = tensor.gradient.data,
                                         .gradient_is_fp32 = tensor.gradient_type == DType::fp32,
                                         .gradient_scale = tensor.gradient_scale,
                                         .col_means = tensor.state.data,
                                         .row_means = tensor.state.data + grid.cols,
                                         .epsilon = static_cast<float>(epsilon1),
                                         .sums = detail::AdafactorSums::take(scratch, grid, run.tensors),
                                         .guard = tensor.guard,
                                         .random = tensor.random};
    const auto launch_teams = [&]<class Kernel>(Index teams, Index team_width, const Kernel& kernel) {
      stream.for_each_row(run.tensors * teams, team_width, detail::OverRun<Kernel>{kernel, run, teams});
    };
    const auto launch = [&]<class Kernel>(Index size, const Kernel& kernel) {
      stream.for_each(run.tensors * size, detail::OverRun<Kernel>{kernel, run, size});
    };

    // 1. The first sweep of the tensor gives the new r and c, the mean of r, and the RMS of the weights.
    launch_teams(grid.blocks(), BlockGrid::width, detail::SumBlockSquares{arrays});
    launch(grid.cols + grid.rows, detail::BlendMeans{arrays, std::pow(step, beta2_decay)});
    launch_teams(1, grid.rows + grid.blocks(), detail::MeasureTensor{arrays});

    // 2. The second sweep gives the RMS of the direction u, and from that the size of the step.
    const double relative_step = detail::lesser(rate, 1 / std::sqrt(step));
    launch_teams(grid.blocks(), BlockGrid::width, detail::SumDirectionSquares{arrays});
    launch_teams(1, grid.blocks(), detail::ChooseStepSize{arrays, relative_step, epsilon2, threshold});

    // 3. The third sweep computes u again, so that it is never stored, and takes the step.
    const auto shrink = static_cast<float>(1 - (tensor.context.decay ? rate * weight_decay : 0));
    launch(grid.rows * grid.packs_per_row(), detail::TakeStep{arrays, shrink});
  }
};

static_assert(TensorOptimizer<Adafactor>);

}  // namespace megatrain
