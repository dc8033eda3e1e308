// How models start when no weights are loaded.
#pragma once

#include <cmath>

#include "megatrain/core/error.hpp"

namespace megatrain::detail {

/// GPT-2's rule: projections into the residual stream start smaller, by the root of their number.
inline float output_deviation(float deviation, Index layers) {
  require(layers > 0, "a model needs at least one layer, not ", layers);
  return deviation / std::sqrt(2 * static_cast<float>(layers));
}

}  // namespace megatrain::detail
