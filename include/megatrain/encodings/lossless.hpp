// bf16 weights in 12.3 bits each, with every bit of their values.
//
// A weight's sign and mantissa are noise, and keep their byte. Its exponent almost always lies within 14 of
// the largest in its block, so 4 bits hold the difference. The 16th code marks all other exponents.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>

#include "megatrain/encodings/codes.hpp"
#include "megatrain/memory/split_float.hpp"

namespace megatrain {

/// A row has four arrays:
/// 1. a byte for each weight, with its mantissa and, in the lowest bit, its sign;
/// 2. a 4-bit code for each weight: how far its exponent lies below its block's largest, or `rare`;
/// 3. two bytes for each block: its largest exponent, and the commonest among its rare ones. So any number of
///    zeros costs nothing;
/// 4. the exceptions, which are the rare exponents that differ from that. Each has two bytes for its column
///    plus one, and a byte for the exponent. Unused ones are zero.
///
/// A row's size depends on its width alone, so a plan needs no weights. A row with more exceptions than it
/// has room for cannot be encoded, and `leaving_overflows_plain` then leaves its tensor plain.
struct LosslessEncoding {
  static constexpr bool is_lossless = true;
  static constexpr Index block = 128;

  static std::string name() { return "lossless"; }

  /// The exceptions get what is left of 0.77 of the plain size, and room for two at least.
  MEGATRAIN_HOST_DEVICE static Index row_bytes(Index cols) {
    const Index least = detail::round_up(exceptions_offset(cols) + 2 * exception_bytes, 8);
    const Index budget = 2 * cols * 77 / 100 / 8 * 8;
    return detail::greater(least, budget);
  }

  MEGATRAIN_HOST_DEVICE static Pack<> decode(const std::byte* row, Index cols, Index col) {
    const auto bytes = detail::bit_cast<Pack<std::uint32_t, 2>>(read_at<std::uint64_t>(row, col));
    const detail::Nibbles codes(row + codes_offset(cols), col);
    const std::uint32_t header = read_at<std::uint16_t>(row, block_offset(cols, col / block));

    // 1. Find the exponents, four in each word. No code is greater than the largest exponent.
    const std::uint32_t largest = (header & 0xFFU) * each_byte;
    std::uint32_t even = largest - codes.even;
    std::uint32_t odd = largest - codes.odd;

    // 2. Replace the rare ones. Adding one to a code carries into its fifth bit only if it is `rare`.
    if ((((codes.even + each_byte) | (codes.odd + each_byte)) & 16 * each_byte) != 0) {
      MEGATRAIN_DETAIL_NO_UNROLL
      for (int i = 0; i < pack_size; ++i) {
        if (codes[i] != rare) continue;
        const std::uint32_t exponent = rare_exponent(row, cols, col + i, header >> 8U);
        if (i % 2 == 0) even = with_byte(even, i / 2, exponent);
        if (i % 2 == 1) odd = with_byte(odd, i / 2, exponent);
      }
    }

    // 3. Put each exponent above its byte, and rotate the sign from the lowest bit into the highest.
    Pack<> values;
    for (int i = 0; i < pack_size; ++i) {
      const std::uint32_t word =
          detail::pick_bytes(bytes[i / 4], i % 2 == 0 ? even : odd, i % 4, i % 4, i % 4, 4 + i / 2);
      values[i] = detail::bit_cast<float>((word >> 1U | word << 31U) & 0xFFFF0000U);
    }
    return values;
  }

  /// A value that is finer than bf16 is first rounded, just as a plain bf16 group rounds it.
  static bool encode(HostView<const float> values, Index cols, std::byte* row) {
    Index exceptions_end = exceptions_offset(cols);
    for (Index first = 0; first < cols; first += block) {
      const HostView<const float> own = values.slice(first, std::min(block, cols - first));
      Pack<std::uint8_t, block> exponents{};
      std::uint8_t largest = 0;
      bool has_rare_exponent = false;
      detail::with_simd(best_simd(), [&] {
        largest = split(own, row + first, exponents);
        has_rare_exponent = write_codes(exponents, own.size, largest, row + codes_offset(cols) + first / 2);
      });
      write_at(row, block_offset(cols, first / block), largest);
      if (!has_rare_exponent) continue;

      const HostView<const std::uint8_t> used(exponents.lanes, own.size);
      const std::uint8_t commonest = commonest_rare(used, largest);
      write_at(row, block_offset(cols, first / block) + 1, commonest);
      for (Index i = 0; i < used.size; ++i) {
        if (!is_rare(used[i], largest) || used[i] == commonest) continue;
        const Index key = first + i + 1;
        if (key > 0xFFFF || exceptions_end + exception_bytes > row_bytes(cols)) return false;
        write_at(row, exceptions_end, static_cast<std::uint16_t>(key));
        write_at(row, exceptions_end + 2, used[i]);
        exceptions_end += exception_bytes;
      }
    }
    return true;
  }

 private:
  static constexpr std::uint32_t rare = 15;
  static constexpr std::uint32_t each_byte = 0x01010101U;
  static constexpr Index exception_bytes = 3;

  MEGATRAIN_HOST_DEVICE static Index codes_offset(Index cols) { return detail::round_up(cols, pack_size); }
  MEGATRAIN_HOST_DEVICE static Index block_offset(Index cols, Index number) {
    return codes_offset(cols) + detail::nibble_bytes(cols) + 2 * number;
  }
  MEGATRAIN_HOST_DEVICE static Index exceptions_offset(Index cols) {
    return block_offset(cols, detail::ceil_div(cols, block));
  }

  MEGATRAIN_HOST_DEVICE static std::uint32_t with_byte(std::uint32_t word, int place, std::uint32_t byte) {
    return (word & ~(0xFFU << (8 * place))) | byte << (8 * place);
  }

  /// The exponent in the column's exception, or `commonest` if it has none.
  MEGATRAIN_HOST_DEVICE static std::uint32_t rare_exponent(const std::byte* row, Index cols, Index col,
                                                           std::uint32_t commonest) {
    const std::byte* const last = row + row_bytes(cols) - exception_bytes;
    const auto wanted = static_cast<std::uint32_t>(col + 1);
    MEGATRAIN_DETAIL_NO_UNROLL
    for (const std::byte* exception = row + exceptions_offset(cols); exception <= last;
         exception += exception_bytes) {
      const std::uint32_t key =
          read_at<std::uint8_t>(exception, 0) + 256U * read_at<std::uint8_t>(exception, 1);
      if (key == 0) break;
      if (key == wanted) return read_at<std::uint8_t>(exception, 2);
    }
    return commonest;
  }

  static bool is_rare(std::uint32_t exponent, std::uint32_t largest) { return largest - exponent >= rare; }

  /// Writes the values' signs and mantissas, sets their `exponents`, and returns the largest of those.
  [[gnu::always_inline]] static std::uint8_t split(HostView<const float> values, std::byte* to,
                                                   Pack<std::uint8_t, block>& exponents) {
    std::uint8_t largest = 0;
    for (Index i = 0; i < values.size; ++i) {
      // A value that is bf16 already keeps its bits, which rounding would change in a NaN.
      const auto wide = detail::bit_cast<std::uint32_t>(values[i]);
      const std::uint32_t bits = (wide & 0xFFFFU) == 0 ? wide >> 16U : detail::upper_half(values[i]);
      to[i] = static_cast<std::byte>((bits & 0x7FU) << 1U | bits >> 15U);
      exponents.lanes[i] = static_cast<std::uint8_t>(bits >> 7U);
      largest = std::max(largest, exponents.lanes[i]);
    }
    return largest;
  }

  /// Writes the codes of the first `count` exponents, and returns whether any is rare.
  [[gnu::always_inline]] static bool write_codes(const Pack<std::uint8_t, block>& exponents, Index count,
                                                 std::uint8_t largest, std::byte* to) {
    Pack<std::uint8_t, block> codes{};
    std::uint8_t highest = 0;
    for (Index i = 0; i < count; ++i) {
      codes.lanes[i] = std::min(static_cast<std::uint8_t>(largest - exponents.lanes[i]), std::uint8_t{rare});
      highest = std::max(highest, codes.lanes[i]);
    }
    for (Index i = 0; i < detail::ceil_div(count, 2); ++i)
      to[i] = static_cast<std::byte>(codes.lanes[2 * i] | codes.lanes[2 * i + 1] << 4U);
    return highest == rare;
  }

  static std::uint8_t commonest_rare(HostView<const std::uint8_t> exponents, std::uint8_t largest) {
    Pack<std::uint8_t, 256> counts{};
    for (const std::uint8_t exponent : exponents) {
      if (is_rare(exponent, largest)) ++counts[exponent];
    }
    return static_cast<std::uint8_t>(std::ranges::max_element(counts.lanes) - counts.lanes);
  }
};

static_assert(Encoding<LosslessEncoding>);

}  // namespace megatrain
