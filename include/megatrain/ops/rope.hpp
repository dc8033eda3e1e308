// Rotary position embedding. Elements i and i + half of each head, or else 2i and 2i + 1, form a point,
// which is turned by position x frequency(i). The gradient is the same turn backwards. In a model that sees
// images, each pair takes its position from one of three axes: see `RopeGrid`.
#pragma once

#include <cmath>
#include <cstdint>

#include "megatrain/core/cache.hpp"
#include "megatrain/core/pack.hpp"
#include "megatrain/core/scratch.hpp"

namespace megatrain {
namespace detail {

inline constexpr double full_turn = 6.283185307179586;

}  // namespace detail

/// Ways to stretch a model's positions, by slowing some or all frequencies by `Rope::factor`.
enum class RopeScaling : std::uint8_t {
  none,
  linear,  ///< Slows all.
  llama3,  ///< Blends by how often a pair turns within the original length.
  yarn,    ///< Blends by the pair's number, between those that turn `slow_turns` and `fast_turns` times.
  proportional,  ///< Slows all. `share` leaves the pairs and their frequencies as they are, and stops the
                 ///< slowest.
  longrope,      ///< Slows each pair by a factor of its own.
};

/// The ways in which a head's pairs are shared among the axes of time, rows and columns.
enum class RopeAxes : std::uint8_t {
  none,         ///< Every pair takes the token's place in its sample.
  alternating,  ///< The pairs take time, row and column in turn. This is the interleaved M-RoPE of Qwen's
                ///< text.
  /// The first half of the pairs takes the row, and the second the column. Each half has the frequencies of a
  /// head of half the size. Qwen's tower has this.
  rows_then_columns,
  /// Each half of a head turns as a head of its own, the first by the column and the second by the row. Gemma
  /// 4's tower has this.
  column_and_row_halves,
};

/// Says which of a token's `Sequences::grid_positions` each pair takes. Where those are empty, every axis has
/// the token's place in its sample.
struct RopeGrid {
  static constexpr Index time = 0;
  static constexpr Index row = 1;
  static constexpr Index column = 2;

  RopeAxes axes = RopeAxes::none;
  /// If the axes alternate, only so many pairs take the row and the column. The time gets their later turns.
  Index row_pairs = 0;
  Index column_pairs = 0;

  /// Whether the two halves of the pairs have the same frequencies.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE bool repeats_frequencies() const {
    return axes == RopeAxes::rows_then_columns || axes == RopeAxes::column_and_row_halves;
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE bool reads(Matrix<const Token> grid_positions) const {
    return axes != RopeAxes::none && !grid_positions.empty();
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index axis(Index pair, Index pairs) const {
    if (repeats_frequencies()) {
      const bool is_first_half = pair < pairs / 2;
      if (is_first_half == (axes == RopeAxes::rows_then_columns)) return row;
      return column;
    }
    if (pair % 3 == row && pair / 3 < row_pairs) return row;
    if (pair % 3 == column && pair / 3 < column_pairs) return column;
    return time;
  }
};

struct Rope {
  static constexpr int most_factors = 64;

  double theta = 10000;
  RopeScaling scaling = RopeScaling::none;
  double factor = 1;
  double original_length = 0;  ///< The context that the model was first trained with.
  double slow_turns = 1;       ///< Pairs that turn less often within that length are slowed fully,
  double fast_turns = 32;      ///< and those that turn more often not at all.
  bool whole_pairs = true;     ///< YaRN: round the blend's ends outwards to whole pair numbers.
  double amplitude = 1;        ///< Scales queries and keys alike: YaRN's attention factor.
  double share = 1;            ///< Of each head. Its first elements are turned, as if they were all.
  /// LongRoPE: for samples of up to `original_length` tokens, and for longer ones.
  Pack<float, most_factors> short_factors{};
  Pack<float, most_factors> long_factors{};
  bool interleaved = false;  ///< Neighbouring elements form the pairs, as in DeepSeek.
  RopeGrid grid{};

  /// The elements of a head that form pairs.
  [[nodiscard]] Index turned(Index head_size) const {
    if (scaling == RopeScaling::proportional) return head_size;
    return static_cast<Index>(static_cast<double>(head_size) * share);
  }

  /// Radians per position. `head_size` counts the elements that are turned.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE double frequency(Index pair, Index head_size,
                                                       bool is_long = false) const {
    using detail::full_turn;
    const auto size = static_cast<double>(head_size);
    const double plain = pow(theta, -2 * static_cast<double>(pair) / size);
    if (scaling == RopeScaling::proportional)
      return static_cast<double>(pair) < floor(share * size / 2) ? plain / factor : 0;
    if (scaling == RopeScaling::longrope)
      return plain / (is_long ? long_factors : short_factors)[static_cast<int>(pair)];
    double slowed = scaling == RopeScaling::linear ? 1 : 0;
    if (scaling == RopeScaling::llama3) {
      slowed = (fast_turns - original_length * plain / full_turn) / (fast_turns - slow_turns);
    } else if (scaling == RopeScaling::yarn) {
      const double fast = size * log(original_length / (fast_turns * full_turn)) / (2 * log(theta));
      const double slow = size * log(original_length / (slow_turns * full_turn)) / (2 * log(theta));
      const double first = fmax(whole_pairs ? floor(fast) : fast, 0.0);
      const double last = fmin(whole_pairs ? ceil(slow) : slow, size - 1);
      slowed = (static_cast<double>(pair) - first) / (last == first ? 0.001 : last - first);
    }
    slowed = fmin(fmax(slowed, 0.0), 1.0);
    return plain * (1 - slowed + slowed / factor);
  }
};

/// A row per token, a column per pair.
struct RopeAngles {
  Matrix<float> cos;
  Matrix<float> sin;
  Index head_size = 0;  ///< 0 if heads have just these pairs.
  Index first = 0;      ///< The elements of a head that lie before the pairs.
  bool interleaved = false;
  Index sections = 1;  ///< The turned elements form so many equal sections, and no pair spans two of them.
};

namespace detail {

inline void check_rope(const Rope& rope, Index head_size) {
  const Index turned = rope.turned(head_size);
  require(head_size > 0 && head_size % 2 == 0, "rope: the head size must be even, not ", head_size);
  require(turned > 0 && turned % 2 == 0 && turned <= head_size, "rope: ", turned, " elements of a head of ",
          head_size, " cannot turn");
  require(rope.scaling != RopeScaling::longrope || turned / 2 <= Rope::most_factors,
          "rope: LongRoPE has at most ", Rope::most_factors, " pairs, not ", turned / 2);
  require(!rope.grid.repeats_frequencies() || turned % 4 == 0, "rope: rows and columns cannot share ",
          turned / 2, " pairs equally");
}

/// Returns radians. Whole turns are dropped in double precision, because at position 524,287 an fp32 angle
/// would be off by 0.03 radians.
MEGATRAIN_HOST_DEVICE inline float angle_of_turns(double turns) {
  return static_cast<float>((turns - rint(turns)) * full_turn);
}

struct FillRopeAngles {
  static constexpr Index tokens_per_thread = 8;

  Rope rope;
  DeviceView<const Token> positions;
  RopeAngles angles;
  CachedSamples cached;
  Matrix<const Token> grid_positions;

  /// Whether the token's sample goes beyond the original length, or may yet do so as it is generated.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE bool is_long(Index token) const {
    const auto length = static_cast<Index>(rope.original_length);
    if (cached.count() > 0) {
      const Token slot = cached.slots[cached.sample_of(token)];
      return slot != no_slot && cached.final_lengths[slot] > length;
    }
    const Index beyond = token - positions[token] + length;
    return positions[token] >= length || (beyond < positions.size && positions[beyond] == length);
  }

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const {
    const Index pairs = angles.cos.cols;
    const Index pair = i % pairs;
    const Index first = i / pairs * tokens_per_thread;
    const Index frequencies = rope.grid.repeats_frequencies() ? pairs / 2 : pairs;
    const Index frequency = pair < frequencies ? pair : pair - frequencies;
    const double turns_per_position = rope.frequency(frequency, 2 * frequencies) / full_turn;
    const bool by_length = rope.scaling == RopeScaling::longrope;
    const double long_turns = by_length ? rope.frequency(frequency, 2 * frequencies, true) / full_turn : 0;
    const bool on_grid = rope.grid.reads(grid_positions);
    const Index axis = on_grid ? rope.grid.axis(pair, pairs) : 0;
    for (Index token = first; token < lesser(first + tokens_per_thread, angles.cos.rows); ++token) {
      const Token position = on_grid ? grid_positions(token, axis) : positions[token];
      const double turns = position * (by_length && is_long(token) ? long_turns : turns_per_position);
      const float angle = angle_of_turns(turns);
      angles.cos(token, pair) = static_cast<float>(rope.amplitude) * cosf(angle);
      angles.sin(token, pair) = static_cast<float>(rope.amplitude) * sinf(angle);
    }
  }
};

template <class T>
struct Rotate {
  Matrix<T> x;
  RopeAngles angles;
  int padded_half;  // The columns of the launch: each head's pairs, rounded up to whole packs.
  float direction;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index launch_col) const {
    const Index half = angles.cos.cols;
    const Index head = static_cast<int>(launch_col) / padded_half;
    const Index col = launch_col - head * padded_half;
    const Matrix<T> pairs = x.slice_cols(head * angles.head_size + angles.first, 2 * half);
    const Pack<> cos = load(angles.cos, row, col);
    const Pack<> sin = load(angles.sin, row, col);
    if (angles.interleaved) {
      turn_neighbours<0>(pairs, row, 2 * col, cos, sin);
      if (2 * col + pack_size < pairs.cols)
        turn_neighbours<pack_size / 2>(pairs, row, 2 * col + pack_size, cos, sin);
      return;
    }
    const auto first = pairs.slice_cols(0, half);
    const auto second = pairs.slice_cols(half, half);
    Pack<> a = load(first, row, col);
    Pack<> b = load(second, row, col);
    for (int i = 0; i < pack_size; ++i) turn(a[i], b[i], cos[i], sin[i]);
    store(first, row, col, a);
    store(second, row, col, b);
  }

  /// Turns the pairs within one pack, by the angles from lane `FirstAngle` on.
  template <int FirstAngle>
  MEGATRAIN_HOST_DEVICE void turn_neighbours(Matrix<T> pairs, Index row, Index col, const Pack<>& cos,
                                             const Pack<>& sin) const {
    Pack<> values = load(pairs, row, col);
    for (int i = 0; i < pack_size / 2; ++i)
      turn(values[2 * i], values[2 * i + 1], cos[FirstAngle + i], sin[FirstAngle + i]);
    store(pairs, row, col, values);
  }

  MEGATRAIN_HOST_DEVICE void turn(float& a, float& b, float cos, float sin) const {
    const float turned_a = a * cos - direction * b * sin;
    b = b * cos + direction * a * sin;
    a = turned_a;
  }
};

template <class Stream, class T>
void rotate(Stream& stream, Matrix<T> x, RopeAngles angles, float direction) {
  if (angles.head_size == 0) angles.head_size = 2 * angles.cos.cols;
  require(x.cols % angles.head_size == 0, "rope: heads of ", angles.head_size, " do not divide a width of ",
          x.cols);
  const Index half = angles.cos.cols / angles.sections;
  const Index padded_half = round_up(half, pack_size);
  for (Index number = 0; number < angles.sections; ++number) {
    RopeAngles section = angles;
    section.cos = angles.cos.slice_cols(number * half, half);
    section.sin = angles.sin.slice_cols(number * half, half);
    section.first += number * 2 * half;
    for_each_pack(stream, x.rows, x.cols / angles.head_size * padded_half,
                  Rotate<T>{x, section, static_cast<int>(padded_half), direction});
  }
}

}  // namespace detail

/// Computes the angles once for all heads. They stay in `scratch`. In a pass with a cache, LongRoPE needs the
/// pass's `cached` samples. `grid_positions` are those of the pass's `Sequences`.
template <class Stream>
RopeAngles rope_angles(Stream& stream, Scratch& scratch, const Rope& rope, DeviceView<const Token> positions,
                       Index head_size, const CachedSamples& cached = {},
                       Matrix<const Token> grid_positions = {}) {
  detail::check_rope(rope, head_size);
  const Index tokens = rope.grid.reads(grid_positions) ? grid_positions.rows : positions.size;
  const Index half = rope.turned(head_size) / 2;
  const RopeAngles angles{.cos = scratch.matrix<float>(tokens, half),
                          .sin = scratch.matrix<float>(tokens, half),
                          .head_size = head_size,
                          .interleaved = rope.interleaved,
                          .sections = rope.grid.axes == RopeAxes::column_and_row_halves ? 2 : 1};
  stream.for_each(detail::ceil_div(tokens, detail::FillRopeAngles::tokens_per_thread) * half,
                  detail::FillRopeAngles{rope, positions, angles, cached, grid_positions});
  return angles;
}

/// Turns every head of x in place.
template <class Stream, class T>
void rope(Stream& stream, Matrix<T> x, const RopeAngles& angles) {
  detail::rotate(stream, x, angles, 1);
}

template <class Stream, class T>
void rope_backward(Stream& stream, Matrix<T> grad, const RopeAngles& angles) {
  detail::rotate(stream, grad, angles, -1);
}

}  // namespace megatrain
