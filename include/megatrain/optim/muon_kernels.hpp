// The kernels of Muon's update, apart from its matrix multiplications. muon.hpp has the formula.
#pragma once

#include <algorithm>
#include <cstddef>

#include "megatrain/core/pack.hpp"
#include "megatrain/optim/optimizer.hpp"

namespace megatrain::detail {

/// The scratch memory of one tensor's update.
struct MuonMatrices {
  Matrix<bf16> x;                 // The direction, in the tensor's shape.
  Matrix<bf16> gram;              // The formula's s, which is square with the tensor's shorter side.
  Matrix<float> unrounded;        // The result of a matrix multiplication, before it is rounded.
  DeviceView<float> row_squares;  // The sum of the squares of each row of x. One more entry is the norm of x.

  static MuonMatrices take(Scratch& scratch, Index rows, Index cols) {
    const Index side = std::min(rows, cols);
    return {.x = scratch.matrix<bf16>(rows, cols),
            .gram = scratch.matrix<bf16>(side, side),
            .unrounded = scratch.matrix<float>(rows, cols),
            .row_squares = scratch.vector<float>(rows + 1)};
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE float& norm() const { return row_squares[x.rows]; }
};

/// Updates one row of the momentum, writes Nesterov's direction into x, and sums that row's squares.
struct NesterovDirection {
  MuonMatrices matrices;
  float* momentum;
  const std::byte* gradient;
  bool gradient_is_fp32;
  float gradient_scale;
  float rate;  // The weight of the new gradient in the momentum.
  const double* guard;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index row) const {
    const Index cols = matrices.x.cols;
    const bool may_write = guard == nullptr || is_finite(*guard);
    float squares = 0;
    for (Index at = row * cols + team.rank(); at < (row + 1) * cols; at += team.size()) {
      const float g = gradient_scale * gradient_at(at);
      const float mean = momentum[at] + rate * (g - momentum[at]);
      if (may_write) momentum[at] = mean;
      const auto rounded = static_cast<bf16>(mean + rate * (g - mean));
      matrices.x.data[at] = rounded;
      const auto direction = static_cast<float>(rounded);
      squares += direction * direction;
    }
    squares = team.sum(squares);
    if (team.rank() == 0) matrices.row_squares[row] = squares;
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE float gradient_at(Index at) const {
    if (gradient_is_fp32) return reinterpret_cast<const float*>(gradient)[at];
    return static_cast<float>(reinterpret_cast<const bf16*>(gradient)[at]);
  }
};

/// Finds the norm of x from the sums of its rows, as one team. Like PyTorch, it rounds the norm to bf16.
struct MeasureDirection {
  MuonMatrices matrices;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index /*row*/) const {
    float squares = 0;
    for (Index row = team.rank(); row < matrices.x.rows; row += team.size())
      squares += matrices.row_squares[row];
    const float norm = greater(square_root(team.sum(squares)), 1e-7F);
    if (team.rank() == 0) matrices.norm() = static_cast<float>(static_cast<bf16>(norm));
  }
};

/// Divides x by its norm.
struct ScaleDirection {
  MuonMatrices matrices;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index col) const {
    auto values = load(matrices.x, row, col);
    for (int i = 0; i < pack_size; ++i) values[i] /= matrices.norm();
    store(matrices.x, row, col, values);
  }
};

/// Computes y = y_scale y + product_scale product.
struct BlendProduct {
  Matrix<bf16> y;
  float y_scale;
  Matrix<float> product;
  float product_scale;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index col) const {
    auto values = load(y, row, col);
    const auto added = load(product, row, col);
    for (int i = 0; i < pack_size; ++i) values[i] = y_scale * values[i] + product_scale * added[i];
    store(y, row, col, values);
  }
};

/// The last line of the formula, as a rule for `UpdateKernel`.
struct Descend {
  float shrink;
  float step_size;

  MEGATRAIN_HOST_DEVICE void operator()(float& weight, float direction, float* /*moments*/) const {
    weight = weight * shrink - step_size * direction;
  }
};

}  // namespace megatrain::detail
