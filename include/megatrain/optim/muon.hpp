// Muon, as PyTorch has it with adjust_lr_fn="match_rms_adamw". For a matrix of r rows and c columns:
//
//   m = m + (1 - momentum) (g - m)        x = g + momentum (m - g), scaled to a norm of 1
//   five times, in bf16:  s = x x'        x = 3.4445 x + (-4.775 s + 2.0315 s s) x
//   w = w (1 - lr decay) - 0.2 lr sqrt(max(r, c)) x
//
// The iteration brings all of x's singular values near 1. For a tall matrix, it runs on the transpose.
#pragma once

#include <algorithm>
#include <cmath>

#include "megatrain/optim/muon_kernels.hpp"
#include "megatrain/optim/update_kernel.hpp"

namespace megatrain {

/// Muon takes only matrices, so it goes into a list beside an optimizer for all other tensors: see
/// `block_matrices`. It keeps an fp32 master and one fp32 moment. At the same learning rate, its steps are
/// about as large as AdamW's.
struct Muon {
  double momentum = 0.95;
  double weight_decay = 0.01;

  static constexpr int fp32_moments = 1;
  static constexpr int iterations = 5;

  /// Muon has no state but its moment. The engine calls this for every tensor, so it also checks the shape.
  static Index state_size(const Param& param) {
    detail::require(param.size() == 0 || param.shape.size() == 2, "Muon takes matrices, but '", param.name,
                    "' has ", param.shape.size(), " dimensions; give it another rule");
    return 0;
  }

  static Index scratch_bytes(const Param& param) {
    Scratch scratch(detail::phantom_memory<Space::device>());
    if (param.size() > 0) detail::MuonMatrices::take(scratch, param.shape[0], param.shape[1]);
    return scratch.used_bytes();
  }

  /// Each iteration multiplies twice with the whole matrix, and squares the Gram matrix once.
  static double flops(const Param& param) {
    const auto side = static_cast<double>(std::ranges::min(param.shape));
    return iterations * (4 * static_cast<double>(param.size()) + 2 * side * side) * side;
  }

  void check() const {
    detail::require(momentum >= 0 && momentum < 1 && weight_decay >= 0, "Muon: the momentum ", momentum,
                    " must be at least 0 and below 1, and the weight decay ", weight_decay, " not negative");
  }

  template <class Stream>
  void update(Stream& stream, Scratch scratch, const TensorUpdate& tensor) const {
    const Index rows = tensor.param->shape[0];
    const Index cols = tensor.param->shape[1];
    const auto matrices = detail::MuonMatrices::take(scratch, rows, cols);

    // 1. Update the momentum, and find Nesterov's direction.
    stream.for_each_row(rows, cols,
                        detail::NesterovDirection{.matrices = matrices,
                                                  .momentum = tensor.moments[0].data,
                                                  .gradient = tensor.gradient.data,
                                                  .gradient_is_fp32 = tensor.gradient_type == DType::fp32,
                                                  .gradient_scale = tensor.gradient_scale,
                                                  .rate = static_cast<float>(1 - momentum),
                                                  .guard = tensor.guard});

    // 2. Scale the direction to a norm of 1, so that the iteration converges, and orthogonalise it.
    stream.for_each_row(1, rows, detail::MeasureDirection{matrices});
    for_each_pack(stream, rows, cols, detail::ScaleDirection{matrices});
    for (int i = 0; i < iterations; ++i) newton_schulz_step(stream, matrices);

    // 3. Take the step. The element-wise kernel knows how masters are stored, and gets x as its gradient.
    const double rate = tensor.context.learning_rate;
    const detail::Descend rule{
        .shrink = static_cast<float>(1 - (tensor.context.decay ? rate * weight_decay : 0)),
        .step_size = static_cast<float>(0.2 * rate * std::sqrt(std::max(rows, cols)))};
    const detail::UpdateArrays arrays{
        .size = rows * cols,
        .weights = tensor.weights.data,
        .remainders = tensor.remainders.empty() ? nullptr : tensor.remainders.data,
        .moments = nullptr,
        .moment_stride = 0,
        .gradient = matrices.x.flat().template as<std::byte>().data,
        .gradient_is_fp32 = false,
        .gradient_scale = 1,
        .master_is_bf16 = false,
        .random = tensor.random,
        .first = 0};
    stream.for_each(detail::ceil_div(rows * cols, pack_size),
                    detail::UpdateKernel<detail::Descend, 0, pack_size, false>{rule, arrays, tensor.guard});
  }

 private:
  /// Each of the three results is rounded to bf16 once, as it is in PyTorch.
  template <class Stream>
  static void newton_schulz_step(Stream& stream, const detail::MuonMatrices& matrices) {
    const Matrix<bf16> x = matrices.x;
    const Matrix<bf16> gram = matrices.gram;
    const bool is_tall = x.rows > x.cols;

    // s = x x', along the shorter side.
    const Operand wide = is_tall ? transposed(x) : Operand(x);
    stream.gemm({.out = gram, .a = wide, .b = transposed(wide)});

    // s = -4.775 s + 2.0315 s s
    const Matrix<float> squared(matrices.unrounded.data, gram.rows, gram.cols);
    stream.gemm({.out = squared, .a = gram, .b = gram});
    for_each_pack(stream, gram.rows, gram.cols, detail::BlendProduct{gram, -4.775F, squared, 2.0315F});

    // x = 3.4445 x + s x
    if (is_tall) {
      stream.gemm({.out = matrices.unrounded, .a = x, .b = transposed(gram)});
    } else {
      stream.gemm({.out = matrices.unrounded, .a = gram, .b = x});
    }
    for_each_pack(stream, x.rows, x.cols, detail::BlendProduct{x, 3.4445F, matrices.unrounded, 1});
  }
};

static_assert(TensorOptimizer<Muon>);

}  // namespace megatrain
