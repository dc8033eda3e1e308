// An fp32 master weight held as two 16-bit halves. The upper half *is* the bf16 weight that kernels read, so
// full precision costs 2 more bytes a parameter instead of 4, and nothing is converted before an upload.
#pragma once

#include <cstdint>

#include "megatrain/core/pack.hpp"

namespace megatrain::detail {

/// A NaN whose halves both mean NaN. Rounding another could carry into the sign and give zero.
MEGATRAIN_HOST_DEVICE inline std::uint32_t splittable_bits(float value) {
  const auto bits = bit_cast<std::uint32_t>(value);
  return (bits & 0x7FFFFFFFU) > 0x7F800000U ? 0x7FC00000U : bits;
}

/// The nearest bf16. Ties go away from zero: with ties to even the remainder would need a 17th bit.
MEGATRAIN_HOST_DEVICE inline std::uint16_t upper_half(float value) {
  return static_cast<std::uint16_t>((splittable_bits(value) + 0x8000U) >> 16U);
}

/// The signed remainder.
MEGATRAIN_HOST_DEVICE inline std::int16_t lower_half(float value) {
  return static_cast<std::int16_t>(splittable_bits(value));
}

MEGATRAIN_HOST_DEVICE inline float join_halves(std::uint16_t upper, std::int16_t lower) {
  return bit_cast<float>((static_cast<std::uint32_t>(upper) << 16U) + static_cast<std::uint32_t>(lower));
}

/// Writes the halves of the first `available` values, N at most.
template <int N>
MEGATRAIN_HOST_DEVICE void write_halves(std::uint16_t* uppers, std::int16_t* lowers, Index available,
                                        const Pack<float, N>& values) {
  Pack<std::uint16_t, N> upper;
  Pack<std::int16_t, N> lower;
  for (int i = 0; i < N; ++i) {
    upper[i] = upper_half(values[i]);
    lower[i] = lower_half(values[i]);
  }
  write_pack(uppers, available, upper);
  write_pack(lowers, available, lower);
}

/// Values past the `available` ones are zero.
template <int N>
MEGATRAIN_HOST_DEVICE Pack<float, N> read_halves(const std::uint16_t* uppers, const std::int16_t* lowers,
                                                 Index available) {
  const auto upper = read_pack<N>(uppers, available);
  const auto lower = read_pack<N>(lowers, available);
  Pack<float, N> values;
  for (int i = 0; i < N; ++i) values[i] = join_halves(upper[i], lower[i]);
  return values;
}

}  // namespace megatrain::detail
