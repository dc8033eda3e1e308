// Makes the delta rule's queries, keys and values, which lie side by side, from their projections:
//
//   q, k, v = SiLU(causal convolution(x)), with each k scaled to length 1, and each q to 1 / sqrt(key_size)
//
// A GPU has one kernel for that on bf16 heads of 128. All other cases run the convolution and then two norms.
#pragma once

#include <cmath>

#include "megatrain/ops/causal_conv.hpp"
#include "megatrain/ops/combine.hpp"
#include "megatrain/ops/delta/shape.hpp"
#include "megatrain/ops/norm.hpp"

namespace megatrain::detail {

/// A head is scaled as length * x / sqrt(sum(x^2) + epsilon).
inline head_walks::HeadLengths head_lengths(const DeltaShape& shape) {
  return {.query_cols = shape.key_width(),
          .key_cols = shape.key_width(),
          .query_length = 1 / std::sqrt(static_cast<float>(shape.key_size)),
          .epsilon = 1e-6F};
}

/// Calls `f(norm, first column)` for the queries and for the keys. Scaling a head to a length is an RMSNorm
/// with a fixed gain.
template <class F>
void for_each_scaling(const DeltaShape& shape, F f) {
  const head_walks::HeadLengths lengths = head_lengths(shape);
  const auto size = static_cast<float>(shape.key_size);
  f(Norm{NormKind::rms, lengths.epsilon / size, lengths.query_length / std::sqrt(size)}, Index{0});
  f(Norm{NormKind::rms, lengths.epsilon / size, 1 / std::sqrt(size)}, lengths.query_cols);
}

/// Scales the convolved queries and keys to their lengths, in place.
template <class Stream, class T>
void scale_delta_heads(Stream& stream, const DeltaShape& shape, Matrix<T> qkv) {
  for_each_scaling(shape, [&](const Norm& norm, Index first_col) {
    const Matrix<T> heads = qkv.slice_cols(first_col, shape.key_width());
    normalize(stream, norm, heads, heads, Matrix<T>(nullptr, 0, shape.key_size));
  });
}

template <class Stream, class T>
void convolve_for_delta(Stream& stream, const DeltaShape& shape, Matrix<T> qkv, ConstMatrix<T> x,
                        ConstMatrix<T> weights, DeviceView<const Token> positions) {
  check_conv(x, weights, positions);
  if constexpr (MayFuse<Stream, T>) {
    if (shape.key_size == head_walks::head_size && fuses_conv(stream, x, qkv)) {
      stream.run_fused(head_walks::ConvForward{{weights, {}, positions.data, head_lengths(shape)}, x, qkv});
      return;
    }
  }
  causal_conv(stream, qkv, x, weights, positions);
  scale_delta_heads(stream, shape, qkv);
}

/// In place: x becomes its gradient, and `qkv_grad` is used up. `weights_grad` is added to, if present.
template <class Stream, class T>
void convolve_for_delta_backward(Stream& stream, Scratch scratch, const DeltaShape& shape,
                                 Matrix<T> x_then_grad, Matrix<float> weights_grad, Matrix<T> qkv_grad,
                                 ConstMatrix<T> weights, DeviceView<const Token> positions) {
  check_conv<T>(x_then_grad, weights, positions);
  if constexpr (MayFuse<Stream, T>) {
    if (shape.key_size == head_walks::head_size && fuses_conv(stream, x_then_grad, qkv_grad)) {
      const head_walks::Conv conv{weights, {}, positions.data, head_lengths(shape)};
      fused_conv_backward(stream, scratch, conv, x_then_grad, qkv_grad, weights_grad, {});
      return;
    }
  }
  // The scaling has overwritten its input, so that is convolved again.
  const Index width = shape.key_width();
  for_each_scaling(shape, [&](const Norm& norm, Index first_col) {
    Scratch own = scratch;
    const Matrix<T> unscaled = own.matrix<T>(qkv_grad.rows, width);
    const Matrix<T> grad = qkv_grad.slice_cols(first_col, width);
    causal_conv(stream, unscaled, x_then_grad.slice_cols(first_col, width),
                weights.slice_rows(first_col, width), positions);
    normalize_backward(stream, own, norm, NormGrads<T>{unscaled, {}}, grad, unscaled,
                       Matrix<T>(nullptr, 0, shape.key_size));
    combine(stream, grad, 1, unscaled);
  });
  causal_conv_backward(stream, scratch, x_then_grad, weights_grad, qkv_grad, weights, positions);
}

}  // namespace megatrain::detail
