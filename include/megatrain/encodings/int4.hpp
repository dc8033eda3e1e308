// Weights as 4-bit integers with a scale for each group: compressed-tensors' int4, AWQ and GPTQ.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>

#include "megatrain/encodings/codes.hpp"

namespace megatrain {

/// value = (code - zero point) x scale. A row has its codes, and then a record for each group: its scale,
/// and perhaps a byte for its zero point, which is padded to the scale's size.
struct Int4Encoding {
  Index group = 32;  ///< The inputs that share a scale. 0 means the whole row.
  FloatType scale_type = FloatType::bf16;
  bool has_zero_points = false;  ///< Without them, the code 8 means zero.
  FloatType product = FloatType::fp32;

  [[nodiscard]] std::string name() const {
    const std::string groups = group == 0 ? "a group for each row" : "groups of " + std::to_string(group);
    return "int4 (" + groups + ", " + detail::name_of(scale_type) + " scales" +
           (has_zero_points ? ", zero points" : "") + detail::product_note(product) + ')';
  }

  [[nodiscard]] Index row_bytes(Index cols) const {
    detail::check_block_setting("int4", group);
    return record_offset(cols, groups(cols));
  }

  MEGATRAIN_HOST_DEVICE Pack<> decode(const std::byte* row, Index cols, Index col) const {
    const detail::Nibbles codes(row, col);
    const Index record = record_offset(cols, detail::block_of(col, detail::block_width(group, cols)));
    const float scale = read_scale(row, record);
    // This byte is loaded even if it is no zero point, so that a kernel needs no branch.
    const auto stored_zero = read_at<std::uint8_t>(row, record + zero_point_place());
    // A GPU converts integers slowly. With these bits above it, an integer is the float 2^23 + integer.
    constexpr std::uint32_t two_to_23 = 0x4B000000U;
    const auto zero = detail::bit_cast<float>(two_to_23 | (has_zero_points ? stored_zero : symmetric_zero));
    Pack<> values;
    for (int i = 0; i < pack_size; ++i)
      values[i] = (detail::bit_cast<float>(codes.below(two_to_23, i)) - zero) * scale;
    return values;
  }

  /// Rounds symmetrically, as compressed-tensors does: a group's largest magnitude is 7.5 steps.
  bool encode(HostView<const float> values, Index cols, std::byte* row) const {
    const Index width = detail::block_width(group, cols);
    bool scales_fit = true;
    const auto encode_group = [&, this](Index first, HostView<const float> own, float largest) {
      const float scale = detail::rounded_to(scale_type, largest / 7.5F);
      scales_fit = scales_fit && std::isfinite(scale);
      write_record(row + record_offset(cols, first / width), scale, symmetric_zero);
      const float step = scale > 0 ? scale : 1;
      detail::write_nibbles(own, row + first / 2, [step](float value) {
        // Adding 1.5 x 2^23 rounds to an integer, with ties to even, and leaves that in the lowest bits.
        constexpr float carrier = 0x1.8p23F;
        const std::int32_t steps =
            detail::bit_cast<std::int32_t>(value / step + carrier) - detail::bit_cast<std::int32_t>(carrier);
        return static_cast<std::uint32_t>(std::clamp(steps + symmetric_zero, 0, 15));
      });
    };
    return detail::encode_blocks(values, width, encode_group) && scales_fit;
  }

  /// Makes a row of its published codes, the lower half of a byte first. `scales` must be numbers of
  /// `scale_type`. `zero_points` is read only if the encoding has them.
  void pack(const std::byte* nibbles, const float* scales, const std::uint8_t* zero_points, Index cols,
            std::byte* row) const {
    detail::copy_into_row(row, 0, nibbles, detail::ceil_div(cols, 2));
    const Index count = groups(cols);
    for (Index i = 0; i < count; ++i)
      write_record(row + record_offset(cols, i), scales[i],
                   has_zero_points ? zero_points[i] : symmetric_zero);
  }

 private:
  static constexpr std::uint8_t symmetric_zero = 8;

  [[nodiscard]] Index groups(Index cols) const {
    return detail::ceil_div(cols, detail::block_width(group, cols));
  }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index scale_bytes() const {
    return scale_type == FloatType::fp32 ? 4 : 2;
  }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index zero_point_place() const {
    return has_zero_points ? scale_bytes() : 0;
  }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index record_offset(Index cols, Index number) const {
    return detail::nibble_bytes(cols) + number * (scale_bytes() + zero_point_place());
  }

  /// Loads the aligned word that has the scale, whatever its type, so that a kernel needs no branch.
  MEGATRAIN_HOST_DEVICE float read_scale(const std::byte* row, Index offset) const {
    const std::uint32_t bits = read_at<std::uint32_t>(row, offset & ~Index{3}) >> (8 * (offset & 3));
    const float as_fp16 = detail::small_float_value<5, 10>(bits);
    const auto otherwise = detail::bit_cast<float>(bits << (scale_type == FloatType::bf16 ? 16U : 0U));
    return scale_type == FloatType::fp16 ? as_fp16 : otherwise;
  }

  void write_record(std::byte* record, float scale, std::uint8_t zero_point) const {
    if (scale_type == FloatType::fp32) {
      write_at(record, 0, scale);
    } else {
      write_at(record, 0, scale_type == FloatType::bf16 ? bf16(scale).bits : detail::fp16_bits(scale));
    }
    if (has_zero_points) write_at(record, zero_point_place(), zero_point);
  }
};

static_assert(Encoding<Int4Encoding>);

}  // namespace megatrain
