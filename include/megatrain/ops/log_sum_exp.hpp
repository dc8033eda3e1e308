// The normaliser of a softmax, for the loss and for attention.
#pragma once

#include <cmath>

#include "megatrain/core/math.hpp"
#include "megatrain/core/pack.hpp"

namespace megatrain::detail {

/// log(sum(exp(scale z))) over a matrix of one row, in a single read: each thread rescales its running sum
/// whenever it meets a larger value.
template <class Team, class T>
MEGATRAIN_HOST_DEVICE float log_sum_exp(Team& team, Matrix<T> z, float scale) {
  float largest = lowest_float;
  float sum = 0;
  for (Index col = team.rank() * pack_size; col < z.cols; col += team.size() * pack_size) {
    Pack<> values = load(z, 0, col);
    const int valid = static_cast<int>(lesser<Index>(z.cols - col, pack_size));
    const float before = largest;
    for (int i = 0; i < pack_size; ++i) {
      values[i] = i < valid ? values[i] * scale : lowest_float;
      largest = fmaxf(largest, values[i]);
    }
    float part = 0;
    for (int i = 0; i < pack_size; ++i) part += expf(values[i] - largest);
    sum = sum * expf(before - largest) + part;
  }
  const float overall = team.max(largest);
  return overall + logf(team.sum(sum * expf(largest - overall)));
}

}  // namespace megatrain::detail
