// The RMSNorm of each head and RoPE in one kernel, which moves half the bytes that the two would. It rounds
// the norm's result as storing it would, so it computes what they do. Their own backward passes serve for it.
#pragma once

#include <cmath>

#include "megatrain/ops/norm.hpp"
#include "megatrain/ops/rope.hpp"

namespace megatrain::detail {

/// A team takes one head. Each member has the same pack of both halves, and so whole pairs.
template <class T>
struct NormalizeAndRotate {
  static constexpr bool one_pack_each = true;
  static constexpr Index bytes_per_element = 8;  // The launch has a column for each pair.

  Norm norm;
  Stretches heads;
  Matrix<T> y;
  Matrix<const T> x;
  Matrix<const T> gain;
  RopeAngles angles;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index number) const {
    const Matrix<const T> in = heads(x, number);
    const Matrix<T> out = heads(y, number);
    const Index token = heads.start(number).row;
    const Index half = angles.cos.cols;
    const Index step = team.size() * pack_size;

    float squares = 0;
    for (Index col = team.rank() * pack_size; col < in.cols; col += step) {
      const Pack<> values = load_as<true>(in, 0, col);
      squares += total(product(values, values));
    }
    const float scale = 1 / sqrtf(team.sum(squares) / static_cast<float>(in.cols) + norm.epsilon);

    for (Index col = team.rank() * pack_size; col < half; col += step) {
      const Pack<> a = normalized(in, col, scale);
      const Pack<> b = normalized(in, half + col, scale);
      const Pack<> cos = load_as<true>(angles.cos, token, col);
      const Pack<> sin = load_as<true>(angles.sin, token, col);
      Pack<> turned_a;
      Pack<> turned_b;
      for (int i = 0; i < pack_size; ++i) {
        turned_a[i] = a[i] * cos[i] - b[i] * sin[i];
        turned_b[i] = b[i] * cos[i] + a[i] * sin[i];
      }
      store_as<true>(out, 0, col, turned_a);
      store_as<true>(out, 0, half + col, turned_b);
    }
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Pack<> normalized(Matrix<const T> head, Index col, float scale) const {
    Pack<> values = load_as<true>(head, 0, col);
    const Pack<> gains = load_gain<true>(norm, gain, col);
    for (int i = 0; i < pack_size; ++i) values[i] = values[i] * scale * gains[i];
    return convert<float>(convert<T>(values));
  }
};

/// Whether `normalize_and_rotate` takes these. The norm must be an RMSNorm of one head, RoPE must pair the
/// two halves of the whole head, and all rows must consist of whole packs.
template <class T>
bool can_normalize_and_rotate(Norm norm, Matrix<T> y, ConstMatrix<T> x, ConstMatrix<T> gain,
                              const RopeAngles& angles) {
  const bool pairs_halves = !angles.interleaved && angles.sections == 1 && angles.first == 0 &&
                            2 * angles.cos.cols == angles.head_size;
  return norm.kind == NormKind::rms && gain.cols == angles.head_size && pairs_halves && is_whole(y) &&
         is_whole(x) && is_whole(gain) && is_whole(angles.cos) && is_whole(angles.sin);
}

/// Sets y to what `normalize` and then `rope` would give.
template <class Stream, class T>
void normalize_and_rotate(Stream& stream, Norm norm, Matrix<T> y, ConstMatrix<T> x, ConstMatrix<T> gain,
                          const RopeAngles& angles) {
  const Stretches heads = stretches(x.rows, x.cols, gain.cols);
  stream.for_each_row(x.rows * heads.per_row, angles.cos.cols,
                      NormalizeAndRotate<T>{norm, heads, y, x, gain, angles});
}

}  // namespace megatrain::detail
