// The products of linear.hpp with factors rounded to fp8: inputs and weights to e4m3, gradients to e5m2.
//
// Each factor is first divided by the power of two that just brings its largest element into range. That is
// exact, so only elements that are very small beside the largest depend on what else is in the matrix. If one
// is not finite, all become NaN.
#pragma once

#include <cstdint>

#include "megatrain/core/fp8.hpp"
#include "megatrain/core/pack.hpp"
#include "megatrain/core/scratch.hpp"

namespace megatrain::detail {

/// Sizes are compared by their bits, among which NaN is the largest.
struct LargestInRow {
  static constexpr Index bytes_per_element = 2;

  Matrix<const bf16> from;
  float* largest;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index row) const {
    std::uint32_t most = 0;
    const Index step = team.size() * pack_size;
    for (Index col = team.rank() * pack_size; col < from.cols; col += 2 * step) {
      const auto near = read_pack<pack_size>(&from(row, col), from.cols - col);
      const auto far = col + step < from.cols
                           ? read_pack<pack_size>(&from(row, col + step), from.cols - col - step)
                           : Pack<bf16>{};
      for (int i = 0; i < pack_size; ++i)
        most = greater(most, greater(near[i].bits & 0x7FFFU, far[i].bits & 0x7FFFU));
    }
    const float all = team.max(static_cast<float>(most));
    if (team.rank() == 0) largest[row] = all;
  }
};

struct ChooseScale {
  DeviceView<const float> largest;
  int top_exponent;  // Of the format's largest number, which is 1.75 times a power of two.
  float* scale;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index /*row*/) const {
    float most = 0;
    for (Index i = team.rank(); i < largest.size; i += team.size()) most = greater(most, largest[i]);
    const auto bits = static_cast<int>(team.max(most));
    const int exponent = greater((bits + 0x1F) / 128 - top_exponent, 1);
    if (team.rank() == 0) *scale = bit_cast<float>(bits >= 0x7F80 ? 0x7FC00000 : exponent * (1 << 23));
  }
};

/// Of 8 x 8 bytes, a row to a word. It swaps the off-diagonal quarters, then theirs, then single bytes.
MEGATRAIN_HOST_DEVICE inline void transpose_bytes(Pack<std::uint64_t>& rows) {
  std::uint64_t lower = 0xFFFFFFFFU;
  MEGATRAIN_DETAIL_UNROLL
  for (int half = 4; half > 0; half /= 2) {
    MEGATRAIN_DETAIL_UNROLL
    for (int r = 0; r < pack_size; ++r) {
      if ((r & half) != 0) continue;
      const std::uint64_t differing = (rows[r] >> (8 * half) ^ rows[r + half]) & lower;
      rows[r] ^= differing << (8 * half);
      rows[r + half] ^= differing;
    }
    lower ^= lower << (4 * half);
  }
}

/// A thread rounds 8 x 8 elements, and its neighbours lie beside and below it, so that a GPU reads and writes
/// whole sectors in both orientations. Either result may be absent. Their padding becomes zero.
template <Fp8 Format, bool Whole>
struct RoundToFp8 {
  static constexpr Index beside = 8;
  static constexpr Index below = 16;
  static constexpr Index bytes_per_element = 28;  // As if a thread had one pack.

  Matrix<const bf16> from;
  const float* scale;
  Matrix<std::uint64_t> plain;
  Matrix<std::uint64_t> transposed;

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index across() const { return ceil_div(from.cols, 8 * beside); }
  [[nodiscard]] Index threads() const { return ceil_div(from.rows, 8 * below) * across() * beside * below; }

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const {
    const Index patch = i / (beside * below);
    const Index lane = i % (beside * below);
    const Index row = (patch / across() * below + lane / beside) * 8;
    const Index col = (patch % across() * beside + lane % beside) * 8;
    if (row >= round_up(from.rows, 16) || col >= round_up(from.cols, 16)) return;
    const float factor = 1 / *scale;
    // All loads come first, and without a branch where they can: a row too many is read again, and dropped.
    Pack<Pack<bf16>> block;
    MEGATRAIN_DETAIL_UNROLL
    for (int r = 0; r < 8; ++r) {
      const bf16* const at = &from(lesser(row + r, from.rows - 1), lesser(col, from.cols - 1));
      block[r] = read_pack<pack_size, Whole>(at, from.cols - col);
    }
    Pack<std::uint64_t> rows;
    MEGATRAIN_DETAIL_UNROLL
    for (int r = 0; r < 8; ++r) {
      const Pack<> x = convert<float>(block[r]);
      Pack<std::uint16_t, 4> pairs;
      for (int c = 0; c < 4; ++c)
        pairs[c] = Fp8Bits<Format>::round_pair(factor * x[2 * c], factor * x[2 * c + 1]);
      rows[r] = row + r < from.rows ? bit_cast<std::uint64_t>(pairs) : 0;
      if (row + r < plain.rows) plain(row + r, col / 8) = rows[r];
    }
    if (transposed.empty()) return;
    transpose_bytes(rows);
    MEGATRAIN_DETAIL_UNROLL
    for (int c = 0; c < 8; ++c) {
      if (col + c < from.cols) transposed(col + c, row / 8) = rows[c];
    }
  }
};

/// One matrix, in the orientations that were asked for.
struct Fp8Copies {
  Fp8Matrix plain;
  Fp8Matrix transposed;
};

/// The copies stay in `scratch`.
template <Fp8 Format, class Stream>
Fp8Copies round_to_fp8(Stream& stream, Scratch& scratch, Matrix<const bf16> from, bool plain,
                       bool transposed) {
  float* const scale = scratch.vector<float>(1).data;
  const auto take = [&](Index rows, Index cols) {
    return scratch.matrix<std::uint64_t>(rows, round_up(cols, 16) / 8);
  };
  const auto by_rows = take(plain ? from.rows : 0, from.cols);
  const auto by_cols = take(transposed ? from.cols : 0, from.rows);
  const auto largest = Scratch(scratch).vector<float>(from.rows);
  stream.for_each_row(from.rows, from.cols, LargestInRow{from, largest.data});
  stream.for_each_row(1, 4 * from.rows, ChooseScale{largest, Format == Fp8::e4m3 ? 8 : 15, scale});
  const auto launch = [&](const auto& kernel) { stream.for_each(kernel.threads(), kernel); };
  is_whole(from) && from.cols % 16 == 0 ? launch(RoundToFp8<Format, true>{from, scale, by_rows, by_cols})
                                        : launch(RoundToFp8<Format, false>{from, scale, by_rows, by_cols});
  const auto bytes = [&](Matrix<std::uint64_t> words) {
    return Fp8Matrix{
        {reinterpret_cast<std::uint8_t*>(words.data), words.rows, 8 * words.cols}, Format, scale};
  };
  return {bytes(by_rows), bytes(by_cols)};
}

/// An input or a weight, as it is read.
template <class Stream>
Fp8Matrix fp8_factor(Stream& stream, Scratch& scratch, const Operand& m) {
  const Fp8Copies copies =
      round_to_fp8<Fp8::e4m3>(stream, scratch, matrix_of<const bf16>(m), !m.transpose, m.transpose);
  return m.transpose ? copies.transposed : copies.plain;
}

template <class Stream>
void fp8_linear(Stream& stream, Scratch scratch, Operand y, Operand x, Operand weight, Operand bias = {},
                Operand residual = {}) {
  stream.fp8_gemm({y, fp8_factor(stream, scratch, x), fp8_factor(stream, scratch, weight), residual, bias});
}

template <class Stream>
void fp8_input_grad(Stream& stream, Scratch scratch, Operand x_grad, const Fp8Matrix& y_grad, Operand weight,
                    Operand residual_grad = {}) {
  stream.fp8_gemm({x_grad, y_grad, fp8_factor(stream, scratch, transposed(weight)), residual_grad});
}

/// Adds to the fp32 gradient. `y_grad` has a column for each token.
template <class Stream>
void fp8_weight_grad(Stream& stream, Scratch scratch, Operand weight_grad, const Fp8Matrix& y_grad,
                     Operand x) {
  const Fp8Matrix inputs = fp8_factor(stream, scratch, transposed(x));
  if (!weight_grad.transpose) {
    stream.fp8_gemm({weight_grad, y_grad, inputs, weight_grad});
    return;
  }
  stream.fp8_gemm({transposed(weight_grad), inputs, y_grad, transposed(weight_grad)});
}

}  // namespace megatrain::detail
