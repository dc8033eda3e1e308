// NVFP4: 4-bit floats (E2M1), two in a byte with the low nibble first, an fp8 scale for each 16 inputs, and
// one more scale for the matrix.
//
//   ModelOpt        compressed-tensors
//   weight          weight_packed        U8       [N, K / 2]
//   weight_scale    weight_scale         F8_E4M3  [N, ceil(K / 16)]
//   weight_scale_2  weight_global_scale  F32      one number
//
// ModelOpt has W = E2M1 x (scale x scale_2), and compressed-tensors W = E2M1 x (scale / global_scale). This
// header needs nlohmann/json.
#pragma once

#include <cmath>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "megatrain/encodings/nvfp4.hpp"
#include "megatrain/io/quantized/fp8.hpp"

namespace megatrain::detail {

/// ModelOpt's folders have NVFP4, fp8 or both. Older ones describe that in a file of its own, whose
/// `quantization` has the same keys.
inline Quantization read_modelopt_config(const ConfigKeys& keys) {
  const std::string algorithm = keys.text("quant_algo", "");
  const bool is_fp8 = algorithm == "FP8" || algorithm == "FP8_PER_CHANNEL_PER_TOKEN";
  const bool is_nvfp4 = algorithm == "NVFP4" || algorithm == "W4A16_NVFP4";
  keys.check(is_fp8 || is_nvfp4 || algorithm == "MIXED_PRECISION", "quant_algo",
             "only NVFP4, FP8 and a mix of the two are implemented");
  const ModuleList plain(keys, keys["ignore"].is_null() ? "exclude_modules" : "ignore");
  const AnyEncoding encoding = is_fp8 ? AnyEncoding(Fp8Encoding{.block = ScaleBlock::all}) : Nvfp4Encoding{};
  return {.blocks = usual_fp8_blocks(),
          .loads_in_transformers = false,
          .expected_encoding = all_modules_but(plain, encoding)};
}

inline std::optional<QuantizedWeight> find_nvfp4(WeightComponents& components) {
  const bool divides = components.has(components.name("_packed"));
  const bool multiplies =
      components.type_of(components.name()) == "U8" &&
      (components.has(components.name("_scale")) || components.has(components.name("_scale_2")));
  if (!divides && !multiplies) return std::nullopt;
  const Component codes = components.take(components.name(divides ? "_packed" : ""), {"U8"});
  codes.require_matrices();
  const Index cols = codes.shape().back() * 2;
  const Index blocks = ceil_div(cols, 16);
  const Component scales = components.take(components.name("_scale"), {"F8_E4M3"});
  scales.require_shape(with_columns(codes.shape(), blocks));
  const Component outer =
      components.take(components.name(divides ? "_global_scale" : "_scale_2"), {"F32", "BF16", "F16"});
  if (outer.stored().size != 1) outer.require_shape({1});

  // compressed-tensors always expands NVFP4 to bf16.
  const Nvfp4Encoding encoding{.divides = divides, .product = divides ? FloatType::bf16 : FloatType::fp32};
  const auto pack_rows = [=](Index first_row, Index rows, const RowMemory& out) {
    const std::vector<std::byte> nibbles = codes.read(first_row * cols / 2, rows * cols / 2);
    const std::vector<std::byte> factors = scales.read(first_row * blocks, rows * blocks);
    const float outer_scale = outer.read_numbers(0, 1).front();
    for (Index row = 0; row < rows; ++row) {
      encoding.pack(nibbles.data() + row * cols / 2, factors.data() + row * blocks, outer_scale, cols,
                    out.row(row));
    }
  };
  const auto check_divisor = [=] {
    if (divides && outer.read_numbers(0, 1).front() == 0)
      outer.refuse("is 0, and the scales are divided by it");
  };
  return QuantizedWeight{.shape = with_columns(codes.shape(), cols),
                         .encoding = encoding,
                         .pack_rows = pack_rows,
                         .scales = {scales, outer},
                         .check = check_divisor};
}

}  // namespace megatrain::detail
