// AWQ, in the layout that AutoAWQ calls "gemm". `qweight` is [K, N / 8], and a word has one input of eight
// outputs, in the order 0, 2, 4, 6, 1, 3, 5, 7. int4_columns.hpp has the rest. This header needs
// nlohmann/json.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "megatrain/io/quantized/int4_columns.hpp"

namespace megatrain::detail {

inline Quantization read_awq_config(const ConfigKeys& keys) {
  for (const char* key : {"version", "format"})
    keys.check(is_spelling_of(keys.text(key, "gemm"), "gemm"), key, "only AWQ's gemm layout is implemented");
  keys.check(keys.flag("zero_point", true), "zero_point", "only AWQ with zero points is implemented");
  Quantization result = read_column_config(keys, ModuleList(keys, "modules_to_not_convert"));
  result.plain_module_keys = {"modules_to_not_convert"};
  return result;
}

/// Takes eight words as a matrix of 8 x 8 nibbles, and transposes it. Each round swaps the two off-diagonal
/// quarters of every square, for squares with sides of 8, 4 and 2.
inline void transpose_nibbles(std::array<std::uint32_t, 8>& words) {
  const auto swap_quarters = [&](std::size_t half, std::uint32_t left_halves) {
    for (std::size_t square = 0; square < 8; square += 2 * half) {
      for (std::size_t upper = square; upper < square + half; ++upper) {
        const std::uint32_t difference = ((words[upper] >> (4 * half)) ^ words[upper + half]) & left_halves;
        words[upper] ^= difference << (4 * half);
        words[upper + half] ^= difference;
      }
    }
  };
  swap_quarters(4, 0x0000FFFFU);
  swap_quarters(2, 0x00FF00FFU);
  swap_quarters(1, 0x0F0F0F0FU);
}

inline std::vector<std::uint32_t> unpack_awq(const ColumnPacking& packing,
                                             HostView<const std::uint32_t> qweight, Index first_row,
                                             Index rows) {
  const Index words_in_row = packing.inputs / 8;
  const Index columns = packing.outputs / 8;
  std::vector<std::uint32_t> result(static_cast<std::size_t>(rows * words_in_row));
  // Moves eight inputs of the eight outputs in one column, as far as those outputs are wanted.
  const auto move_square = [&](Index column, Index word) {
    std::array<std::uint32_t, 8> square{};
    for (std::size_t i = 0; i < 8; ++i)
      square[i] = qweight[(word * 8 + static_cast<Index>(i)) * columns + column];
    transpose_nibbles(square);
    for (std::size_t i = 0; i < 8; ++i) {
      const Index row = column * 8 + static_cast<Index>(i) - first_row;
      if (row >= 0 && row < rows)
        view_of(result)[row * words_in_row + word] = square[static_cast<std::size_t>(packing.places[i])];
    }
  };
  constexpr Index band = 16;  // So many words fill a cache line of the result.
  for (Index band_start = 0; band_start < words_in_row; band_start += band) {
    const Index band_end = std::min(band_start + band, words_in_row);
    for (Index column = first_row / 8; column < ceil_div(first_row + rows, 8); ++column) {
      for (Index word = band_start; word < band_end; ++word) move_square(column, word);
    }
  }
  return result;
}

inline std::optional<QuantizedWeight> find_awq(WeightComponents& components) {
  if (components.quantization().method != "awq" || !components.has(components.sibling("qweight")))
    return std::nullopt;
  const Component codes = components.take(components.sibling("qweight"), {"I32"});
  codes.require_matrices(2);
  if (codes.shape()[0] % 8 != 0) codes.refuse("has a number of inputs that is no multiple of 8");
  return column_packed_weight(components, codes,
                              {.outputs = codes.shape()[1] * 8,
                               .inputs = codes.shape()[0],
                               .places = {0, 4, 1, 5, 2, 6, 3, 7},
                               .unpack = unpack_awq});
}

}  // namespace megatrain::detail
