// Counter-based random numbers: each is a pure function of its key, so no thread count or order changes it.
#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>
#include <utility>

#include "megatrain/core/types.hpp"

namespace megatrain {

/// An endless array of random numbers. `Random(seed).fork(step).fork("tensor").bits(element)`.
class Random {
 public:
  MEGATRAIN_HOST_DEVICE constexpr explicit Random(std::uint64_t seed) : key_(mix(seed)) {}

  /// An unrelated array for each `label`.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE constexpr Random fork(Index label) const {
    return Random(~bits(label));
  }
  [[nodiscard]] constexpr Random fork(std::string_view label) const {
    Random result = *this;
    for (const char c : label) result = result.fork(static_cast<unsigned char>(c));
    return result;
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE constexpr std::uint64_t bits(Index element) const {
    return mix(key_ + (static_cast<std::uint64_t>(element) + 1) * 0x9E3779B97F4A7C15ULL);
  }

  /// Uniform on [0, 1).
  [[nodiscard]] MEGATRAIN_HOST_DEVICE constexpr float uniform(Index element) const {
    return unit(bits(element) >> 40U);
  }

  /// Uniform on the integers from 0 to `bound` - 1.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE constexpr Index below(Index element, Index bound) const {
    return static_cast<Index>(bits(element) % static_cast<std::uint64_t>(bound));
  }

  /// Two independent standard normal numbers, by the Box-Muller transform.
  [[nodiscard]] std::pair<float, float> normal_pair(Index element) const {
    const std::uint64_t random = bits(element);
    const float radius = std::sqrt(-2 * std::log(1 - unit(random >> 40U)));
    const float angle = 6.2831853F * unit(random & 0xFFFFFFU);
    return {radius * std::cos(angle), radius * std::sin(angle)};
  }

 private:
  /// The finaliser of SplitMix64.
  MEGATRAIN_HOST_DEVICE static constexpr std::uint64_t mix(std::uint64_t x) {
    x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9ULL;
    x = (x ^ (x >> 27U)) * 0x94D049BB133111EBULL;
    return x ^ (x >> 31U);
  }
  MEGATRAIN_HOST_DEVICE static constexpr float unit(std::uint64_t bits24) {
    return static_cast<float>(static_cast<std::int32_t>(bits24)) * 0x1p-24F;
  }

  std::uint64_t key_;
};

}  // namespace megatrain
