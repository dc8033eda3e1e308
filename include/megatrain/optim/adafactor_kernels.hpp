// Adafactor's kernels, in the order in which they run. adafactor.hpp has the formula. Three of the kernels
// sweep the tensor, and the others finish the sums of those sweeps. Every sum has a fixed order.
// Each kernel is written for one tensor, and `OverRun`, at the end, launches it for a whole run of them.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "megatrain/core/pack.hpp"
#include "megatrain/memory/stochastic_rounding.hpp"
#include "megatrain/optim/optimizer.hpp"

namespace megatrain::detail {

/// A matrix cut into blocks, one for each team. A vector counts as a matrix of one row.
struct BlockGrid {
  static constexpr Index height = 64;
  static constexpr Index width = 32 * pack_size;  // That is one pack for each thread of a warp.

  Index rows;
  Index cols;

  static BlockGrid of(const Param& param) {
    // A convolution over patches is a linear layer, with a row for each output.
    if (param.shape.size() > 3) return {param.shape.front(), param.size() / param.shape.front()};
    return param.size() == 0 ? BlockGrid{0, 0}
                             : BlockGrid{param.size() / param.shape.back(), param.shape.back()};
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index block_rows() const { return ceil_div(rows, height); }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index block_cols() const { return ceil_div(cols, width); }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index blocks() const { return block_rows() * block_cols(); }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index packs_per_row() const { return ceil_div(cols, pack_size); }
};

/// The scratch memory in which the kernels hand sums to one another.
struct AdafactorSums {
  struct Totals {
    float row_scale;  // This is 1 / mean r.
    float weight_rms;
    float step_size;
  };

  Matrix<float> of_cols;  // Each column's squared gradients, summed within each row of blocks.
  Matrix<float> of_rows;  // Each row's squared gradients, summed within each column of blocks.
  float* of_blocks;       // Each block's squared weights, and later its squared directions.
  Totals* totals;

  /// Returns the sums of the first of so many tensors. Each array has those of the others behind it.
  static AdafactorSums take(Scratch& scratch, BlockGrid grid, Index tensors = 1) {
    const auto first_matrix = [&](Index rows, Index cols) {
      return scratch.matrix<float>(tensors * rows, cols).slice_rows(0, rows);
    };
    return {.of_cols = first_matrix(grid.block_rows(), grid.cols),
            .of_rows = first_matrix(grid.block_cols(), grid.rows),
            .of_blocks = scratch.vector<float>(tensors * grid.blocks()).data,
            .totals = scratch.vector<Totals>(tensors).data};
  }
};

/// The arrays of one tensor, as all the kernels see them. Types are chosen at run time. All threads take the
/// same branch, so that costs little, and each kernel is compiled only once.
struct AdafactorTensor {
  BlockGrid grid;
  bool factored;  // A vector is not factored: it keeps the mean square of each element, in `col_means`.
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
  Random random;

  [[nodiscard]] MEGATRAIN_HOST_DEVICE bool stopped() const { return guard != nullptr && !is_finite(*guard); }

  /// Reads the pack that starts at a column. Its lanes past the end of the row are zero.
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

  /// The formula's u, which is the gradient over the root of its estimated mean square.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Pack<> direction_at(Index row, Index col, const Pack<>& of_cols) const {
    Pack<> values = gradient_at(row, col);
    const float of_row = factored ? row_means[row] * sums.totals->row_scale : 1;
    for (int i = 0; i < pack_size; ++i) {
      const float square = greater(of_row * of_cols[i], epsilon * epsilon);
#ifdef __CUDA_ARCH__
      // This is right to 2 units in the last place. A root and a division would not keep up with the memory.
      values[i] *= rsqrtf(square);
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

/// Sums a block's squared gradients by row and by column, and its squared weights, in one sweep.
struct SumBlockSquares {
  AdafactorTensor tensor;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index block) const {
    const Index block_row = block / tensor.grid.block_cols();
    const Index block_col = block % tensor.grid.block_cols();
    const Index bottom = lesser(tensor.grid.rows, (block_row + 1) * BlockGrid::height);
    const Index left = block_col * BlockGrid::width;
    const Index right = lesser(tensor.grid.cols, left + BlockGrid::width);
    float of_weights = 0;
    // All members of the team go round this loop equally often, because they sum each row together. Members
    // whose columns lie beyond the block add zeros.
    for (Index first = left; first < right; first += team.size() * pack_size) {
      const Index own_col = first + team.rank() * pack_size;
      const Index col = own_col < right ? own_col : tensor.grid.cols;
      Pack<> of_cols{};
      float weights_of_cols = 0;
      for (Index row = block_row * BlockGrid::height; row < bottom; ++row) {
        const Pack<> gradient = tensor.gradient_at(row, col);
        weights_of_cols += sum_of_squares(tensor.weights_at(row, col));
        for (int i = 0; i < pack_size; ++i) of_cols[i] += gradient[i] * gradient[i];
        const float of_row = team.sum(sum_of_squares(gradient));
        float& sum = tensor.sums.of_rows(block_col, row);
        if (team.rank() == 0) sum = first == left ? of_row : sum + of_row;
      }
      if (own_col < right) store(tensor.sums.of_cols, block_row, col, of_cols);
      of_weights += weights_of_cols;
    }
    of_weights = team.sum(of_weights);
    if (team.rank() == 0) tensor.sums.of_blocks[block] = of_weights;
  }
};

/// Updates element i of the state, which has the means of the columns and then those of the rows.
struct BlendMeans {
  AdafactorTensor tensor;
  double rate;  // The formula's b, which is the weight of the new value.

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const {
    if (tensor.stopped()) return;
    const bool is_col = i < tensor.grid.cols;
    const Matrix<float> partial_sums = is_col ? tensor.sums.of_cols : tensor.sums.of_rows;
    const Index at = is_col ? i : i - tensor.grid.cols;
    double sum = 0;
    for (Index block = 0; block < partial_sums.rows; ++block) sum += partial_sums(block, at);
    float& mean = (is_col ? tensor.col_means : tensor.row_means)[at];
    const auto terms = static_cast<double>(is_col ? tensor.grid.rows : tensor.grid.cols);
    mean = static_cast<float>((1 - rate) * mean + rate * sum / terms);
  }
};

/// Finds the mean of r and the RMS of the weights, as one team.
struct MeasureTensor {
  AdafactorTensor tensor;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index /*row*/) const {
    const auto rows = static_cast<double>(tensor.grid.rows);
    const double row_mean = team_total(team, tensor.row_means, tensor.grid.rows) / rows;
    const double squares = team_total(team, tensor.sums.of_blocks, tensor.grid.blocks());
    if (team.rank() != 0) return;
    tensor.sums.totals->row_scale = 1 / greater(static_cast<float>(row_mean), tensor.epsilon);
    tensor.sums.totals->weight_rms =
        static_cast<float>(sqrt(squares / rows / static_cast<double>(tensor.grid.cols)));
  }
};

/// Sums the squares of the direction u in one block.
struct SumDirectionSquares {
  AdafactorTensor tensor;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index block) const {
    const Index top = block / tensor.grid.block_cols() * BlockGrid::height;
    const Index bottom = lesser(tensor.grid.rows, top + BlockGrid::height);
    const Index left = block % tensor.grid.block_cols() * BlockGrid::width;
    const Index right = lesser(tensor.grid.cols, left + BlockGrid::width);
    float sum = 0;
    for (Index col = left + team.rank() * pack_size; col < right; col += team.size() * pack_size) {
      const Pack<> of_cols = tensor.col_means_at(col);
      float of_pack_column = 0;
      for (Index row = top; row < bottom; ++row)
        of_pack_column += sum_of_squares(tensor.direction_at(row, col, of_cols));
      sum += of_pack_column;
    }
    sum = team.sum(sum);
    if (team.rank() == 0) tensor.sums.of_blocks[block] = sum;
  }
};

/// Finds the factor by which the weights follow the direction u, as one team.
struct ChooseStepSize {
  AdafactorTensor tensor;
  double relative_step;
  double least_weight_rms;
  double threshold;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index /*row*/) const {
    const double squares = team_total(team, tensor.sums.of_blocks, tensor.grid.blocks());
    if (team.rank() != 0) return;
    const double rms = sqrt(squares / static_cast<double>(tensor.grid.rows * tensor.grid.cols));
    const double size = greater<double>(least_weight_rms, tensor.sums.totals->weight_rms) * relative_step;
    tensor.sums.totals->step_size = static_cast<float>(size / greater(1.0, rms / threshold));
  }
};

/// Decays one pack of weights, moves it along the direction u, and stores it.
struct TakeStep {
  AdafactorTensor tensor;
  float shrink;

  MEGATRAIN_HOST_DEVICE void operator()(Index pack) const {
    if (tensor.stopped()) return;
    const Index row = pack / tensor.grid.packs_per_row();
    const Index col = (pack - row * tensor.grid.packs_per_row()) * pack_size;
    Pack<> weights = tensor.weights_at(row, col);
    const Pack<> direction = tensor.direction_at(row, col, tensor.col_means_at(col));
    const float step_size = tensor.sums.totals->step_size;
    for (int i = 0; i < pack_size; ++i) weights[i] = weights[i] * shrink - step_size * direction[i];
    const Index at = row * tensor.grid.cols + col;
    const Index left = tensor.grid.cols - col;
    if (tensor.weights_are_fp32) {
      write_pack(reinterpret_cast<float*>(tensor.weights) + at, left, weights);
      return;
    }
    Pack<bf16> rounded;
    for (int first = 0; first < pack_size; first += 4) {
      const std::uint64_t noise = tensor.random.bits(at + first);  // Four weights take 16 bits each.
      for (int i = 0; i < 4; ++i)
        rounded[first + i] = round_stochastically(weights[first + i], noise >> (16 * i));
    }
    write_pack(reinterpret_cast<bf16*>(tensor.weights) + at, left, rounded);
  }
};

/// Runs one of the kernels above on each tensor of a run. The kernel names the first tensor.
template <class Kernel>
struct OverRun {
  Kernel kernel;
  TensorRun run;
  Index per_tensor;  // The kernel has so many indices, or teams, for one tensor.

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const { kernel_for(i / per_tensor)(i % per_tensor); }

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index i) const {
    kernel_for(i / per_tensor)(team, i % per_tensor);
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Kernel kernel_for(Index member) const {
    Kernel moved = kernel;
    AdafactorTensor& tensor = moved.tensor;
    tensor.weights += member * run.stride * (tensor.weights_are_fp32 ? 4 : 2);
    tensor.gradient += member * run.stride * (tensor.gradient_is_fp32 ? 4 : 2);
    tensor.col_means += member * run.state_stride;
    tensor.row_means += member * run.state_stride;
    tensor.sums.of_cols.data += member * tensor.grid.block_rows() * tensor.grid.cols;
    tensor.sums.of_rows.data += member * tensor.grid.block_cols() * tensor.grid.rows;
    tensor.sums.of_blocks += member * tensor.grid.blocks();
    tensor.sums.totals += member;
    if (member > 0) tensor.random = run.random.fork(run.number(member));
    return moved;
  }
};

}  // namespace megatrain::detail
