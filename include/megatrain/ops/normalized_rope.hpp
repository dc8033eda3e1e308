// The RMSNorm of each head and RoPE in one kernel, and their backward passes in another. Each kernel saves
// writing and reading the result between the two steps. It rounds that result as storing it would, so it
// computes what the separate ops do.
#pragma once

#include <cmath>
#include <cstdint>

#include "megatrain/ops/norm.hpp"
#include "megatrain/ops/rope.hpp"

namespace megatrain::detail {

/// How both kernels divide their work. A team takes several heads of one token, because finding a head in
/// memory takes a GPU about as many instructions as computing it does. Each member has the same pack of both
/// halves of a head, and so whole pairs.
class HeadTeams {
 public:
  static constexpr int most_heads = 8;

  /// One team's heads, which lie from `first_col` up to `end_col` in the token's row.
  struct Share {
    Index token;
    int first_col;
    int end_col;
  };

  HeadTeams(Index tokens, Index cols, Index head_size)
      : heads_(tokens * stretches(tokens, cols, head_size).per_row),
        per_token_(static_cast<std::uint32_t>(ceil_div(cols, most_heads * head_size))),
        count_(tokens * per_token_),
        cols_(static_cast<int>(cols)),
        head_size_(static_cast<int>(head_size)) {}

  [[nodiscard]] Index count() const { return count_; }
  /// Returns the number of heads in all tokens.
  [[nodiscard]] Index heads() const { return heads_; }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE int head_size() const { return head_size_; }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE int half() const { return head_size_ / 2; }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Share share(Index team) const {
    // A GPU divides 64 bits slowly.
    const Index token = per_token_ == 1 ? team : Index{static_cast<std::uint32_t>(team) / per_token_};
    const int first_col = static_cast<int>(team - token * per_token_) * most_heads * head_size_;
    return {token, first_col, lesser(first_col + most_heads * head_size_, cols_)};
  }

  /// Returns the column of a member's first pack within a half.
  template <class Team>
  MEGATRAIN_HOST_DEVICE static int first_pack(const Team& team) {
    return static_cast<int>(team.rank()) * pack_size;
  }

  /// Calls `use(read(col), col)` for each of a member's packs within a half. `held` stands for the first, so
  /// that it is read only once for several sweeps. On a GPU a member has no others.
  template <class Team, class Pairs, class Read, class Use>
  MEGATRAIN_HOST_DEVICE void sweep(const Team& team, const Pairs& held, Read read, Use use) const {
    const int first = first_pack(team);
    if (first < half()) use(held, first);
    if constexpr (!on_gpu) {
      const int step = static_cast<int>(team.size()) * pack_size;
      for (int col = first + step; col < half(); col += step) use(read(col), col);
    }
  }

 private:
  Index heads_;
  std::uint32_t per_token_;
  Index count_;
  int cols_;
  int head_size_;
};

/// The same pack of both halves of a head, as they are stored.
template <class T>
struct HeadPairs {
  PackWords<T> sides[2]{};

  /// `pack` points into the first half.
  MEGATRAIN_HOST_DEVICE static HeadPairs read(const T* pack, int half) {
    return {
        {read_words<pack_size, true>(pack, pack_size), read_words<pack_size, true>(pack + half, pack_size)}};
  }

  MEGATRAIN_HOST_DEVICE static HeadPairs rounded(const Pack<>& first, const Pack<>& second) {
    return {{bit_cast<PackWords<T>>(convert<T>(first)), bit_cast<PackWords<T>>(convert<T>(second))}};
  }

  MEGATRAIN_HOST_DEVICE Pack<> operator[](int side) const { return unpack_held<T>(sides[side]); }

  /// Turns the pairs by a token's angles from `col` on, or back if `Direction` is -1.
  template <int Direction>
  [[nodiscard]] MEGATRAIN_HOST_DEVICE HeadPairs turned(const RopeAngles& angles, Index token, int col) const {
    const Pack<> cos = load_as<true>(angles.cos, token, col);
    const Pack<> sin = scaled(load_as<true>(angles.sin, token, col), Direction);
    const Pack<> a = (*this)[0];
    const Pack<> b = (*this)[1];
    Pack<> first;
    Pack<> second;
    for (int i = 0; i < pack_size; ++i) {
      first[i] = a[i] * cos[i] - b[i] * sin[i];
      second[i] = b[i] * cos[i] + a[i] * sin[i];
    }
    return rounded(first, second);
  }

  MEGATRAIN_HOST_DEVICE void write(T* pack, int half) const {
    write_pack<true>(pack, pack_size, bit_cast<Pack<T>>(sides[0]));
    write_pack<true>(pack + half, pack_size, bit_cast<Pack<T>>(sides[1]));
  }
};

template <class T>
struct NormalizeAndRotate {
  static constexpr bool one_pack_each = true;
  static constexpr Index bytes_per_element = 8;  // The launch has a column for each pair.

  Norm norm;
  HeadTeams teams;
  Matrix<T> y;
  Matrix<const T> x;
  Matrix<const T> gain;
  RopeAngles angles;

  [[nodiscard]] Index expected_items() const { return teams.heads(); }

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index number) const {
    const HeadTeams::Share share = teams.share(number);
    for (int col = share.first_col; col < share.end_col; col += teams.head_size())
      one_head(team, share.token, &y(share.token, col), &x(share.token, col));
  }

  template <class Team>
  MEGATRAIN_HOST_DEVICE void one_head(Team& team, Index token, T* out, const T* in) const {
    const int half = teams.half();
    const auto read = [&](int col) {
      return col < half ? HeadPairs<T>::read(in + col, half) : HeadPairs<T>{};
    };
    const HeadPairs<T> held = read(HeadTeams::first_pack(team));

    float squares = 0;
    teams.sweep(team, held, read, [&](const HeadPairs<T>& pairs, int /*col*/) {
      for (int side = 0; side < 2; ++side) {
        const Pack<> values = pairs[side];
        squares += total(product(values, values));
      }
    });
    const float per_element = 1 / static_cast<float>(teams.head_size());
    const float scale = 1 / sqrtf(team.sum(squares) * per_element + norm.epsilon);

    teams.sweep(team, held, read, [&, this](const HeadPairs<T>& pairs, int col) {
      const auto normalized = [&, this](int side) {
        return product(scaled(pairs[side], scale), load_gain<true>(norm, gain, side * half + col));
      };
      HeadPairs<T>::rounded(normalized(0), normalized(1))
          .template turned<1>(angles, token, col)
          .write(out + col, half);
    });
  }
};

/// A team also sums its heads' terms of the gain's gradient, as it does in `NormBackward`.
template <class T>
struct NormalizeAndRotateBackward {
  static constexpr bool one_pack_each = true;
  static constexpr Index bytes_per_element = 12;  // The launch has a column for each pair.

  Norm norm;
  HeadTeams teams;
  Matrix<T> x_grad;
  Matrix<const T> y_grad;
  Matrix<const T> x;
  Matrix<const T> gain;
  RopeAngles angles;
  Matrix<float> partial;  // It has a row for each team, or no columns if the gain is frozen.

  struct Packs {
    HeadPairs<T> x{};
    HeadPairs<T> dy{};  // This is the gradient of the norm's result.
  };

  [[nodiscard]] Index expected_items() const { return teams.heads(); }

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index number) const {
    const HeadTeams::Share share = teams.share(number);
    const int first = HeadTeams::first_pack(team);
    // The terms of a member's first packs add up in registers, and any others in `partial`.
    Pack<> own_terms[2]{};
    for (int head = share.first_col; head < share.end_col; head += teams.head_size()) {
      one_head(team, share.token, head, [&, this](const Pack<>& terms, int col, int side) {
        if (on_gpu || col == first) {
          own_terms[side] = added(own_terms[side], terms);
        } else if (!partial.empty()) {
          const int at = side * teams.half() + col;
          const Pack<> before = head > share.first_col ? load_as<true>(partial, number, at) : Pack<>{};
          store_as<true>(partial, number, at, added(before, terms));
        }
      });
    }
    if (partial.empty() || first >= teams.half()) return;
    for (int side = 0; side < 2; ++side)
      store_as<true>(partial, number, side * teams.half() + first, own_terms[side]);
  }

  /// Sets the gradient of the head that starts in column `head`, and calls `add_terms` for each pack of it.
  template <class Team, class AddTerms>
  MEGATRAIN_HOST_DEVICE void one_head(Team& team, Index token, int head, AddTerms add_terms) const {
    const int half = teams.half();
    const auto read = [&, this](int col) {
      if (col >= half) return Packs{};
      const auto pairs_of = [&](Matrix<const T> m) {
        return HeadPairs<T>::read(&m(token, head + col), half);
      };
      return Packs{pairs_of(x), pairs_of(y_grad).template turned<-1>(angles, token, col)};
    };
    const Packs held = read(HeadTeams::first_pack(team));

    // 1. The team sums over the head.
    float squares = 0;
    float along_x = 0;
    teams.sweep(team, held, read, [&, this](const Packs& packs, int col) {
      for (int side = 0; side < 2; ++side) {
        const Pack<> values = packs.x[side];
        squares += total(product(values, values));
        along_x +=
            total(product(product(packs.dy[side], load_gain<true>(norm, gain, side * half + col)), values));
      }
    });
    const float per_element = 1 / static_cast<float>(teams.head_size());
    const float scale = 1 / sqrtf(team.sum(squares) * per_element + norm.epsilon);
    const float along_n = team.sum(along_x) * per_element * scale;

    // 2. Each member sets its packs of the gradient.
    teams.sweep(team, held, read, [&, this](const Packs& packs, int col) {
      for (int side = 0; side < 2; ++side) {
        const Pack<> normal = scaled(packs.x[side], scale);
        const Pack<> dy = packs.dy[side];
        Pack<> dx = product(dy, load_gain<true>(norm, gain, side * half + col));
        for (int i = 0; i < pack_size; ++i) dx[i] = scale * (dx[i] - normal[i] * along_n);
        store_as<true>(x_grad, token, head + side * half + col, dx);
        add_terms(product(dy, normal), col, side);
      }
    });
  }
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
  const HeadTeams teams(x.rows, x.cols, gain.cols);
  stream.for_each_row(teams.count(), teams.half(), NormalizeAndRotate<T>{norm, teams, y, x, gain, angles});
}

/// Gives what `rope_backward` and then `normalize_backward` would, but leaves `y_grad` as it is.
/// `can_normalize_and_rotate` must hold for `grads.x` in the place of y, and `y_grad` must be whole too.
template <class Stream, class T>
void normalize_and_rotate_backward(Stream& stream, Scratch scratch, Norm norm, NormGrads<T> grads,
                                   ConstMatrix<T> y_grad, ConstMatrix<T> x, ConstMatrix<T> gain,
                                   const RopeAngles& angles) {
  const HeadTeams teams(x.rows, x.cols, gain.cols);
  const auto partial = scratch.matrix<float>(teams.count(), grads.gain.cols);
  stream.for_each_row(teams.count(), teams.half(),
                      NormalizeAndRotateBackward<T>{norm, teams, grads.x, y_grad, x, gain, angles, partial});
  if (!grads.gain.empty())
    add_column_sums(stream, scratch, grads.gain, partial.rows, Elements<float>{partial});
}

}  // namespace megatrain::detail
