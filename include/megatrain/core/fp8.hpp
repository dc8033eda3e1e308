// Numbers of 8 bits, and the matrix multiplication of two matrices of them. encodings/fp8.hpp has weights
// that are stored in 8 bits.
#pragma once

#include <cstdint>
#include <limits>

#include "megatrain/core/gemm.hpp"

namespace megatrain::detail {

/// Named by their bits of exponent and mantissa. The first is finer, and the second reaches further.
enum class Fp8 : std::uint8_t { e4m3, e5m2 };

template <Fp8 Format>
struct Fp8Bits {
  static constexpr std::uint32_t mantissa = Format == Fp8::e4m3 ? 3 : 2;
  static constexpr std::uint32_t bias = Format == Fp8::e4m3 ? 7 : 15;
  static constexpr std::uint32_t largest = Format == Fp8::e4m3 ? 0x7E : 0x7B;  // 448 and 57,344.
  static constexpr std::uint32_t nan = 0x7F;

  /// To nearest, ties to even. What is too large becomes the largest.
  MEGATRAIN_HOST_DEVICE static std::uint32_t round(float value) {
    const auto wide = bit_cast<std::uint32_t>(value);
    const std::uint32_t sign = wide >> 24U & 0x80U, size = wide & 0x7FFFFFFFU, dropped = 23 - mantissa;
    if (size > 0x7F800000U) return nan;
    if (size < (128 - bias) << 23U) {
      // The last bit of this number is worth the least subnormal, so adding it does the rounding.
      const std::uint32_t carrier = (151 - bias - mantissa) << 23U;
      return sign | (bit_cast<std::uint32_t>(bit_cast<float>(size) + bit_cast<float>(carrier)) - carrier);
    }
    const std::uint32_t rounded = (size + (1U << (dropped - 1)) - 1 + (size >> dropped & 1U)) >> dropped;
    return sign | lesser(rounded - ((127 - bias) << mantissa), largest);
  }

  /// `first` is the lower byte.
  MEGATRAIN_HOST_DEVICE static std::uint16_t round_pair(float first, float second) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    std::uint16_t pair;
    if constexpr (Format == Fp8::e4m3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    }
    return pair;
#else
    return static_cast<std::uint16_t>(round(first) | round(second) << 8U);
#endif
  }

  static float widen(std::uint32_t bits) {
    if ((bits & 0x7FU) > largest) return std::numeric_limits<float>::quiet_NaN();
    const auto unbias = bit_cast<float>((254 - bias) << 23U);
    return bit_cast<float>((bits & 0x80U) << 24U | (bits & 0x7FU) << (23 - mantissa)) * unbias;
  }
};

/// It stands for its elements times `*scale`. Its rows are whole multiples of 16 bytes, and so aligned.
struct Fp8Matrix {
  Matrix<std::uint8_t> bits{};
  Fp8 format = Fp8::e4m3;
  const float* scale = nullptr;  // On the device.

  [[nodiscard]] Index width() const { return bits.cols; }
  [[nodiscard]] Fp8Matrix slice_rows(Index first, Index count) const {
    return {bits.slice_rows(first, count), format, scale};
  }
  [[nodiscard]] Fp8Matrix slice_cols(Index first, Index count) const {
    return {bits.slice_cols(first, count), format, scale};
  }
};

/// out = a b^T + addend + bias: tensor cores take fp8 in no other orientation. All else is as in `Gemm`.
struct Fp8Gemm {
  static constexpr Index batch = 1;

  Operand out;
  Fp8Matrix a;
  Fp8Matrix b;
  Operand addend{};
  Operand bias{};
};

inline void check_gemm(const Fp8Gemm& g) {
  require(g.a.bits.rows == g.out.rows && g.b.bits.rows == g.out.cols && g.a.width() == g.b.width() &&
              g.a.width() % 16 == 0 && !g.out.transpose,
          "fp8 gemm: cannot multiply ", g.a.bits.rows, "x", g.a.width(), " by ", g.b.width(), "x",
          g.b.bits.rows, " into ", g.out.rows, "x", g.out.cols);
}

template <class S>
concept MultipliesFp8 = requires(S stream, const Fp8Gemm& gemm) { stream.fp8_gemm(gemm); };

}  // namespace megatrain::detail
