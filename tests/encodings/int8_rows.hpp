// An encoding as a user would add it. docs/extending.md shows this one.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>

#include "megatrain/memory/encoding.hpp"

namespace megatrain::test {

/// 8-bit integers. A row has an fp32 scale, and then a byte for each input.
struct Int8Rows {
  static constexpr Index codes_start = 8;  // A pack of codes is loaded at once, so it must be aligned.

  static std::string name() { return "int8"; }
  static Index row_bytes(Index cols) { return codes_start + cols; }

  MEGATRAIN_HOST_DEVICE static Pack<> decode(const std::byte* row, Index /*cols*/, Index col) {
    const auto scale = read_at<float>(row, 0);
    const auto codes = read_at<std::uint64_t>(row, codes_start + col);
    Pack<> values;
    for (int i = 0; i < pack_size; ++i)
      values[i] = static_cast<float>(static_cast<std::int8_t>(codes >> (8 * i))) * scale;
    return values;
  }

  static bool encode(HostView<const float> values, Index cols, std::byte* row) {
    float largest = 1e-30F;
    for (const float value : values) {
      if (!std::isfinite(value)) return false;
      largest = std::max(largest, std::abs(value));
    }
    const float scale = largest / 127;
    write_at(row, 0, scale);
    for (Index col = 0; col < cols; ++col)
      write_at(row, codes_start + col, static_cast<std::int8_t>(std::lround(values[col] / scale)));
    return true;
  }
};

static_assert(Encoding<Int8Rows>);

}  // namespace megatrain::test
