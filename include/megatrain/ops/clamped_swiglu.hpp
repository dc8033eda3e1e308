// gpt-oss's gated activation, on a matrix whose columns are in turn a gate g and its value u:
//
//   y = c sigmoid(alpha c) (v + 1),  c = min(g, limit),  v = u clamped to [-limit, limit]
//
// What is clamped gets no gradient.
#pragma once

#include "megatrain/core/math.hpp"
#include "megatrain/ops/gated.hpp"

namespace megatrain {

/// The constants of `Activation::clamped_swiglu`. The defaults are gpt-oss's.
struct SwigluClamp {
  float limit = 7;
  float alpha = 1.702F;
};

namespace detail {

struct ClampedSwiglu : SwigluClamp {
  // Written so that what is not a number stays so.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE ValueAndSlope gate(float g) const {
    const float c = g > limit ? limit : g;
    const float s = sigmoid(alpha * c);
    return {c * s, g > limit ? 0 : s + alpha * c * s * (1 - s)};
  }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE ValueAndSlope value(float u) const {
    return {(u > limit ? limit : u < -limit ? -limit : u) + 1, u > limit || u < -limit ? 0.0F : 1.0F};
  }
};

template <class T>
struct ClampedSwigluForward {
  static constexpr Index bytes_per_element = 6;

  Matrix<T> y;
  Matrix<const T> x;
  ClampedSwiglu activation;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index col) const {
    const auto pairs = read_pack<2 * pack_size>(&x(row, 2 * col), x.cols - 2 * col);
    Pack<> values;
    for (int i = 0; i < pack_size; ++i) {
      values[i] = activation.gate(static_cast<float>(pairs[2 * i])).value *
                  activation.value(static_cast<float>(pairs[2 * i + 1])).value;
    }
    store(y, row, col, values);
  }
};

template <class T>
struct ClampedSwigluBackward {
  static constexpr Index bytes_per_element = 12;

  Matrix<T> x_then_grad;
  Matrix<T> grad_then_y;
  ClampedSwiglu activation;

  MEGATRAIN_HOST_DEVICE float operator()(Index row, Index col) const {
    const Index left = x_then_grad.cols - 2 * col;
    auto pairs = convert<float>(read_pack<2 * pack_size>(&x_then_grad(row, 2 * col), left));
    Pack<> y = load(grad_then_y, row, col);
    float along = 0;
    for (int i = 0; i < pack_size; ++i) {
      const ValueAndSlope g = activation.gate(pairs[2 * i]);
      const ValueAndSlope u = activation.value(pairs[2 * i + 1]);
      const float dy = y[i];
      y[i] = g.value * u.value;
      along += y[i] * dy;
      pairs[2 * i] = dy * u.value * g.slope;
      pairs[2 * i + 1] = dy * g.value * u.slope;
    }
    write_pack(&x_then_grad(row, 2 * col), left, convert<T>(pairs));
    store(grad_then_y, row, col, y);
    return along;
  }
};

}  // namespace detail
}  // namespace megatrain
