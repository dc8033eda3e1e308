// Rounding to bf16 that is right on average, so that updates far below its last place still add up.
#pragma once

#include <cstdint>

#include "megatrain/memory/split_float.hpp"

namespace megatrain::detail {

/// Rounds away from zero with the probability that is the fraction cut off. It uses the low 16 bits of
/// `noise`.
MEGATRAIN_HOST_DEVICE inline bf16 round_stochastically(float value, std::uint64_t noise) {
  bf16 rounded;
  rounded.bits = static_cast<std::uint16_t>(
      (splittable_bits(value) + (static_cast<std::uint32_t>(noise) & 0xFFFFU)) >> 16U);
  return rounded;
}

}  // namespace megatrain::detail
