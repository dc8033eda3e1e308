// The 4-bit integers of compressed-tensors, which it calls "pack-quantized".
//
//   weight_packed      I32    [N, ceil(K / 8)], eight inputs in a word, the low nibble first
//   weight_scale       float  [N, ceil(K / group)]
//   weight_shape       I64    the numbers N and K
//   weight_zero_point  I32    [ceil(N / 8), ceil(K / group)], eight outputs in a word; only if asymmetric
//
// W = (nibble - zero point) x scale, and the zero point is 8 if there are none. This header needs
// nlohmann/json.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "megatrain/encodings/int4.hpp"
#include "megatrain/io/quantized/quantized_components.hpp"

namespace megatrain::detail {

/// Nibble number `place` of a word, counted from the low end.
inline std::uint8_t nibble_of(std::uint32_t word, Index place) {
  return static_cast<std::uint8_t>((word >> (4 * place)) & 15U);
}

/// The config's group size that gives `groups` groups in a row of `cols` inputs. If none does, it is the
/// config's first, and the caller's check of the scales' shape then names the fault.
inline Index group_size_of(const Quantization& quantization, Index cols, Index groups) {
  for (const ScaleBlock& block : quantization.blocks) {
    if (block.rows == 1 && blocks_along(cols, block.cols) == groups) return block.cols;
  }
  return quantization.blocks.empty() ? ScaleBlock::all : quantization.blocks.front().cols;
}

/// Where a folder stores the group of each input, it must be the plain order. With "act-order" it is not,
/// and neighbouring inputs then share no scale.
inline void require_groups_in_order(const Component& group_of_input, Index group_size) {
  const std::vector<Index> groups = group_of_input.read_integers();
  for (Index input = 0; input < count(groups); ++input) {
    const Index expected = group_size == ScaleBlock::all ? 0 : input / group_size;
    if (view_of(groups)[input] == expected) continue;
    group_of_input.refuse(
        "permutes the inputs among the groups (desc_act, or act-order), which is not implemented; use a "
        "folder "
        "that was quantized without that, or the unquantized model");
  }
}

inline std::optional<QuantizedWeight> find_packed_int4(WeightComponents& components) {
  if (components.type_of(components.name("_packed")) != "I32") return std::nullopt;
  const Component codes = components.take(components.name("_packed"), {"I32"});
  codes.require_matrices();
  const Index words_in_row = codes.shape().back();
  Index cols = words_in_row * 8;
  if (components.has(components.name("_shape"))) {
    const Component stored_shape = components.take(components.name("_shape"), {"I64", "I32"});
    stored_shape.require_shape({count(codes.shape())});
    const std::vector<Index> shape = stored_shape.read_integers();
    if (shape.back() <= cols - 8 || shape.back() > cols || shape != with_columns(codes.shape(), shape.back()))
      stored_shape.refuse(
          concat("is ", excerpt(shape), ", but 4-bit codes of ", excerpt(codes.shape()), " are stored"));
    cols = shape.back();
  }

  const Component scales = components.take(components.name("_scale"), {"BF16", "F16", "F32"});
  scales.require_matrices();
  const Index group_size = group_size_of(components.quantization(), cols, scales.shape().back());
  const Index groups = blocks_along(cols, group_size);
  scales.require_shape(with_columns(codes.shape(), groups));
  std::optional<Component> zero_points;
  if (components.quantization().needs_zero_points || components.has(components.name("_zero_point"))) {
    codes.require_matrices(2);
    zero_points = components.take(components.name("_zero_point"), {"I32"});
    zero_points->require_shape({ceil_div(codes.shape().front(), 8), groups});
  }

  const Int4Encoding encoding{.group = group_size,
                              .scale_type = float_type_of(scales),
                              .has_zero_points = zero_points.has_value(),
                              .product = float_type_of(scales)};
  const auto pack_rows = [=](Index first_row, Index rows, const RowMemory& out) {
    const Index code_bytes = words_in_row * 4;
    const std::vector<std::byte> nibbles = codes.read(first_row * code_bytes, rows * code_bytes);
    const std::vector<float> factors = scales.read_numbers(first_row * groups, rows * groups);
    std::vector<std::uint32_t> zero_words;  // The zero points of the eight rows that `row` is one of.
    std::vector<std::uint8_t> zeros(static_cast<std::size_t>(groups));
    for (Index row = 0; row < rows; ++row) {
      const Index output = first_row + row;
      if (zero_points && (row == 0 || output % 8 == 0))
        zero_words = zero_points->read<std::uint32_t>(output / 8 * groups, groups);
      for (std::size_t group = 0; group < zero_words.size(); ++group)
        zeros[group] = nibble_of(zero_words[group], output % 8);
      encoding.pack(nibbles.data() + row * code_bytes, factors.data() + row * groups, zeros.data(), cols,
                    out.row(row));
    }
  };
  QuantizedWeight weight{.shape = with_columns(codes.shape(), cols),
                         .encoding = encoding,
                         .pack_rows = pack_rows,
                         .scales = {scales}};
  if (components.has(components.name("_g_idx"))) {
    const Component group_of_input = components.take(components.name("_g_idx"), {"I32", "I64"});
    group_of_input.require_shape({cols});
    weight.check = [=] { require_groups_in_order(group_of_input, group_size); };
  }
  return weight;
}

}  // namespace megatrain::detail
