// Attention sinks: each head has one more score s in every softmax, whose value is zero. Its probability is
// p = exp(s - L), where L is the log of the sum with it, and its gradient is -p (O . dO) for each query.
//
// Fused kernels need not know of them. Their output shrinks by 1 - p, and their log sums become L. Given
// those two, their backward pass is exact as it is.
#pragma once

#include <cmath>

#include "megatrain/core/math.hpp"
#include "megatrain/ops/column_sums.hpp"

namespace megatrain {

/// A row with a number for each head, or empty.
template <class T>
struct Sinks {
  Matrix<const T> scores{};
  Matrix<float> grad{};  ///< Added to, if present.

  [[nodiscard]] Sinks of_heads(Index first, Index heads) const {
    return {scores.empty() ? scores : scores.slice_cols(first, heads),
            grad.empty() ? grad : grad.slice_cols(first, heads)};
  }
};

namespace detail {

MEGATRAIN_HOST_DEVICE inline float log_add_exp(float a, float b) {
  return fmaxf(a, b) + log1pf(expf(-fabsf(a - b)));
}

/// Where a fused kernel has left each token's and head's log sum.
struct LogSums {
  float* data;
  Index heads;
  Index length;
  bool by_token;

  MEGATRAIN_HOST_DEVICE float& operator()(Index token, Index head) const {
    return data[by_token ? token * heads + head : (token / length * heads + head) * length + token % length];
  }
};

/// A fused kernel's heads are whole packs wide.
template <class T>
struct ShrinkBySink {
  Matrix<T> out;
  LogSums log_sums;
  Matrix<const T> sinks;

  MEGATRAIN_HOST_DEVICE void operator()(Index token, Index col) const {
    const Index head = static_cast<int>(col) / static_cast<int>(out.cols / sinks.cols);
    Pack<> values = load(out, token, col);
    const float share = sigmoid(log_sums(token, head) - static_cast<float>(sinks(0, head)));
    for (int i = 0; i < pack_size; ++i) values[i] *= share;
    store(out, token, col, values);
  }
};

template <class T>
struct AddSinkToSums {
  LogSums log_sums;
  Matrix<const T> sinks;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const {
    float& sum = log_sums(i / sinks.cols, i % sinks.cols);
    sum = log_add_exp(sum, static_cast<float>(sinks(0, i % sinks.cols)));
  }
};

template <class T>
struct SinkTerms {
  Matrix<float> terms;
  Matrix<const T> out;
  Matrix<const T> out_grad;
  Matrix<const T> sinks;
  LogSums log_sums;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const {
    const Index token = i / sinks.cols;
    const Index head = i % sinks.cols;
    const Index size = out.cols / sinks.cols;
    float along = 0;
    for (Index col = head * size; col < (head + 1) * size; col += pack_size)
      along += total(product(load(out, token, col), load(out_grad, token, col)));
    terms(token, head) = -expf(static_cast<float>(sinks(0, head)) - log_sums(token, head)) * along;
  }
};

}  // namespace detail
}  // namespace megatrain
