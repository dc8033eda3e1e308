// What AWQ and GPTQ share. Both store 4-bit integers with an output in each column, under the same names:
//
//   qweight  I32    the codes, which each method packs in its own way
//   qzeros   I32    [ceil(K / group), N / 8], eight outputs in a word
//   scales   float  [ceil(K / group), N]
//
// W = (nibble - zero point) x scale. An encoding has an output in each row, so reading transposes all three.
// This header needs nlohmann/json.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "megatrain/io/quantized/int4.hpp"

namespace megatrain::detail {

/// How a method packs its words.
struct ColumnPacking {
  Index outputs = 0;
  Index inputs = 0;
  /// The place of each of eight outputs among the nibbles of a word of `qzeros`.
  std::array<Index, 8> places{};
  /// Gives `rows` rows of nibbles from `first_row`, in words of eight inputs with the low nibble first.
  std::vector<std::uint32_t> (*unpack)(const ColumnPacking& packing, HostView<const std::uint32_t> qweight,
                                       Index first_row, Index rows) = nullptr;
};

/// What the configs of both methods say alike.
inline Quantization read_column_config(const ConfigKeys& keys, const ModuleList& plain) {
  keys.check(keys.integer("bits", 4) == 4, "bits", "only 4 bits are implemented");
  const Index group_size = read_group_size(keys, "group_size", 128);
  const Int4Encoding encoding{.group = group_size, .scale_type = FloatType::fp16, .has_zero_points = true};
  return {.blocks = {{.rows = 1, .cols = group_size}}, .expected_encoding = all_modules_but(plain, encoding)};
}

/// The scales and the zero points of some outputs: first all groups of one output, then those of the next.
struct ColumnScales {
  std::vector<float> factors;
  std::vector<std::uint8_t> zeros;
};

inline ColumnScales read_column_scales(const Component& scales, const Component& zero_points,
                                       const ColumnPacking& packing, bool zero_points_less_one,
                                       Index first_row, Index rows) {
  const Index groups = scales.shape().front();
  const Index first_word = first_row / 8;
  const Index words = ceil_div(first_row + rows, 8) - first_word;
  const auto size = static_cast<std::size_t>(rows * groups);
  ColumnScales result{std::vector<float>(size), std::vector<std::uint8_t>(size)};
  for (Index group = 0; group < groups; ++group) {
    const std::vector<float> factors = scales.read_numbers(group * packing.outputs + first_row, rows);
    const std::vector<std::uint32_t> zero_words =
        zero_points.read<std::uint32_t>(group * zero_points.shape().back() + first_word, words);
    for (Index row = 0; row < rows; ++row) {
      const Index output = first_row + row;
      const Index place = packing.places[static_cast<std::size_t>(output % 8)];
      const std::uint8_t zero = nibble_of(view_of(zero_words)[output / 8 - first_word], place);
      view_of(result.factors)[row * groups + group] = view_of(factors)[row];
      // Less one, a zero point of 0 wraps round to 15.
      view_of(result.zeros)[row * groups + group] = zero_points_less_one ? nibble_of(zero + 1U, 0) : zero;
    }
  }
  return result;
}

/// Takes the scales and the zero points that belong to `codes`.
inline QuantizedWeight column_packed_weight(WeightComponents& components, const Component& codes,
                                            const ColumnPacking& packing) {
  const Component scales = components.take(components.sibling("scales"), {"F16", "BF16", "F32"});
  scales.require_matrices(2);
  const Index group_size = group_size_of(components.quantization(), packing.inputs, scales.shape().front());
  const Index groups = blocks_along(packing.inputs, group_size);
  scales.require_shape({groups, packing.outputs});
  const Component zero_points = components.take(components.sibling("qzeros"), {"I32"});
  zero_points.require_shape({groups, ceil_div(packing.outputs, 8)});

  const Int4Encoding encoding{
      .group = group_size, .scale_type = float_type_of(scales), .has_zero_points = true};
  const bool zero_points_less_one = components.quantization().zero_points_less_one;
  const auto pack_rows = [=](Index first_row, Index rows, const RowMemory& out) {
    const Index words_in_row = ceil_div(packing.inputs, 8);
    const std::vector<std::uint32_t> nibbles =
        packing.unpack(packing, view_of(*codes.all_words()), first_row, rows);
    const ColumnScales own =
        read_column_scales(scales, zero_points, packing, zero_points_less_one, first_row, rows);
    for (Index row = 0; row < rows; ++row) {
      encoding.pack(reinterpret_cast<const std::byte*>(nibbles.data() + row * words_in_row),
                    own.factors.data() + row * groups, own.zeros.data() + row * groups, packing.inputs,
                    out.row(row));
    }
  };
  QuantizedWeight weight{.shape = {packing.outputs, packing.inputs},
                         .encoding = encoding,
                         .pack_rows = pack_rows,
                         .scales = {scales},
                         .reads_transposed = true};
  if (components.has(components.sibling("g_idx"))) {
    const Component group_of_input = components.take(components.sibling("g_idx"), {"I32", "I64"});
    group_of_input.require_shape({packing.inputs});
    weight.check = [=] { require_groups_in_order(group_of_input, group_size); };
  }
  return weight;
}

}  // namespace megatrain::detail
