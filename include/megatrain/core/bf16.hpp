// The two floating-point types that kernels compute with.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "megatrain/core/types.hpp"

namespace megatrain {

/// The upper half of an fp32 number. It only stores: arithmetic happens in fp32.
struct bf16 {
  std::uint16_t bits;

  bf16() = default;

  /// Rounds to nearest, ties to even. A NaN stays a NaN.
  MEGATRAIN_HOST_DEVICE explicit bf16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto wide = detail::bit_cast<std::uint32_t>(value);
    const bool is_nan = (wide & 0x7FFFFFFFU) > 0x7F800000U;
    bits = static_cast<std::uint16_t>(is_nan ? 0x7FFFU : (wide + 0x7FFFU + ((wide >> 16U) & 1U)) >> 16U);
#endif
  }

  MEGATRAIN_HOST_DEVICE explicit operator float() const {
    return detail::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16U);
  }
};

/// The type of a model's matrix products and activations.
template <class T>
concept Scalar = std::same_as<T, float> || std::same_as<T, bf16>;

/// A `Scalar` named at run time.
enum class DType : std::uint8_t { bf16, fp32 };

template <class T>
  requires Scalar<std::remove_const_t<T>>
inline constexpr DType dtype_of = std::same_as<std::remove_const_t<T>, float> ? DType::fp32 : DType::bf16;

constexpr Index size_of(DType type) { return type == DType::fp32 ? 4 : 2; }

/// Calls `f` with a value of the type that `type` names.
template <class F>
decltype(auto) with_dtype(DType type, F&& f) {
  return type == DType::fp32 ? f(float{}) : f(bf16{});
}

}  // namespace megatrain
