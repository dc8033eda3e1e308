// y = scale a + b, in fp32 and rounded once. An absent matrix counts as zero.
#pragma once

#include "megatrain/core/pack.hpp"

namespace megatrain {
namespace detail {

template <class T, class A>
struct Combine {
  Matrix<T> y;
  float scale;
  Matrix<const A> a;
  Matrix<const T> b;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index col) const {
    const Pack<> scaled = load_or_zero(a, row, col);
    Pack<> values = load_or_zero(b, row, col);
    for (int i = 0; i < pack_size; ++i) values[i] += scale * scaled[i];
    store(y, row, col, values);
  }
};

/// y = s x, for a number s on the device.
template <class T>
struct ScaleByWeight {
  Matrix<T> y;
  Matrix<const T> x;
  Matrix<const T> weight;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index col) const {
    store(y, row, col, scaled(load(x, row, col), static_cast<float>(weight(0, 0))));
  }
};

}  // namespace detail

/// `y` may be `a` or `b`.
template <class Stream, class T, class A>
void combine(Stream& stream, Matrix<T> y, float scale, Matrix<A> a, ConstMatrix<T> b = {}) {
  for_each_pack(stream, y.rows, y.cols, detail::Combine<T, std::remove_const_t<A>>{y, scale, a, b});
}

}  // namespace megatrain
