// The three wide matrix multiplications of a `Linear`, for y, dx and dW, as opposed to its adapters' narrow
// ones. They run in the compute type, or with both factors rounded to fp8.
#pragma once

#include <concepts>

#include "megatrain/ops/fp8_linear.hpp"
#include "megatrain/ops/linear.hpp"

namespace megatrain::detail {

/// The gradient of y. The multiplications for dx and dW both read it, so it is rounded to fp8 once for both.
template <Scalar T>
struct WideGrad {
  Matrix<const T> values;
  Fp8Copies rounded{};  ///< It is empty without fp8.

  [[nodiscard]] WideGrad slice_cols(Index first, Index count) const {
    WideGrad slice{values.slice_cols(first, count)};
    if (!rounded.plain.bits.empty()) slice.rounded.plain = rounded.plain.slice_cols(first, count);
    if (!rounded.transposed.bits.empty())
      slice.rounded.transposed = rounded.transposed.slice_rows(first, count);
    return slice;
  }
};

template <class Stream, Scalar T>
class WideProducts {
  static constexpr bool can_round = MultipliesFp8<Stream> && std::same_as<T, bf16>;

 public:
  WideProducts(Stream& stream, bool fp8) : stream_(&stream), fp8_(fp8) {
    require(can_round || !fp8, std::same_as<T, bf16> ? "this backend has no fp8 products"
                                                     : "fp8 products need a model that computes in bf16");
  }

  void forward([[maybe_unused]] Scratch scratch, Operand y, Operand x, Operand weight, Operand bias,
               Operand residual) const {
    if constexpr (can_round) {
      if (fp8_) {
        fp8_linear(*stream_, scratch, y, x, weight, bias, residual);
        return;
      }
    }
    linear(*stream_, y, x, weight, bias, residual);
  }

  /// The result lies in `scratch`. Only a `trained` weight needs the transposed copy, for dW.
  WideGrad<T> prepare([[maybe_unused]] Scratch& scratch, Matrix<const T> y_grad,
                      [[maybe_unused]] bool trained) const {
    if constexpr (can_round) {
      if (fp8_) return {y_grad, round_to_fp8<Fp8::e5m2>(*stream_, scratch, y_grad, true, trained)};
    }
    return {y_grad};
  }

  void input_grad([[maybe_unused]] Scratch scratch, Operand x_grad, const WideGrad<T>& y_grad, Operand weight,
                  Operand residual_grad) const {
    if constexpr (can_round) {
      if (fp8_) {
        fp8_input_grad(*stream_, scratch, x_grad, y_grad.rounded.plain, weight, residual_grad);
        return;
      }
    }
    linear_input_grad(*stream_, x_grad, y_grad.values, weight, residual_grad);
  }

  /// The bias's gradient is summed from values that were not rounded to fp8.
  void weight_grad(Scratch scratch, Operand grad, Matrix<float> bias_grad, const WideGrad<T>& y_grad,
                   Operand x) const {
    if constexpr (can_round) {
      if (fp8_ && !grad.empty()) fp8_weight_grad(*stream_, scratch, grad, y_grad.rounded.transposed, x);
    }
    linear_weight_grad(*stream_, scratch, fp8_ ? Operand{} : grad, bias_grad, y_grad.values, x);
  }

 private:
  Stream* stream_;
  bool fp8_;
};

}  // namespace megatrain::detail
