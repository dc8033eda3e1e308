// The floating-point types in which other libraries store scales and multiply by them, and the rounding that
// reproduces their results.
#pragma once

#include <cstdint>

#include "megatrain/core/pack.hpp"

namespace megatrain {

/// Unlike `DType`, it includes fp16, which files hold but no layer computes with.
enum class FloatType : std::uint8_t { fp32, bf16, fp16 };

namespace detail {

inline const char* name_of(FloatType type) {
  if (type == FloatType::fp32) return "fp32";
  return type == FloatType::bf16 ? "bf16" : "fp16";
}

inline constexpr std::uint32_t fp32_sign = 0x80000000U;
inline constexpr std::uint32_t fp32_infinity = 0x7F800000U;  // These are also the bits of the exponent.

/// Rounds to the nearest fp16, with ties to even.
MEGATRAIN_HOST_DEVICE inline float rounded_to_fp16(float value) {
#ifdef __CUDA_ARCH__
  asm("{ .reg .b32 pair; .reg .b16 low, high; cvt.rn.f16x2.f32 pair, %0, %0; mov.b32 {low, high}, pair;"
      "  cvt.f32.f16 %0, low; }"
      : "+f"(value));
  return value;
#else
  const auto bits = bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & ~fp32_sign;
  if (magnitude > fp32_infinity) return value;
  if (magnitude >= bit_cast<std::uint32_t>(65520.0F))
    return bit_cast<float>((bits & fp32_sign) | fp32_infinity);
  // The last bit of the carrier is worth the last bit of the fp16, so adding it does the rounding. fp16 has
  // 13 bits fewer than fp32, and below 2^-14 its steps no longer shrink.
  const std::uint32_t exponent = greater(magnitude & fp32_infinity, bit_cast<std::uint32_t>(0x1p-14F));
  const auto carrier = bit_cast<float>(exponent + (13U << 23U));
  const float rounded = (bit_cast<float>(magnitude) + carrier) - carrier;
  return bit_cast<float>((bits & fp32_sign) | bit_cast<std::uint32_t>(rounded));
#endif
}

/// The bits of a number that fp16 holds exactly.
inline std::uint16_t fp16_bits(float value) {
  const auto bits = bit_cast<std::uint32_t>(value);
  const auto magnitude = bit_cast<float>(bits & ~fp32_sign);
  const std::uint32_t sign = (bits & fp32_sign) >> 16U;
  if (magnitude < 0x1p-14F)
    return static_cast<std::uint16_t>(sign | static_cast<std::uint32_t>(magnitude * 0x1p24F));
  constexpr std::uint32_t rebias = (127U - 15U) << 10U;
  return static_cast<std::uint16_t>(sign | (((bits & ~fp32_sign) >> 13U) - rebias));
}

/// Rounds to the nearest number of `type`, with ties to even.
MEGATRAIN_HOST_DEVICE inline float rounded_to(FloatType type, float value) {
  if (type == FloatType::bf16) return static_cast<float>(bf16(value));
  return type == FloatType::fp16 ? rounded_to_fp16(value) : value;
}

MEGATRAIN_HOST_DEVICE inline Pack<> rounded_to(FloatType type, Pack<> values) {
  if (type == FloatType::bf16) return convert<float>(convert<bf16>(values));
  if (type == FloatType::fp16) {
    for (float& value : values.lanes) value = rounded_to_fp16(value);
  }
  return values;
}

}  // namespace detail
}  // namespace megatrain
