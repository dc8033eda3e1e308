// GPTQ in 4 bits. `qweight` is [K / 8, N], and a word has eight inputs of one output, the low nibble first.
// `g_idx` gives each input's group. The format "gptq" stores each zero point less one, and "gptq_v2" stores
// it as it is. int4_columns.hpp has the rest. This header needs nlohmann/json.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "megatrain/io/quantized/int4_columns.hpp"

namespace megatrain::detail {

/// The config has no list of plain modules that all of GPTQ's loaders follow, so an export that changes a
/// quantized weight is plain throughout.
inline Quantization read_gptq_config(const ConfigKeys& keys) {
  const char* format_key = keys["checkpoint_format"].is_null() ? "format" : "checkpoint_format";
  const std::string format = keys.text(format_key, "gptq");
  keys.check(format == "gptq" || format == "gptq_v2", format_key, "only gptq and gptq_v2 are implemented");
  keys.check(!keys.flag("is_marlin_format", false), "is_marlin_format", "Marlin's layout is not implemented");

  // GPTQModel's `dynamic` gives some modules other settings. A pattern behind "-:" leaves them plain.
  ModuleList plain;
  std::vector<ScaleBlock> other_blocks;
  const ConfigKeys dynamic = keys.section("dynamic");
  const Json patterns = is_set(keys["dynamic"]) ? keys["dynamic"] : Json::object();
  for (const auto& entry : patterns.items()) {
    if (entry.key().starts_with("-:")) {
      plain.add("re:" + entry.key().substr(2));
      continue;
    }
    const ConfigKeys settings = dynamic.section(entry.key());
    if (settings.has("group_size")) other_blocks.push_back(read_column_config(settings, {}).blocks.front());
    settings.check(settings.integer("bits", 4) == 4, "bits", "only 4 bits are implemented");
  }
  Quantization result = read_column_config(keys, plain);
  result.blocks.insert(result.blocks.end(), other_blocks.begin(), other_blocks.end());
  result.zero_points_less_one = format == "gptq";
  return result;
}

inline std::vector<std::uint32_t> unpack_gptq(const ColumnPacking& packing,
                                              HostView<const std::uint32_t> qweight, Index first_row,
                                              Index rows) {
  constexpr Index band = 16;  // So many rows take their words from one cache line.
  const Index words_in_row = packing.inputs / 8;
  std::vector<std::uint32_t> result(static_cast<std::size_t>(rows * words_in_row));
  for (Index band_start = 0; band_start < rows; band_start += band) {
    const Index band_end = std::min(band_start + band, rows);
    for (Index word = 0; word < words_in_row; ++word) {
      for (Index row = band_start; row < band_end; ++row)
        view_of(result)[row * words_in_row + word] = qweight[word * packing.outputs + first_row + row];
    }
  }
  return result;
}

inline std::optional<QuantizedWeight> find_gptq(WeightComponents& components) {
  if (!components.has(components.sibling("qweight"))) return std::nullopt;
  const Component codes = components.take(components.sibling("qweight"), {"I32"});
  if (components.quantization().method != "gptq")
    codes.refuse("is packed by AWQ or by GPTQ, and config.json needs a quantization_config that says which");
  codes.require_matrices(2);
  return column_packed_weight(components, codes,
                              {.outputs = codes.shape()[1],
                               .inputs = codes.shape()[0] * 8,
                               .places = {0, 1, 2, 3, 4, 5, 6, 7},
                               .unpack = unpack_gptq});
}

}  // namespace megatrain::detail
