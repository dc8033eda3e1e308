// Counter-based random numbers: each is a pure function of its key, so no thread count or order changes it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>

#include "megatrain/core/math.hpp"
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

  /// Two independent standard normal numbers.
  [[nodiscard]] std::pair<float, float> normal_pair(Index element) const {
    const std::uint64_t random = bits(element);
    return box_muller(unit(random >> 40U), unit(random & 0xFFFFFFU));
  }

  /// The `normal_pair`s of elements `first`, `first` + 2 and so on, as vector code.
  template <std::size_t N>
  [[gnu::always_inline]] void normal_pairs(Index first, float (&values)[N]) const {
    float radial[N / 2];
    float angular[N / 2];
    for (std::size_t i = 0; i < N / 2; ++i) {
      const std::uint64_t random = bits(first + static_cast<Index>(2 * i));
      radial[i] = unit(random >> 40U);
      angular[i] = unit(random & 0xFFFFFFU);
    }
    for (std::size_t i = 0; i < N / 2; ++i) {
      const auto pair = box_muller(radial[i], angular[i]);
      values[2 * i] = pair.first;
      values[2 * i + 1] = pair.second;
    }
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

  /// A point at radius sqrt(-2 log(1 - u)) and a uniform angle. Series replace the C library's functions,
  /// which do not vectorise and would take minutes for a large model.
  [[gnu::always_inline]] static std::pair<float, float> box_muller(float u, float v) {
    // 1 - u = m 2^e with m near 1, and log m = 2 atanh(s).
    const auto word = detail::bit_cast<std::int32_t>(1 - u);
    const std::int32_t e = (word - 0x3F3504F3) >> 23;
    const auto m = detail::bit_cast<float>(word - e * (1 << 23));
    const float s = (1 - m) / (1 + m);
    const float q = s * s;
    const float minus_log =
        2 * s * (1 + q * (1.F / 3 + q * (1.F / 5 + q * (1.F / 7)))) - 0.69314718F * static_cast<float>(e);
    const float radius = square_root(2 * minus_log);
    // The sine and cosine of half the angle, where their series converge fast.
    const float h = 3.14159265F * (v - 0.5F);
    const float p = h * h;
    const float sin = h * (1 - p * (1.F / 6 - p * (1.F / 120 - p * (1.F / 5040 - p * (1.F / 362880)))));
    const float cos =
        1 - p * (0.5F - p * (1.F / 24 - p * (1.F / 720 - p * (1.F / 40320 - p * (1.F / 3628800)))));
    return {radius * (cos * cos - sin * sin), radius * 2 * sin * cos};
  }

  std::uint64_t key_;
};

}  // namespace megatrain
