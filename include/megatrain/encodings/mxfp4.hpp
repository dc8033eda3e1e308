// MXFP4, in which gpt-oss's experts are published: 4-bit floats, with a power of two for each 32.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>

#include "megatrain/encodings/codes.hpp"

namespace megatrain {

/// value = e2m1(code) x 2^(scale - 127), which bf16 holds exactly. A row has its codes, and then a byte for
/// each block's scale.
struct Mxfp4Encoding {
  static constexpr Index block = 32;

  static std::string name() { return "mxfp4"; }
  static Index row_bytes(Index cols) { return detail::nibble_bytes(cols) + detail::ceil_div(cols, block); }

  MEGATRAIN_HOST_DEVICE static Pack<> decode(const std::byte* row, Index cols, Index col) {
    const detail::Nibbles codes(row, col);
    const float scale = power_of_two(read_at<std::uint8_t>(row, detail::nibble_bytes(cols) + col / block));
    Pack<> values;
    for (int i = 0; i < pack_size; ++i) values[i] = detail::e2m1_value(codes[i]) * scale;
    return values;
  }

  /// The scale brings a block's largest magnitude to between 3.5 and 7, so that it is rounded to 4 or 6. So
  /// values that are in MXFP4 already do not change.
  static bool encode(HostView<const float> values, Index cols, std::byte* row) {
    return detail::encode_blocks(values, block, [=](Index first, HostView<const float> own, float largest) {
      // Adding a quarter to the mantissa carries into the exponent from 1.75 on.
      const std::uint32_t exponent = (detail::bit_cast<std::uint32_t>(largest) + (1U << 21U)) >> 23U;
      const std::uint32_t scale = std::clamp(exponent, 2U, 254U) - 2;
      row[detail::nibble_bytes(cols) + first / block] = static_cast<std::byte>(scale);
      const float inverse = power_of_two(254 - scale);
      detail::write_nibbles(own, row + first / 2,
                            [inverse](float value) { return nearest_code(value * inverse); });
    });
  }

  /// Makes a row of its published codes, the lower half of a byte first, and its scales.
  static void pack(const std::byte* nibbles, const std::byte* scales, Index cols, std::byte* row) {
    detail::copy_into_row(row, 0, nibbles, detail::ceil_div(cols, 2));
    detail::copy_into_row(row, detail::nibble_bytes(cols), scales, detail::ceil_div(cols, block));
  }

 private:
  /// 2^(scale - 127). For a scale of 0 that is a subnormal number.
  MEGATRAIN_HOST_DEVICE static float power_of_two(std::uint32_t scale) {
    return detail::bit_cast<float>(detail::greater(scale << 23U, 1U << 22U));
  }

  /// Counts the midpoints between codes that lie below the magnitude. A tie goes to the even code.
  [[gnu::always_inline]] static std::uint32_t nearest_code(float value) {
    const auto bits = detail::bit_cast<std::uint32_t>(value);
    const auto magnitude = detail::bit_cast<float>(bits & ~detail::fp32_sign);
    const int below = int{magnitude > 0.25F} + int{magnitude >= 0.75F} + int{magnitude > 1.25F} +
                      int{magnitude >= 1.75F} + int{magnitude > 2.5F} + int{magnitude >= 3.5F} +
                      int{magnitude > 5};
    return static_cast<std::uint32_t>(below) | (bits >> 28U & 8U);
  }
};

static_assert(Encoding<Mxfp4Encoding>);

}  // namespace megatrain
