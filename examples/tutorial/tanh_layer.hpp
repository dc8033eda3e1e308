// A residual layer: y = x + tanh(z), with z = x W^T + b.
//
//   dz = dy (1 - tanh^2 z)        dx = dy + dz W
#pragma once

#include <cmath>
#include <megatrain/layers/layer.hpp>
#include <megatrain/ops/linear.hpp>
#include <vector>

namespace mt = megatrain;

template <class T>
struct AddTanh {
  mt::DeviceView<T> y;
  mt::DeviceView<const T> x, z;

  MEGATRAIN_HOST_DEVICE void operator()(mt::Index i) const { y[i] = T(float(x[i]) + tanhf(float(z[i]))); }
};

template <class T>
struct TanhGradient {
  mt::DeviceView<T> dz;
  mt::DeviceView<const T> dy, z;

  MEGATRAIN_HOST_DEVICE void operator()(mt::Index i) const {
    const float t = tanhf(float(z[i]));
    dz[i] = T(float(dy[i]) * (1 - t * t));
  }
};

struct TanhLayer {
  mt::Index width;

  std::vector<mt::Param> params() const {
    return {{"weight", {width, width}, mt::Init::normal(0.1F)}, {"bias", {width}}};
  }

  template <class Stream, class T>
  void forward(mt::ForwardPass<Stream, T>& pass) const {
    const auto z = affine(pass);
    pass.stream.for_each(z.rows * width, AddTanh<T>{pass.output.flat(), pass.input.flat(), z.flat()});
  }

  template <class Stream, class T>
  void backward(mt::BackwardPass<Stream, T>& pass) const {
    const auto z = affine(pass), dz = pass.temporary(width);
    pass.stream.for_each(z.rows * width, TanhGradient<T>{dz.flat(), pass.output_grad.flat(), z.flat()});
    mt::linear_weight_grad(pass.stream, pass.scratch, pass.grads[0], pass.grads[1], dz, pass.input);
    mt::linear_input_grad(pass.stream, pass.input_grad, dz, pass.weights[0], pass.output_grad);
  }

  // Gives z. The planner decides whether backward finds it saved or computes it again.
  template <class Stream, class T>
  mt::Matrix<T> affine(mt::Pass<Stream, T>& pass) const {
    const auto [z, missing] = pass.keep(1, width);
    if (missing) mt::linear(pass.stream, z, pass.input, pass.weights[0], pass.weights[1]);
    return z;
  }
};

static_assert(mt::Layer<TanhLayer>);
