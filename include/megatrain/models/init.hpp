// How models start when no weights are loaded.
#pragma once

#include <cmath>

#include "megatrain/core/error.hpp"

namespace megatrain::detail {

/// As in GPT-2, the projections that add to the residual stream start smaller, by the square root of their
/// number. The stream's initial variance then does not grow with the depth.
inline float output_deviation(float deviation, Index layers) {
  require(layers > 0, "a model needs at least one layer, not ", layers);
  return deviation / std::sqrt(2 * static_cast<float>(layers));
}

}  // namespace megatrain::detail
