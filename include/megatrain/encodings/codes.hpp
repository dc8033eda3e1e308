// What the built-in encodings share: small floating-point numbers, rows of 4-bit codes, and blocks of values
// with one scale.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>

#include "megatrain/core/simd.hpp"
#include "megatrain/memory/encoding.hpp"

namespace megatrain::detail {

/// The value of a float with a sign and so many bits of exponent and mantissa: <4, 3> is e4m3, and <5, 10> is
/// fp16. The code must be finite, and any bits above it are ignored. This needs no fp8 instruction, which
/// Ampere lacks.
template <unsigned ExponentBits, unsigned MantissaBits>
MEGATRAIN_HOST_DEVICE float small_float_value(std::uint32_t code) {
  constexpr unsigned magnitude_bits = ExponentBits + MantissaBits;
  constexpr std::uint32_t magnitude_mask = ((1U << magnitude_bits) - 1) << (23 - MantissaBits);
  constexpr std::uint32_t rebias = (128 - (1U << (ExponentBits - 1))) << 23U;
  // The signed shift leaves the sign in its place, and aligns the mantissa with that of an fp32.
  const auto aligned = static_cast<std::uint32_t>(static_cast<std::int32_t>(code << (31 - magnitude_bits)) >>
                                                  (8 - ExponentBits));
#ifdef __CUDA_ARCH__
  // The code's exponent is read as an fp32's, and a power of two corrects it. A subnormal code is a subnormal
  // fp32 until then, so the product is written out, where --use_fast_math cannot flush that to zero.
  auto value = bit_cast<float>(aligned & (fp32_sign | magnitude_mask));
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(value) : "f"(bit_cast<float>(rebias + (127U << 23U))));
  return value;
#else
  // Subnormal numbers are slow on the host, so it reads the code both as normal and as subnormal, which has
  // no leading one and twice the step. The smaller reading is the right one.
  const auto if_normal = bit_cast<float>((aligned & magnitude_mask) + rebias);
  const float if_subnormal = 2 * if_normal - bit_cast<float>(rebias + (1U << 23U));
  return bit_cast<float>(bit_cast<std::uint32_t>(lesser(if_normal, if_subnormal)) | (aligned & fp32_sign));
#endif
}

MEGATRAIN_HOST_DEVICE inline float e4m3_value(std::uint32_t code) { return small_float_value<4, 3>(code); }

/// The 4-bit float of MXFP4 and NVFP4.
MEGATRAIN_HOST_DEVICE inline float e2m1_value(std::uint32_t code) {
  static constexpr float values[16] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
  return values[code];
}

/// A row of 4-bit codes has two in each byte, the lower half first, and is padded to whole packs.
MEGATRAIN_HOST_DEVICE inline Index nibble_bytes(Index cols) { return round_up(cols, pack_size) / 2; }

/// Makes a word of four bytes out of the eight of `first` (0 to 3) and `second` (4 to 7), the lowest first. A
/// GPU does that in one instruction.
MEGATRAIN_HOST_DEVICE inline std::uint32_t pick_bytes(std::uint32_t first, std::uint32_t second, int a, int b,
                                                      int c, int d) {
#ifdef __CUDA_ARCH__
  return __byte_perm(first, second, static_cast<unsigned>(a | b << 4 | c << 8 | d << 12));
#else
  const std::uint64_t all = std::uint64_t{second} << 32U | first;
  const auto byte = [all](int number) { return static_cast<std::uint32_t>(all >> (8 * number)) & 0xFFU; };
  return byte(a) | byte(b) << 8U | byte(c) << 16U | byte(d) << 24U;
#endif
}

/// The 8 codes of one pack, each in a byte of its own.
struct Nibbles {
  std::uint32_t even;  // Those of lanes 0, 2, 4 and 6.
  std::uint32_t odd;

  MEGATRAIN_HOST_DEVICE Nibbles(const std::byte* codes, Index col) {
    const auto word = read_at<std::uint32_t>(codes, col / 2);
    even = word & 0x0F0F0F0FU;
    odd = word >> 4U & 0x0F0F0F0FU;
  }

  /// The word `upper`, with the lane's code in place of its lowest byte.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE std::uint32_t below(std::uint32_t upper, int lane) const {
    return pick_bytes(lane % 2 == 0 ? even : odd, upper, lane / 2, 5, 6, 7);
  }
  MEGATRAIN_HOST_DEVICE std::uint32_t operator[](int lane) const { return below(0, lane); }
};

/// Writes `code_of(value)` for each of the values, from the first half of the byte at `codes` on.
template <class CodeOf>
[[gnu::always_inline]] inline void write_nibbles(HostView<const float> values, std::byte* codes,
                                                 CodeOf code_of) {
  constexpr int width = 32;  // Elements that one stretch of vector code rounds.
  for (Index at = 0; at < values.size; at += width) {
    const Pack<float, width> pack = read_pack<width>(&values[at], values.size - at);
    Pack<std::uint32_t, width> wide;
    for (int i = 0; i < width; ++i) wide[i] = code_of(pack[i]);
    Pack<std::uint8_t, width / 2> pairs;
    for (int i = 0; i < width; i += 2) pairs[i / 2] = static_cast<std::uint8_t>(wide[i] | wide[i + 1] << 4U);
    write_pack(reinterpret_cast<std::uint8_t*>(codes + at / 2), ceil_div(values.size - at, 2), pairs);
  }
}

/// The largest magnitude among the values. It is not finite if any of them is not.
[[gnu::always_inline]] inline float largest_magnitude(HostView<const float> values) {
  // Magnitudes have the order of their bits, and a maximum of integers is vectorised without -ffast-math.
  std::uint32_t largest = 0;
  for (const float value : values) largest = std::max(largest, bit_cast<std::uint32_t>(value) & ~fp32_sign);
  return bit_cast<float>(largest);
}

/// Cuts the values into blocks of `width`, of which the last may be shorter, and calls
/// `encode(first, block, largest magnitude)` for each, as vector code. Returns false if a value is not
/// finite.
template <class Encode>
bool encode_blocks(HostView<const float> values, Index width, const Encode& encode) {
  bool is_finite = true;
  with_simd(best_simd(), [&] {
    for (Index first = 0; first < values.size && is_finite; first += width) {
      const HostView<const float> block = values.slice(first, std::min(width, values.size - first));
      const float largest = largest_magnitude(block);
      is_finite = bit_cast<std::uint32_t>(largest) < fp32_infinity;
      if (is_finite) encode(first, block, largest);
    }
  });
  return is_finite;
}

/// The number of inputs that share a scale, for a setting in which 0 stands for the whole row.
MEGATRAIN_HOST_DEVICE inline Index block_width(Index setting, Index cols) {
  return setting == 0 ? cols : setting;
}

/// The number of the block that has column `col`. A GPU divides several times faster in 32 bits.
MEGATRAIN_HOST_DEVICE inline Index block_of(Index col, Index width) {
  return static_cast<std::uint32_t>(col) / static_cast<std::uint32_t>(width);
}

/// A pack must not cross from one block into the next.
inline void check_block_setting(const char* format, Index setting) {
  require(setting >= 0 && setting % pack_size == 0 && setting <= Index{1} << 30, format,
          " needs one scale for each row, or for a multiple of 8 inputs, not for ", setting);
}

/// The end of an encoding's name.
inline std::string product_note(FloatType product) {
  return product == FloatType::fp32 ? "" : std::string(", rounded to ") + name_of(product);
}

inline void copy_into_row(std::byte* row, Index offset, const void* from, Index bytes) {
  std::memcpy(row + offset, from, static_cast<std::size_t>(bytes));
}

}  // namespace megatrain::detail
