// SwiGLU: the gated activation whose gate is SiLU.
//
//   f(g) = g s,  s = sigmoid(g)        f'(g) = s + g s (1 - s)
#pragma once

#include "megatrain/core/math.hpp"
#include "megatrain/ops/gated.hpp"

namespace megatrain {
namespace detail {

struct Silu {
  MEGATRAIN_HOST_DEVICE static ValueAndSlope at(float g) {
    const float s = sigmoid(g);
    return {g * s, s + g * s * (1 - s)};
  }
};

}  // namespace detail

template <class Stream, class T>
void swiglu(Stream& stream, Matrix<T> y, ConstMatrix<T> gate_up) {
  detail::gated<detail::Silu>(stream, y, gate_up);
}

/// In place: the input becomes its gradient, and the gradient of y becomes y, which the next weight's
/// gradient needs.
template <class Stream, class T>
void swiglu_backward(Stream& stream, Matrix<T> gate_up_then_grad, Matrix<T> grad_then_y) {
  detail::gated_backward<detail::Silu>(stream, gate_up_then_grad, grad_then_y);
}

}  // namespace megatrain
