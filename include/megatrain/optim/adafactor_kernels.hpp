// Adafactor's kernels, in the order in which they run. Three sweep the tensor; the others finish their sums.
// Every sum has a fixed order.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "megatrain/core/pack.hpp"
#include "megatrain/memory/stochastic_rounding.hpp"
#include "megatrain/optim/optimizer.hpp"

namespace megatrain::detail {

/// A matrix cut into blocks, one for each team. A vector is one row.
struct BlockGrid {
  static constexpr Index height = 64;
  static constexpr Index width = 32 * pack_size;  // One pack for each thread of a warp.

  Index rows, cols;

  static BlockGrid of(const Param& param) {
    return param.size() == 0 ? BlockGrid{0, 0}
                             : BlockGrid{param.size() / param.shape.back(), param.shape.back()};
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index down() const { return ceil_div(rows, height); }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index across() const { return ceil_div(cols, width); }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index blocks() const { return down() * across(); }
};

/// What the kernels hand to one another.
struct AdafactorSums {
  struct Totals {
    float row_scale;  // 1 / mean r.
    float weight_rms;
    float step_size;
  };

  Matrix<float> of_cols;  // A row for each row of blocks.
  Matrix<float> of_rows;  // A row for each column of blocks.
  float* of_blocks;       // The weights' squares, and later the direction's.
  Totals* totals;

  static AdafactorSums take(Scratch& scratch, BlockGrid grid) {
    return {scratch.matrix<float>(grid.down(), grid.cols), scratch.matrix<float>(grid.across(), grid.rows),
            scratch.vector<float>(grid.blocks()).data, scratch.vector<Totals>(1).data};
  }
};

/// Types are chosen at run time: the branches are uniform, and the kernels are compiled once.
struct AdafactorTensor {
  BlockGrid grid;
  bool factored;
  std::byte* weights;
  bool weights_are_fp32;
  const std::byte* gradient;
  bool gradient_is_fp32;
  float gradient_scale;
  float* col_means;
  float* row_means;
  float epsilon;
  AdafactorSums sums;
  const double* guard;

  [[nodiscard]] MEGATRAIN_HOST_DEVICE bool stopped() const { return guard != nullptr && !is_finite(*guard); }

  /// Lanes past the row's end are zero.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Pack<> read(const std::byte* from, bool is_fp32, Index row,
                                                  Index col) const {
    if (col >= grid.cols) return {};
    const Index at = row * grid.cols + col;
    if (is_fp32) return read_pack<pack_size>(reinterpret_cast<const float*>(from) + at, grid.cols - col);
    return convert<float>(read_pack<pack_size>(reinterpret_cast<const bf16*>(from) + at, grid.cols - col));
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Pack<> weights_at(Index row, Index col) const {
    return read(weights, weights_are_fp32, row, col);
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Pack<> gradient_at(Index row, Index col) const {
    Pack<> values = read(gradient, gradient_is_fp32, row, col);
    for (float& value : values.lanes) value *= gradient_scale;
    return values;
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Pack<> col_means_at(Index col) const {
    return read_pack<pack_size>(col_means + col, grid.cols - col);
  }

  /// The gradient over the root of its estimated mean square.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Pack<> direction_at(Index row, Index col, const Pack<>& of_cols) const {
    Pack<> values = gradient_at(row, col);
    const float of_row = factored ? row_means[row] * sums.totals->row_scale : 1;
    for (int i = 0; i < pack_size; ++i) {
      const float square = greater(of_row * of_cols[i], epsilon * epsilon);
#ifdef __CUDA_ARCH__
      values[i] *= rsqrtf(square);  // To 2 units in the last place. A root and a division would not keep up.
#else
      values[i] /= square_root(square);
#endif
    }
    return values;
  }
};

MEGATRAIN_HOST_DEVICE inline float sum_of_squares(const Pack<>& values) {
  return total(product(values, values));
}

template <class Team>
MEGATRAIN_HOST_DEVICE double team_total(Team& team, const float* values, Index size) {
  double sum = 0;
  for (Index i = team.rank(); i < size; i += team.size()) sum += values[i];
  return team.sum(sum);
}

/// A block's squared gradients by row and by column, and its squared weights, in one sweep.
struct SumBlockSquares {
  AdafactorTensor a;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index block) const {
    const Index down = block / a.grid.across();
    const Index across = block % a.grid.across();
    const Index bottom = lesser(a.grid.rows, (down + 1) * BlockGrid::height);
    const Index left = across * BlockGrid::width;
    const Index right = lesser(a.grid.cols, left + BlockGrid::width);
    float of_weights = 0;
    // All members make the same turns, as they share each row's sum. Those beyond the block add zeros.
    for (Index first = left; first < right; first += team.size() * pack_size) {
      const Index own = first + team.rank() * pack_size;
      const Index col = own < right ? own : a.grid.cols;
      Pack<> of_cols{};
      float of_turn = 0;
      for (Index row = down * BlockGrid::height; row < bottom; ++row) {
        const Pack<> gradient = a.gradient_at(row, col);
        of_turn += sum_of_squares(a.weights_at(row, col));
        for (int i = 0; i < pack_size; ++i) of_cols[i] += gradient[i] * gradient[i];
        const float of_row = team.sum(sum_of_squares(gradient));
        float& sum = a.sums.of_rows(across, row);
        if (team.rank() == 0) sum = first == left ? of_row : sum + of_row;
      }
      if (own < right) store(a.sums.of_cols, down, col, of_cols);
      of_weights += of_turn;
    }
    of_weights = team.sum(of_weights);
    if (team.rank() == 0) a.sums.of_blocks[block] = of_weights;
  }
};

/// Updates the state: the columns' means, then the rows'.
struct BlendMeans {
  AdafactorTensor a;
  double share;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const {
    if (a.stopped()) return;
    const bool is_col = i < a.grid.cols;
    const Matrix<float> parts = is_col ? a.sums.of_cols : a.sums.of_rows;
    const Index at = is_col ? i : i - a.grid.cols;
    double sum = 0;
    for (Index part = 0; part < parts.rows; ++part) sum += parts(part, at);
    float& mean = (is_col ? a.col_means : a.row_means)[at];
    const auto terms = static_cast<double>(is_col ? a.grid.rows : a.grid.cols);
    mean = static_cast<float>((1 - share) * mean + share * sum / terms);
  }
};

struct MeasureTensor {
  AdafactorTensor a;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index /*row*/) const {
    const auto rows = static_cast<double>(a.grid.rows);
    const double row_mean = team_total(team, a.row_means, a.grid.rows) / rows;
    const double squares = team_total(team, a.sums.of_blocks, a.grid.blocks());
    if (team.rank() != 0) return;
    a.sums.totals->row_scale = 1 / greater(static_cast<float>(row_mean), a.epsilon);
    a.sums.totals->weight_rms = static_cast<float>(sqrt(squares / rows / static_cast<double>(a.grid.cols)));
  }
};

struct SumDirectionSquares {
  AdafactorTensor a;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index block) const {
    const Index top = block / a.grid.across() * BlockGrid::height;
    const Index bottom = lesser(a.grid.rows, top + BlockGrid::height);
    const Index left = block % a.grid.across() * BlockGrid::width;
    const Index right = lesser(a.grid.cols, left + BlockGrid::width);
    float sum = 0;
    for (Index col = left + team.rank() * pack_size; col < right; col += team.size() * pack_size) {
      const Pack<> of_cols = a.col_means_at(col);
      float of_turn = 0;
      for (Index row = top; row < bottom; ++row) of_turn += sum_of_squares(a.direction_at(row, col, of_cols));
      sum += of_turn;
    }
    sum = team.sum(sum);
    if (team.rank() == 0) a.sums.of_blocks[block] = sum;
  }
};

struct ChooseStepSize {
  AdafactorTensor a;
  double relative_step, least_weight_rms, threshold;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index /*row*/) const {
    const double squares = team_total(team, a.sums.of_blocks, a.grid.blocks());
    if (team.rank() != 0) return;
    const double rms = sqrt(squares / static_cast<double>(a.grid.rows * a.grid.cols));
    const double size = greater<double>(least_weight_rms, a.sums.totals->weight_rms) * relative_step;
    a.sums.totals->step_size = static_cast<float>(size / greater(1.0, rms / threshold));
  }
};

struct TakeStep {
  AdafactorTensor a;
  float shrink;
  Random random;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index col) const {
    if (a.stopped()) return;
    Pack<> weights = a.weights_at(row, col);
    const Pack<> direction = a.direction_at(row, col, a.col_means_at(col));
    const float step_size = a.sums.totals->step_size;
    for (int i = 0; i < pack_size; ++i) weights[i] = weights[i] * shrink - step_size * direction[i];
    const Index at = row * a.grid.cols + col;
    const Index left = a.grid.cols - col;
    if (a.weights_are_fp32) return write_pack(reinterpret_cast<float*>(a.weights) + at, left, weights);
    Pack<bf16> rounded;
    for (int first = 0; first < pack_size; first += 4) {
      const std::uint64_t noise = random.bits(at + first);  // Enough for four.
      for (int i = 0; i < 4; ++i)
        rounded[first + i] = round_stochastically(weights[first + i], noise >> (16 * i));
    }
    write_pack(reinterpret_cast<bf16*>(a.weights) + at, left, rounded);
  }
};

}  // namespace megatrain::detail
