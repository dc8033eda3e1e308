// Pools the patches of each token, which are consecutive rows:
//
//   y[token] = (scale * the mean of its patches - shift) * gain
//
// `shift` and `gain` are constant vectors, which may be absent.
#pragma once

#include <type_traits>

#include "megatrain/core/pack.hpp"

namespace megatrain {

template <class T>
struct PoolFactors {
  float scale = 1;
  Matrix<const T> shift{};
  Matrix<const T> gain{};
};

namespace detail {

template <class T>
struct PoolForward {
  Matrix<T> y;
  Matrix<const T> x;
  PoolFactors<T> factors;

  MEGATRAIN_HOST_DEVICE void operator()(Index token, Index col) const {
    const Index patches = x.rows / y.rows;
    Pack<> values{};
    for (Index patch = token * patches; patch < (token + 1) * patches; ++patch)
      values = added(values, load(x, patch, col));
    values = scaled(values, factors.scale / static_cast<float>(patches));
    values = added(values, scaled(load_or_zero(factors.shift, 0, col), -1));
    store(y, token, col, factors.gain.empty() ? values : product(values, load(factors.gain, 0, col)));
  }
};

template <class T>
struct PoolBackward {
  Matrix<T> x_grad;
  Matrix<const T> y_grad;
  PoolFactors<T> factors;

  MEGATRAIN_HOST_DEVICE void operator()(Index patch, Index col) const {
    const Index patches = x_grad.rows / y_grad.rows;
    const Pack<> grad =
        scaled(load(y_grad, patch / patches, col), factors.scale / static_cast<float>(patches));
    store(x_grad, patch, col, factors.gain.empty() ? grad : product(grad, load(factors.gain, 0, col)));
  }
};

}  // namespace detail

/// The rows of `y` must divide those of `x`.
template <class Stream, class T>
void pool_patches(Stream& stream, Matrix<T> y, ConstMatrix<T> x,
                  std::type_identity_t<PoolFactors<T>> factors) {
  for_each_pack(stream, y.rows, y.cols, detail::PoolForward<T>{y, x, factors});
}

template <class Stream, class T>
void pool_patches_backward(Stream& stream, Matrix<T> x_grad, ConstMatrix<T> y_grad,
                           std::type_identity_t<PoolFactors<T>> factors) {
  for_each_pack(stream, x_grad.rows, x_grad.cols, detail::PoolBackward<T>{x_grad, y_grad, factors});
}

}  // namespace megatrain
