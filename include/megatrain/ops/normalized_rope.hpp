// The RMSNorm of each head and RoPE in one kernel, and their backward passes in another. Each kernel saves
// writing and reading the result between the two steps. It rounds that result as storing it would, so it
// computes what the separate ops do.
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

/// A team takes several heads, and sums their terms of the gain's gradient on the way, as `NormBackward`
/// does. A member holds its first pairs in registers, and on a GPU it has no others.
template <class T>
struct NormalizeAndRotateBackward {
  static constexpr Index rows_per_team = norm_rows_per_team;
  static constexpr bool one_pack_each = true;
  static constexpr Index bytes_per_element = 12;  // The launch has a column for each pair.

  Norm norm;
  Stretches heads;
  Matrix<T> x_grad;
  Matrix<const T> y_grad;
  Matrix<const T> x;
  Matrix<const T> gain;
  RopeAngles angles;
  Matrix<float> partial;  // It has a row for each team, or no columns if the gain is frozen.

  /// The same pack of both halves of a head. `dy` is the gradient of the norm's result.
  struct Pairs {
    PackWords<T> x[2]{};
    PackWords<T> dy[2]{};
  };

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index group) const {
    Pack<> terms[2]{};
    const Index end = lesser((group + 1) * rows_per_team, x.rows * heads.per_row);
    for (Index number = group * rows_per_team; number < end; ++number) one_head(team, number, terms);
    const Index col = team.rank() * pack_size;
    if (partial.empty() || col >= half()) return;
    for (int side = 0; side < 2; ++side) store_as<true>(partial, group, side * half() + col, terms[side]);
  }

  template <class Team>
  MEGATRAIN_HOST_DEVICE void one_head(Team& team, Index number, Pack<> (&terms)[2]) const {
    const Index first = team.rank() * pack_size;
    const Pairs held = first < half() ? read(number, first) : Pairs{};
    // It calls `use(x, dy, col, side)` for each of this member's packs.
    const auto sweep = [&, this](auto use) {
      for (Index col = first; col < half(); col += team.size() * pack_size) {
        const Pairs pairs = on_gpu || col == first ? held : this->read(number, col);
        for (int side = 0; side < 2; ++side)
          use(unpack_held<T>(pairs.x[side]), unpack_held<T>(pairs.dy[side]), side * half() + col, side);
        if (on_gpu) break;
      }
    };

    // 1. The team sums over the head.
    float squares = 0;
    float along_x = 0;
    sweep([&, this](const Pack<>& values, const Pack<>& dy, Index col, int /*side*/) {
      squares += total(product(values, values));
      along_x += total(product(product(dy, load_gain<true>(norm, gain, col)), values));
    });
    const float per_element = 1 / static_cast<float>(heads.width);
    const float scale = 1 / sqrtf(team.sum(squares) * per_element + norm.epsilon);
    const float along_n = team.sum(along_x) * per_element * scale;

    // 2. Each member sets its packs of the gradient.
    sweep([&, this](const Pack<>& values, const Pack<>& dy, Index col, int side) {
      const Pack<> normal = scaled(values, scale);
      Pack<> dx = product(dy, load_gain<true>(norm, gain, col));
      for (int i = 0; i < pack_size; ++i) dx[i] = scale * (dx[i] - normal[i] * along_n);
      store_as<true>(heads(x_grad, number), 0, col, dx);
      if (on_gpu || col == side * half() + first) {
        terms[side] = added(terms[side], product(dy, normal));
      } else if (!partial.empty()) {
        const Index group = number / rows_per_team;
        const Pack<> before = number % rows_per_team > 0 ? load_as<true>(partial, group, col) : Pack<>{};
        store_as<true>(partial, group, col, added(before, product(dy, normal)));
      }
    });
  }

  /// Reads a head's pairs from `col` on, and turns their gradient back.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Pairs read(Index number, Index col) const {
    const Stretches::Start at = heads.start(number);
    Pairs pairs;
    for (int side = 0; side < 2; ++side)
      pairs.x[side] = read_words<pack_size, true>(&x(at.row, at.col + side * half() + col), pack_size);
    const Pack<> a = load_as<true>(y_grad, at.row, at.col + col);
    const Pack<> b = load_as<true>(y_grad, at.row, at.col + half() + col);
    const Pack<> cos = load_as<true>(angles.cos, at.row, col);
    const Pack<> sin = load_as<true>(angles.sin, at.row, col);
    Pack<> turned[2];
    for (int i = 0; i < pack_size; ++i) {
      turned[0][i] = a[i] * cos[i] + b[i] * sin[i];
      turned[1][i] = b[i] * cos[i] - a[i] * sin[i];
    }
    for (int side = 0; side < 2; ++side) pairs.dy[side] = bit_cast<PackWords<T>>(convert<T>(turned[side]));
    return pairs;
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index half() const { return angles.cos.cols; }
};

/// Whether `normalize_and_rotate` takes these. The norm must be an RMSNorm of one head, RoPE must pair the
/// two halves of the whole head, and all rows must consist of whole packs.
template <class T>
bool can_normalize_and_rotate(Norm norm, Matrix<T> y, ConstMatrix<T> x, ConstMatrix<T> gain,
                              const RopeAngles& angles) {
  const bool pairs_halves = !angles.interleaved && angles.sections == 1 && angles.first == 0 &&
                            2 * angles.cos.cols == angles.head_size;
  const bool fits_a_team = angles.cos.cols <= widest_team * pack_size;
  return norm.kind == NormKind::rms && gain.cols == angles.head_size && pairs_halves && fits_a_team &&
         is_whole(y) && is_whole(x) && is_whole(gain) && is_whole(angles.cos) && is_whole(angles.sin);
}

/// Sets y to what `normalize` and then `rope` would give.
template <class Stream, class T>
void normalize_and_rotate(Stream& stream, Norm norm, Matrix<T> y, ConstMatrix<T> x, ConstMatrix<T> gain,
                          const RopeAngles& angles) {
  const Stretches heads = stretches(x.rows, x.cols, gain.cols);
  stream.for_each_row(x.rows * heads.per_row, angles.cos.cols,
                      NormalizeAndRotate<T>{norm, heads, y, x, gain, angles});
}

/// Gives what `rope_backward` and then `normalize_backward` would, but leaves `y_grad` as it is.
/// `can_normalize_and_rotate` must hold for `grads.x` in the place of y, and `y_grad` must be whole too.
template <class Stream, class T>
void normalize_and_rotate_backward(Stream& stream, Scratch scratch, Norm norm, NormGrads<T> grads,
                                   ConstMatrix<T> y_grad, ConstMatrix<T> x, ConstMatrix<T> gain,
                                   const RopeAngles& angles) {
  const Stretches heads = stretches(x.rows, x.cols, gain.cols);
  const auto partial =
      scratch.matrix<float>(ceil_div(x.rows * heads.per_row, norm_rows_per_team), grads.gain.cols);
  stream.for_each_row(partial.rows, angles.cos.cols,
                      NormalizeAndRotateBackward<T>{norm, heads, grads.x, y_grad, x, gain, angles, partial});
  if (!grads.gain.empty())
    add_column_sums(stream, scratch, grads.gain, partial.rows, Elements<float>{partial});
}

}  // namespace megatrain::detail
