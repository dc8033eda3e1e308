// Weights in fp8 (e4m3), with an fp32 scale for each block, each row or the whole tensor.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>

#include "megatrain/core/fp8.hpp"
#include "megatrain/encodings/codes.hpp"

namespace megatrain {

/// value = e4m3(code) x scale. A row has its codes, and then an fp32 scale for each block. The scale of a
/// tensor, or of a block of 128 x 128, is repeated in each row that it covers.
struct Fp8Encoding {
  Index block = 0;  ///< The inputs that share a scale. 0 means the whole row.
  FloatType product = FloatType::fp32;

  [[nodiscard]] std::string name() const {
    const std::string scales = block == 0 ? "a scale for each row" : "blocks of " + std::to_string(block);
    return "fp8 (" + scales + detail::product_note(product) + ')';
  }

  [[nodiscard]] Index row_bytes(Index cols) const {
    detail::check_block_setting("fp8", block);
    return scale_offset(cols, blocks(cols));
  }

  MEGATRAIN_HOST_DEVICE Pack<> decode(const std::byte* row, Index cols, Index col) const {
    const auto codes = read_at<std::uint64_t>(row, col);
    const Index number = detail::block_of(col, detail::block_width(block, cols));
    const auto scale = read_at<float>(row, scale_offset(cols, number));
    Pack<> values;
    for (int i = 0; i < pack_size; ++i)
      values[i] = detail::e4m3_value(static_cast<std::uint32_t>(codes >> (8 * i))) * scale;
    return values;
  }

  /// A block's largest magnitude becomes 448, which is the largest code.
  bool encode(HostView<const float> values, Index cols, std::byte* row) const {
    const Index width = detail::block_width(block, cols);
    return detail::encode_blocks(values, width, [=](Index first, HostView<const float> own, float largest) {
      const float scale = std::max(largest / 448, std::numeric_limits<float>::min());
      write_at(row, scale_offset(cols, first / width), scale);
      for (Index i = 0; i < own.size; ++i)
        row[first + i] = static_cast<std::byte>(detail::Fp8Bits<detail::Fp8::e4m3>::round(own[i] / scale));
    });
  }

  /// Makes a row of its published codes and scales. Returns false if a code is NaN.
  bool pack(const std::byte* codes, const float* scales, Index cols, std::byte* row) const {
    detail::copy_into_row(row, 0, codes, cols);
    detail::copy_into_row(row, scale_offset(cols, 0), scales, blocks(cols) * Index{sizeof(float)});
    // Only in a NaN are the lower 7 bits all set, so that adding one carries into the eighth.
    constexpr std::uint64_t ones = 0x0101010101010101U;
    std::uint64_t carries = 0;
    for (Index col = 0; col < cols; col += pack_size)
      carries |= (read_at<std::uint64_t>(row, col) & 0x7F * ones) + ones;
    return (carries & 0x80 * ones) == 0;
  }

 private:
  [[nodiscard]] Index blocks(Index cols) const {
    return detail::ceil_div(cols, detail::block_width(block, cols));
  }

  MEGATRAIN_HOST_DEVICE static Index scale_offset(Index cols, Index number) {
    return detail::round_up(cols, pack_size) + number * Index{sizeof(float)};
  }
};

static_assert(Encoding<Fp8Encoding>);

}  // namespace megatrain
