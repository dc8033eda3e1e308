// Attention that sharpens beyond a model's first context: a query at position p is multiplied by
// 1 + rate log(1 + floor(p / period)). The gradient is the same product.
#pragma once

#include <cmath>

#include "megatrain/core/pack.hpp"

namespace megatrain {

struct QueryGrowth {
  float rate = 0;
  Index period = 1;

  [[nodiscard]] MEGATRAIN_HOST_DEVICE float factor(Token position) const {
    const Index periods = position / period;
    return 1 + rate * log1pf(static_cast<float>(periods));
  }
};

namespace detail {

template <class T>
struct GrowQueries {
  Matrix<T> q;
  QueryGrowth growth;
  DeviceView<const Token> positions;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index col) const {
    store(q, row, col, scaled(load(q, row, col), growth.factor(positions[row])));
  }
};

/// All positions are below `longest`.
template <class Stream, class T>
void grow_queries(Stream& stream, Matrix<T> q, QueryGrowth growth, DeviceView<const Token> positions,
                  Index longest) {
  if (growth.rate == 0 || longest <= growth.period) return;
  for_each_pack(stream, q.rows, q.cols, GrowQueries<T>{q, growth, positions});
}

}  // namespace detail
}  // namespace megatrain
