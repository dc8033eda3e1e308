// NVFP4: 4-bit floats, with an fp8 scale for each 16 and an fp32 scale for the tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "megatrain/encodings/codes.hpp"

namespace megatrain {

/// value = e2m1(code) x (e4m3(block's scale) x tensor's scale), as ModelOpt has it. compressed-tensors
/// divides by its tensor's scale instead. A row has its codes, the tensor's scale, and a byte for each
/// block's scale.
///
/// It has no encoder, so it is only read as published.
struct Nvfp4Encoding {
  static constexpr Index block = 16;

  bool divides = false;
  FloatType product = FloatType::fp32;

  [[nodiscard]] std::string name() const {
    return std::string("nvfp4 (") + (divides ? "divided" : "multiplied") + " by the tensor's scale" +
           detail::product_note(product) + ')';
  }

  static Index row_bytes(Index cols) { return scale_offset(cols, detail::ceil_div(cols, block)); }

  MEGATRAIN_HOST_DEVICE Pack<> decode(const std::byte* row, Index cols, Index col) const {
    const detail::Nibbles codes(row, col);
    const auto tensor_scale = read_at<float>(row, detail::nibble_bytes(cols));
    const float block_scale = detail::e4m3_value(read_at<std::uint8_t>(row, scale_offset(cols, col / block)));
    const float scale = divides ? quotient(block_scale, tensor_scale) : block_scale * tensor_scale;
    Pack<> values;
    for (int i = 0; i < pack_size; ++i) values[i] = detail::e2m1_value(codes[i]) * scale;
    return values;
  }

  /// Makes a row of its published codes, the lower half of a byte first, and its scales.
  static void pack(const std::byte* nibbles, const std::byte* block_scales, float tensor_scale, Index cols,
                   std::byte* row) {
    detail::copy_into_row(row, 0, nibbles, detail::ceil_div(cols, 2));
    write_at(row, detail::nibble_bytes(cols), tensor_scale);
    detail::copy_into_row(row, scale_offset(cols, 0), block_scales, detail::ceil_div(cols, block));
  }

 private:
  MEGATRAIN_HOST_DEVICE static Index scale_offset(Index cols, Index number) {
    return detail::nibble_bytes(cols) + Index{sizeof(float)} + number;
  }

  /// The quotient is correctly rounded, also in a program that is compiled with --use_fast_math.
  MEGATRAIN_HOST_DEVICE static float quotient(float a, float b) {
#ifdef __CUDA_ARCH__
    return __fdiv_rn(a, b);
#else
    return a / b;
#endif
  }
};

static_assert(Encoding<Nvfp4Encoding>);

}  // namespace megatrain
