// bitsandbytes' nf4, the format of QLoRA: a code picks one of 16 quantiles of the normal distribution, which
// is multiplied by the largest magnitude of its block.
//
// bitsandbytes cuts its blocks out of the flattened matrix, so they run on from one row into the next. Here a
// row has a scale for each *stretch*: the longest run of inputs that never crosses the end of a block, in any
// row. For the usual widths, which are multiples of the block, a stretch is a block.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "megatrain/core/random.hpp"
#include "megatrain/encodings/codes.hpp"

namespace megatrain {

/// The value of a code from 0 to 15, as the QLoRA paper lists them (arXiv 2305.14314).
MEGATRAIN_HOST_DEVICE inline float nf4_value(std::uint32_t code) {
  static constexpr float values[16] = {-1.0F,
                                       -0.6961928009986877F,
                                       -0.5250730514526367F,
                                       -0.39491748809814453F,
                                       -0.28444138169288635F,
                                       -0.18477343022823334F,
                                       -0.09105003625154495F,
                                       0.0F,
                                       0.07958029955625534F,
                                       0.16093020141124725F,
                                       0.24611230194568634F,
                                       0.33791524171829224F,
                                       0.44070982933044434F,
                                       0.5626170039176941F,
                                       0.7229568362236023F,
                                       1.0F};
  return values[code];
}

namespace detail {

inline void check_nf4_block(Index block) {
  require(
      block >= pack_size && block <= Index{1} << 15 && std::has_single_bit(static_cast<std::uint64_t>(block)),
      "nf4 needs blocks whose size is a power of two from 8 to 32768, not ", block);
}

/// The exponent of a power of two. A shift by it costs a kernel far less than a division does.
MEGATRAIN_HOST_DEVICE inline int log2_of(Index power) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(static_cast<int>(power));
#else
  return std::countr_zero(static_cast<std::uint64_t>(power));
#endif
}

/// The greatest common divisor of the two, since `block` is a power of two.
MEGATRAIN_HOST_DEVICE inline Index nf4_stretch(Index block, Index cols) {
  return lesser(block, cols & -cols);
}

/// Decodes a pack, with `scale_at(col)` as the scale of a column.
template <class ScaleAt>
MEGATRAIN_HOST_DEVICE Pack<> decode_nf4(const std::byte* row, Index cols, Index col,
                                        const ScaleAt& scale_at) {
  const Nibbles codes(row, col);
  Pack<> values;
  if (cols % pack_size == 0) {
    const float scale = scale_at(col);
    for (int i = 0; i < pack_size; ++i) values[i] = nf4_value(codes[i]) * scale;
  } else {  // A stretch is then shorter than a pack.
    for (int i = 0; i < pack_size; ++i) values[i] = nf4_value(codes[i]) * scale_at(lesser(col + i, cols - 1));
  }
  return values;
}

/// Copies `cols` codes from number `first` on. In bitsandbytes' arrays the upper half of a byte comes first.
inline void copy_nf4_codes(const std::byte* published, Index first, Index cols, std::byte* row) {
  const std::byte* const from = published + first / 2;
  Index done = 0;
  if (first % 2 == 0) {
    constexpr std::uint64_t lower_halves = 0x0F0F0F0F0F0F0F0FU;
    for (; done + 16 <= cols; done += 16) {
      const auto word = read_at<std::uint64_t>(from, done / 2);
      write_at(row, done / 2, (word & lower_halves) << 4U | (word >> 4U & lower_halves));
    }
  }
  for (; done < cols; ++done) {
    const Index number = first + done;
    const std::byte code = published[number / 2] >> (number % 2 == 0 ? 4 : 0) & std::byte{15};
    row[done / 2] = done % 2 == 0 ? code : row[done / 2] | code << 4;
  }
}

}  // namespace detail

/// value = nf4_value(code) x scale. A row has its codes, and then an fp32 scale for each stretch.
struct Nf4Encoding {
  Index block = 64;
  FloatType product = FloatType::fp32;

  [[nodiscard]] std::string name() const {
    return "nf4 (blocks of " + std::to_string(block) + detail::product_note(product) + ')';
  }

  [[nodiscard]] Index row_bytes(Index cols) const {
    detail::check_nf4_block(block);
    return detail::round_up(scale_offset(cols, cols), detail::encoded_row_alignment);
  }

  MEGATRAIN_HOST_DEVICE Pack<> decode(const std::byte* row, Index cols, Index col) const {
    return detail::decode_nf4(row, cols, col,
                              [&, this](Index at) { return read_at<float>(row, scale_offset(cols, at)); });
  }

  /// After so many rows, a block ends where a row does.
  [[nodiscard]] Index rows_together(Index cols) const { return block / detail::nf4_stretch(block, cols); }

  /// Gives the codes and the scales that bitsandbytes gives.
  bool encode(HostView<const float> values, Index cols, std::byte* rows) const {
    const Index stretch = detail::nf4_stretch(block, cols);
    const Index stride = row_bytes(cols);
    const Midpoints midpoints;
    return detail::encode_blocks(
        values, block, [&, this](Index first, HostView<const float> own, float largest) {
          // bitsandbytes multiplies a whole block by the inverse, and divides a matrix's last, partial block.
          const float divisor = std::max(largest, 1e-38F);
          const float inverse = 1 / divisor;
          if (stretch == block) {
            write_at(rows, scale_offset(cols, first), largest);
            detail::write_nibbles(own, rows + first / 2,
                                  [=](float value) { return midpoints.code_of(value * inverse); });
            return;
          }
          const bool is_whole = own.size == block;
          for (Index i = 0; i < own.size; ++i) {
            std::byte* const row = rows + (first + i) / cols * stride;
            const Index col = (first + i) % cols;
            const std::uint32_t code = midpoints.code_of(is_whole ? own[i] * inverse : own[i] / divisor);
            row[col / 2] |= static_cast<std::byte>(code << (4 * (col % 2)));
            if (col % stretch == 0) write_at(row, scale_offset(cols, col), is_whole ? largest : divisor);
          }
        });
  }

  /// Makes a row out of bitsandbytes' arrays, which start with a block. The row starts at their element
  /// `first`.
  void pack(const std::byte* nibbles, const float* absmax, Index first, Index cols, std::byte* row) const {
    detail::copy_nf4_codes(nibbles, first, cols, row);
    const Index stretch = detail::nf4_stretch(block, cols);
    for (Index col = 0; col < cols; col += stretch)
      write_at(row, scale_offset(cols, col), absmax[(first + col) / block]);
  }

 private:
  /// The values at which one code ends and the next begins.
  struct Midpoints {
    Pack<float, 15> values{};

    Midpoints() {
      for (std::uint32_t i = 0; i < 15; ++i) values.lanes[i] = (nf4_value(i) + nf4_value(i + 1)) / 2;
    }

    [[nodiscard, gnu::always_inline]] std::uint32_t code_of(float value) const {
      return count_below(value, std::make_integer_sequence<int, 15>());
    }

    /// A fold, and no loop, so that the compiler vectorises across values.
    template <int... Each>
    [[nodiscard, gnu::always_inline]] std::uint32_t count_below(
        float value, std::integer_sequence<int, Each...> /*all*/) const {
      return (static_cast<std::uint32_t>(values[Each] < value) + ...);
    }
  };

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index scale_offset(Index cols, Index col) const {
    return detail::nibble_bytes(cols) +
           detail::block_of(col, detail::nf4_stretch(block, cols)) * Index{sizeof(float)};
  }
};

/// nf4 whose scales are quantized too, which bitsandbytes calls nested or double quantization:
///
///   scale = scale_values[block's byte] x nested scale + offset
///
/// A nested scale covers `nested_block` blocks of the flattened matrix. A row has its codes, the offset, the
/// row's position within the range of its first nested scale, the nested scales that it touches, and a byte
/// for each stretch.
///
/// It has no encoder, since the offset is a mean over the whole matrix.
struct NestedNf4Encoding {
  Index block = 64;
  Index nested_block = 256;
  FloatType product = FloatType::fp32;
  Pack<float, 256> scale_values{};  ///< A folder has them as `nested_quant_map`.

  [[nodiscard]] std::string name() const {
    // Different tables must give different names.
    Random hash(0);
    for (const float value : scale_values.lanes) hash = hash.fork(detail::bit_cast<std::uint32_t>(value));
    return detail::concat("nf4 (blocks of ", block, ", nested by ", nested_block, " with table ", std::hex,
                          hash.bits(0) >> 32U, detail::product_note(product), ')');
  }

  [[nodiscard]] Index row_bytes(Index cols) const {
    detail::check_nf4_block(block);
    detail::check_nf4_block(nested_block);
    return byte_offset(cols, cols);
  }

  MEGATRAIN_HOST_DEVICE Pack<> decode(const std::byte* row, Index cols, Index col) const {
    const auto offset = read_at<float>(row, detail::nibble_bytes(cols));
    const auto position = read_at<std::uint32_t>(row, detail::nibble_bytes(cols) + 4);
    return detail::decode_nf4(row, cols, col, [&, this](Index at) {
      const Index number = (position + at) >> detail::log2_of(nested_range());
      const auto nested_scale = read_at<float>(row, nested_offset(cols, number));
      return rounded_product(scale_values[read_at<std::uint8_t>(row, byte_offset(cols, at))], nested_scale) +
             offset;
    });
  }

  /// Makes a row out of bitsandbytes' arrays, which start with the range of a nested scale. The row starts at
  /// their element `first`.
  void pack(const std::byte* nibbles, const std::uint8_t* absmax, const float* nested_absmax, float offset,
            Index first, Index cols, std::byte* row) const {
    detail::copy_nf4_codes(nibbles, first, cols, row);
    const Index position = first % nested_range();
    write_at(row, detail::nibble_bytes(cols), offset);
    write_at(row, detail::nibble_bytes(cols) + 4, static_cast<std::uint32_t>(position));
    const Index touched = detail::ceil_div(position + cols, nested_range());
    detail::copy_into_row(row, nested_offset(cols, 0), nested_absmax + first / nested_range(),
                          touched * Index{sizeof(float)});
    const Index stretch = detail::nf4_stretch(block, cols);
    for (Index col = 0; col < cols; col += stretch)
      write_at(row, byte_offset(cols, col), absmax[(first + col) / block]);
  }

 private:
  /// The number of elements that one nested scale covers.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index nested_range() const { return block * nested_block; }

  MEGATRAIN_HOST_DEVICE static Index nested_offset(Index cols, Index number) {
    return detail::nibble_bytes(cols) + 8 + number * Index{sizeof(float)};
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index byte_offset(Index cols, Index col) const {
    const Index most_touched = ((cols - 1) >> detail::log2_of(nested_range())) + 2;
    return nested_offset(cols, most_touched) + detail::block_of(col, detail::nf4_stretch(block, cols));
  }

  /// bitsandbytes rounds this product before it adds the offset, so no compiler may fuse the two.
  MEGATRAIN_HOST_DEVICE static float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
    return __fmul_rn(a, b);
#else
    const volatile float result = a * b;
    return result;
#endif
  }
};

static_assert(Encoding<Nf4Encoding> && Encoding<NestedNf4Encoding>);

}  // namespace megatrain
