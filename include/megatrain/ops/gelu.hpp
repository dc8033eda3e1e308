// GELU in GPT-2's tanh form. As (1 + tanh u) / 2 = sigmoid(2u):
//
//   y = x s,  s = sigmoid(c (x + 0.044715 x^3)),  c = 2 sqrt(2 / pi)
//   dx = dy (s + x s (1 - s) c (1 + 3 * 0.044715 x^2))
//
// The exact form is y = x P(x), where P is the normal distribution's cumulative function.
#pragma once

#include "megatrain/core/math.hpp"
#include "megatrain/ops/gated.hpp"

namespace megatrain {
namespace detail {

inline constexpr float gelu_scale = 1.5957691216F;
inline constexpr float gelu_cubic = 0.044715F;

struct Gelu {
  MEGATRAIN_HOST_DEVICE static ValueAndSlope at(float x) {
    const float s = sigmoid(gelu_scale * (x + gelu_cubic * x * x * x));
    return {x * s, s + x * s * (1 - s) * gelu_scale * (1 + 3 * gelu_cubic * x * x)};
  }
};

struct ExactGelu {
  MEGATRAIN_HOST_DEVICE static ValueAndSlope at(float x) {
    const float below = 0.5F * (1 + erff(x * 0.70710678119F));
    const float density = 0.39894228040F * expf(-0.5F * x * x);
    return {x * below, below + x * density};
  }
};

template <class T, class Form = Gelu>
struct GeluForward {
  static constexpr Index bytes_per_element = 4;

  Matrix<T> y;
  Matrix<const T> x;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index col) const {
    Pack<> values = load(x, row, col);
    for (int i = 0; i < pack_size; ++i) values[i] = Form::at(values[i]).value;
    store(y, row, col, values);
  }
};

template <class T, class Form = Gelu>
struct GeluBackward {
  Matrix<T> x_then_grad;
  Matrix<T> grad_then_y;

  MEGATRAIN_HOST_DEVICE float operator()(Index row, Index col) const {
    Pack<> values = load(x_then_grad, row, col);
    Pack<> grads = load(grad_then_y, row, col);
    float along = 0;
    for (int i = 0; i < pack_size; ++i) {
      const ValueAndSlope f = Form::at(values[i]);
      along += f.value * grads[i];
      grads[i] *= f.slope;
      values[i] = f.value;
    }
    store(x_then_grad, row, col, grads);
    store(grad_then_y, row, col, values);
    return along;
  }
};

}  // namespace detail

template <class Stream, class T>
void gelu(Stream& stream, Matrix<T> y, ConstMatrix<T> x) {
  for_each_pack(stream, y.rows, y.cols, detail::GeluForward<T>{y, x});
}

/// In place: x becomes its gradient, and the gradient of y becomes y, which the next weight's gradient needs.
template <class Stream, class T>
void gelu_backward(Stream& stream, Matrix<T> x_then_grad, Matrix<T> grad_then_y) {
  for_each_pack(stream, grad_then_y.rows, grad_then_y.cols,
                detail::GeluBackward<T>{x_then_grad, grad_then_y});
}

/// The same two, in the exact form.
template <class Stream, class T>
void exact_gelu(Stream& stream, Matrix<T> y, ConstMatrix<T> x) {
  for_each_pack(stream, y.rows, y.cols, detail::GeluForward<T, detail::ExactGelu>{y, x});
}

template <class Stream, class T>
void exact_gelu_backward(Stream& stream, Matrix<T> x_then_grad, Matrix<T> grad_then_y) {
  for_each_pack(stream, grad_then_y.rows, grad_then_y.cols,
                detail::GeluBackward<T, detail::ExactGelu>{x_then_grad, grad_then_y});
}

/// As `swiglu`, with GELU as the gate.
template <class Stream, class T>
void geglu(Stream& stream, Matrix<T> y, ConstMatrix<T> gate_up) {
  detail::gated<detail::Gelu>(stream, y, gate_up);
}

template <class Stream, class T>
void geglu_backward(Stream& stream, Matrix<T> gate_up_then_grad, Matrix<T> grad_then_y) {
  detail::gated_backward<detail::Gelu>(stream, gate_up_then_grad, grad_then_y);
}

}  // namespace megatrain
