// AWQ, in the layout that AutoAWQ calls "gemm". `qweight` is [K, N / 8], and a word has one input of eight
// outputs, in the order 0, 2, 4, 6, 1, 3, 5, 7. int4_columns.hpp has the rest. This header needs
// nlohmann/json.
#pragma once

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

inline std::vector<std::uint32_t> unpack_awq(const ColumnPacking& packing,
                                             HostView<const std::uint32_t> qweight, Index first_row,
                                             Index rows) {
  const Index words_in_row = ceil_div(packing.inputs, 8);
  std::vector<std::uint32_t> result(static_cast<std::size_t>(rows * words_in_row));
  std::vector<std::uint32_t> column_memory(static_cast<std::size_t>(words_in_row * 8));
  const HostView<std::uint32_t> column = view_of(column_memory);  // It serves eight rows.
  for (Index row = 0; row < rows; ++row) {
    const Index output = first_row + row;
    if (row == 0 || output % 8 == 0) {
      for (Index input = 0; input < packing.inputs; ++input)
        column[input] = qweight[input * (packing.outputs / 8) + output / 8];
    }
    const Index place = packing.places[static_cast<std::size_t>(output % 8)];
    const auto pairs = view_of(result).slice(row * words_in_row, words_in_row).as<std::uint8_t>();
    for (Index i = 0; i < pairs.size; ++i)
      pairs[i] = static_cast<std::uint8_t>(nibble_of(column[2 * i], place) |
                                           nibble_of(column[2 * i + 1], place) << 4U);
  }
  return result;
}

inline std::optional<QuantizedWeight> find_awq(QuantizedParts& parts) {
  if (parts.quantization().method != "awq" || !parts.has(parts.sibling("qweight"))) return std::nullopt;
  const Part codes = parts.take(parts.sibling("qweight"), {"I32"});
  codes.require_matrices(2);
  return column_packed_weight(parts, codes,
                              {.outputs = codes.shape()[1] * 8,
                               .inputs = codes.shape()[0],
                               .places = {0, 4, 1, 5, 2, 6, 3, 7},
                               .unpack = unpack_awq});
}

}  // namespace megatrain::detail
