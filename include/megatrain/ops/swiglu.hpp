// SwiGLU, on a matrix that holds the gate g and the value u side by side:
//
//   y = g s u,  s = sigmoid(g)
//   dg = dy u s (1 + g (1 - s))        du = dy g s
#pragma once

#include "megatrain/core/math.hpp"
#include "megatrain/core/pack.hpp"

namespace megatrain {
namespace detail {

template <class T>
struct SwigluForward {
  Matrix<T> y;
  Matrix<const T> gate, up;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index col) const {
    const Pack<> g = load(gate, row, col);
    Pack<> values = load(up, row, col);
    for (int i = 0; i < pack_size; ++i) values[i] *= g[i] * sigmoid(g[i]);
    store(y, row, col, values);
  }
};

template <class T>
struct SwigluBackward {
  Matrix<T> grad_then_y, gate, up;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index col) const {
    Pack<> g = load(gate, row, col);
    Pack<> u = load(up, row, col);
    Pack<> y = load(grad_then_y, row, col);
    for (int i = 0; i < pack_size; ++i) {
      const float s = sigmoid(g[i]);
      const float silu = g[i] * s;
      const float dy = y[i];
      y[i] = silu * u[i];
      g[i] = dy * u[i] * (s + silu * (1 - s));
      u[i] = dy * silu;
    }
    store(gate, row, col, g);
    store(up, row, col, u);
    store(grad_then_y, row, col, y);
  }
};

}  // namespace detail

template <class Stream, class T>
void swiglu(Stream& stream, Matrix<T> y, ConstMatrix<T> gate_up) {
  for_each_pack(
      stream, y.rows, y.cols,
      detail::SwigluForward<T>{y, gate_up.slice_cols(0, y.cols), gate_up.slice_cols(y.cols, y.cols)});
}

/// In place: the input becomes its gradient, and the gradient of y becomes y, which the next weight's
/// gradient needs.
template <class Stream, class T>
void swiglu_backward(Stream& stream, Matrix<T> gate_up_then_grad, Matrix<T> grad_then_y) {
  const Index width = grad_then_y.cols;
  for_each_pack(stream, grad_then_y.rows, width,
                detail::SwigluBackward<T>{grad_then_y, gate_up_then_grad.slice_cols(0, width),
                                          gate_up_then_grad.slice_cols(width, width)});
}

}  // namespace megatrain
