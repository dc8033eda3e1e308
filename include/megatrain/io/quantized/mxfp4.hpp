// MXFP4: 4-bit floats (E2M1), two in a byte with the low nibble first, and an exponent for each 32 inputs.
//
//   gate_up_proj_blocks  U8  [experts, N, K / 32, 16], as gpt-oss is published
//   gate_up_proj_scales  U8  [experts, N, K / 32]
//   weight_packed        U8  [N, K / 2], as compressed-tensors writes it
//   weight_scale         U8  [N, ceil(K / 32)]
//
// W = E2M1 x 2^(scale - 127). This header needs nlohmann/json.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "megatrain/encodings/mxfp4.hpp"
#include "megatrain/io/quantized/quantized_components.hpp"

namespace megatrain::detail {

/// The method "mxfp4" quantizes the experts and nothing else.
inline Quantization read_mxfp4_config(const ConfigKeys& /*keys*/) {
  return {.expected_encoding = [](const std::string& module) {
    return module.find(".experts.") == std::string::npos ? AnyEncoding() : Mxfp4Encoding{};
  }};
}

inline QuantizedWeight mxfp4_weight(const Component& codes, const Component& scales,
                                    const std::vector<Index>& shape) {
  const Index cols = shape.back();
  const Index blocks = ceil_div(cols, 32);
  scales.require_shape(with_columns(shape, blocks));
  const auto pack_rows = [=](Index first_row, Index rows, const RowMemory& out) {
    const Mxfp4Encoding encoding;
    const std::vector<std::byte> nibbles = codes.read(first_row * cols / 2, rows * cols / 2);
    const std::vector<std::byte> exponents = scales.read(first_row * blocks, rows * blocks);
    for (Index row = 0; row < rows; ++row)
      encoding.pack(nibbles.data() + row * cols / 2, exponents.data() + row * blocks, cols, out.row(row));
  };
  return {.shape = shape, .encoding = Mxfp4Encoding{}, .pack_rows = pack_rows, .scales = {scales}};
}

inline std::optional<QuantizedWeight> find_mxfp4(WeightComponents& components) {
  if (components.has(components.name("_blocks"))) {
    const Component codes = components.take(components.name("_blocks"), {"U8"});
    codes.require_matrices(4);
    const std::vector<Index>& stored = codes.shape();
    if (stored.size() != 4 || stored[3] != 16)
      codes.refuse(
          concat("has the shape ", excerpt(stored), ", where MXFP4 calls for [experts, N, K / 32, 16]"));
    const Component scales = components.take(components.name("_scales"), {"U8", "F8_E8M0"});
    QuantizedWeight weight = mxfp4_weight(codes, scales, {stored[0], stored[1], stored[2] * 32});
    weight.reads_transposed = true;
    return weight;
  }
  // NVFP4 has the same names, and scales of another type.
  const std::string scale_type = components.type_of(components.name("_scale"));
  if (!components.has(components.name("_packed")) || (scale_type != "U8" && scale_type != "F8_E8M0"))
    return std::nullopt;
  const Component codes = components.take(components.name("_packed"), {"U8"});
  codes.require_matrices();
  const Component scales = components.take(components.name("_scale"), {"U8", "F8_E8M0"});
  return mxfp4_weight(codes, scales, with_columns(codes.shape(), codes.shape().back() * 2));
}

}  // namespace megatrain::detail
