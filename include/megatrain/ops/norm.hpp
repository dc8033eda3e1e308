// LayerNorm and RMSNorm, which differ only in whether the mean is taken out:
//
//   n = (x - mean) r,  r = 1 / sqrt(mean((x - mean)^2) + epsilon),  y = n gain + bias
//
// With g = dy gain, the gradient is g less its part along what normalising holds fixed:
//
//   dx = r (g - mean(g) - n mean(g n)),  without mean(g) for RMSNorm
//
// Where x is several times as wide as the gain, each stretch of that width is normalised alone: a head, say.
#pragma once

#include <cmath>
#include <cstdint>

#include "megatrain/ops/column_sums.hpp"

namespace megatrain {

enum class NormKind : std::uint8_t { layer, rms };

struct Norm {
  NormKind kind = NormKind::rms;
  float epsilon = 1e-5F;
  float gain_offset = 0;  ///< Added to the stored gain, in fp32. With 1, a gain of zero changes nothing.
};

namespace detail {

template <class T>
MEGATRAIN_HOST_DEVICE Pack<> load_gain(Norm norm, Matrix<const T> gain, Index col) {
  Pack<> values = load(gain, 0, col);
  for (int i = 0; i < pack_size; ++i) values[i] += norm.gain_offset;
  return values;
}

struct NormStatistics {
  float mean;
  float scale;
};

/// Stretch number `i` of a matrix whose rows each hold `per_row` stretches, as a matrix of one row.
struct Stretches {
  Index width;
  Index per_row;

  template <class T>
  MEGATRAIN_HOST_DEVICE Matrix<T> operator()(Matrix<T> m, Index i) const {
    if (m.empty()) return m;
    return per_row == 1 ? m.slice_rows(i, 1)
                        : m.slice_rows(i / per_row, 1).slice_cols(i % per_row * width, width);
  }
};

inline Stretches stretches(Index cols, Index width) {
  require(width > 0 && cols % width == 0, "norm: a gain of ", width, " does not divide a width of ", cols);
  return {width, cols / width};
}

/// Means over a stretch, of which the backward pass alone has the last two.
struct NormMeans {
  NormStatistics statistics;
  float along_ones;  // mean(g)
  float along_n;     // mean(g n)
};

/// All but the mean come from one sweep, so that the loads of x and its gradient are in flight together.
template <bool Backward, class Team, class T>
MEGATRAIN_HOST_DEVICE NormMeans norm_means(Team& team, Norm norm, Matrix<const T> x,
                                           Matrix<const T> y_grad = {}, Matrix<const T> gain = {}) {
  const auto n = static_cast<float>(x.cols);
  float mean = 0;
  if (norm.kind == NormKind::layer) {
    for (Index col = team.rank() * pack_size; col < x.cols; col += team.size() * pack_size) {
      mean += total(load(x, 0, col));
    }
    mean = team.sum(mean) / n;
  }
  float squares = 0;
  float along_ones = 0;
  float along_x = 0;
  for (Index col = team.rank() * pack_size; col < x.cols; col += team.size() * pack_size) {
    Pack<> centred = load(x, 0, col);
    const int valid = static_cast<int>(lesser<Index>(x.cols - col, pack_size));
    for (int i = 0; i < pack_size; ++i) centred[i] = i < valid ? centred[i] - mean : 0;
    squares += total(product(centred, centred));
    if constexpr (Backward) {
      const Pack<> g = product(load(y_grad, 0, col), load_gain(norm, gain, col));
      along_ones += total(g);
      along_x += total(product(g, centred));
    }
  }
  const float scale = 1 / sqrtf(team.sum(squares) / n + norm.epsilon);
  if constexpr (Backward) {
    along_ones = norm.kind == NormKind::layer ? team.sum(along_ones) / n : 0;
    along_x = team.sum(along_x) / n;
  }
  return {{mean, scale}, along_ones, along_x * scale};
}

template <class T>
struct NormForward {
  Norm norm;
  Stretches stretch;
  Matrix<T> y;
  Matrix<const T> x, gain, bias;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index row) const {
    const auto in = stretch(x, row);
    const auto out = stretch(y, row);
    const NormStatistics s = norm_means<false>(team, norm, in).statistics;
    for (Index col = team.rank() * pack_size; col < in.cols; col += team.size() * pack_size) {
      Pack<> values = load(in, 0, col);
      const Pack<> g = load_gain(norm, gain, col);
      const Pack<> b = load_or_zero(bias, 0, col);
      for (int i = 0; i < pack_size; ++i) values[i] = (values[i] - s.mean) * s.scale * g[i] + b[i];
      store(out, 0, col, values);
    }
  }
};

template <class T>
struct NormBackward {
  Norm norm;
  Stretches stretch;
  Matrix<T> x_grad;
  Matrix<const T> y_grad, x, gain, residual_grad;
  DeviceView<NormStatistics> statistics;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index row) const {
    const auto in = stretch(x, row);
    const auto from = stretch(y_grad, row);
    const auto [s, along_ones, along_n] = norm_means<true>(team, norm, in, from, gain);
    if (team.rank() == 0) statistics[row] = s;
    for (Index col = team.rank() * pack_size; col < in.cols; col += team.size() * pack_size) {
      const Pack<> values = load(in, 0, col);
      const Pack<> dy = load(from, 0, col);
      const Pack<> g = load_gain(norm, gain, col);
      Pack<> dx = load_or_zero(stretch(residual_grad, row), 0, col);
      for (int i = 0; i < pack_size; ++i) {
        dx[i] += s.scale * (dy[i] * g[i] - along_ones - (values[i] - s.mean) * s.scale * along_n);
      }
      store(stretch(x_grad, row), 0, col, dx);
    }
  }
};

/// dy n for the gain; or dy alone, for the bias, where `x` is absent.
template <class T>
struct NormParameterTerm {
  Stretches stretch;
  Matrix<const T> y_grad, x;
  DeviceView<const NormStatistics> statistics;

  MEGATRAIN_HOST_DEVICE Pack<> operator()(Index row, Index col) const {
    Pack<> term = load(stretch(y_grad, row), 0, col);
    if (x.empty()) return term;
    const Pack<> values = load(stretch(x, row), 0, col);
    const NormStatistics s = statistics[row];
    for (int i = 0; i < pack_size; ++i) term[i] *= (values[i] - s.mean) * s.scale;
    return term;
  }
};

}  // namespace detail

/// `bias` may be absent.
template <class Stream, class T>
void normalize(Stream& stream, Norm norm, Matrix<T> y, ConstMatrix<T> x, ConstMatrix<T> gain,
               ConstMatrix<T> bias = {}) {
  const auto stretch = detail::stretches(x.cols, gain.cols);
  stream.for_each_row(x.rows * stretch.per_row, gain.cols,
                      detail::NormForward<T>{norm, stretch, y, x, gain, bias});
}

template <class T>
struct NormGrads {
  Matrix<T> x;           ///< Set. It may be the residual gradient, but not `y_grad`.
  Matrix<float> gain;    ///< Added to, if present.
  Matrix<float> bias{};  ///< Added to, if present.
};

/// `residual_grad`, if present, is added to the gradient of x: the branch that went round the norm.
template <class Stream, class T>
void normalize_backward(Stream& stream, Scratch scratch, Norm norm, NormGrads<T> grads, ConstMatrix<T> y_grad,
                        ConstMatrix<T> x, ConstMatrix<T> gain, ConstMatrix<T> residual_grad = {}) {
  using Term = detail::NormParameterTerm<T>;
  const auto stretch = detail::stretches(x.cols, gain.cols);
  const Index rows = x.rows * stretch.per_row;
  const auto statistics = scratch.vector<detail::NormStatistics>(rows);
  stream.for_each_row(
      rows, gain.cols,
      detail::NormBackward<T>{norm, stretch, grads.x, y_grad, x, gain, residual_grad, statistics});
  if (!grads.gain.empty())
    detail::add_column_sums(stream, scratch, grads.gain, rows, Term{stretch, y_grad, x, statistics});
  if (!grads.bias.empty())
    detail::add_column_sums(stream, scratch, grads.bias, rows, Term{stretch, y_grad, {}, {}});
}

}  // namespace megatrain
