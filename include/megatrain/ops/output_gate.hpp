// A gate behind a part: y = x sigmoid(g), with a g for each element or for each token.
#pragma once

#include "megatrain/core/math.hpp"
#include "megatrain/core/pack.hpp"

namespace megatrain::detail {

template <class T>
struct GateElements {
  Matrix<T> y;
  Matrix<const T> x;
  Matrix<const T> gate;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index col) const {
    const Pack<> g = load(gate, row, col);
    Pack<> values = load(x, row, col);
    for (int i = 0; i < pack_size; ++i) values[i] *= sigmoid(g[i]);
    store(y, row, col, values);
  }
};

/// dy becomes dx, and the gate its gradient.
template <class T>
struct GateElementsBackward {
  Matrix<T> grad;
  Matrix<T> gate;
  Matrix<const T> x;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index col) const {
    const Pack<> values = load(x, row, col);
    Pack<> g = load(gate, row, col);
    Pack<> d = load(grad, row, col);
    for (int i = 0; i < pack_size; ++i) {
      const float open = sigmoid(g[i]);
      d[i] *= open;
      g[i] = d[i] * values[i] * (1 - open);
    }
    store(grad, row, col, d);
    store(gate, row, col, g);
  }
};

/// In place. The residual may be absent.
template <class T>
struct GateRows {
  Matrix<T> x;
  Matrix<const T> gate;
  Matrix<const T> residual;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index col) const {
    const float open = sigmoid(static_cast<float>(gate(row, 0)));
    const Pack<> values = load(x, row, col);
    Pack<> y = load_or_zero(residual, row, col);
    for (int i = 0; i < pack_size; ++i) y[i] += open * values[i];
    store(x, row, col, y);
  }
};

/// x and the gate become their gradients.
template <class T>
struct GateRowsBackward {
  Matrix<T> x;
  Matrix<T> gate;
  Matrix<const T> y_grad;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index row) const {
    const float open = sigmoid(static_cast<float>(gate(row, 0)));
    float along = 0;
    for (Index col = team.rank() * pack_size; col < x.cols; col += team.size() * pack_size) {
      const Pack<> dx = scaled(load(y_grad, row, col), open);
      along += total(product(dx, load(x, row, col)));
      store(x, row, col, dx);
    }
    along = team.sum(along);
    if (team.rank() == 0) gate(row, 0) = static_cast<T>(along * (1 - open));
  }
};

/// Between a matrix in which each head's gate lies behind it, and one for each of the two.
template <class T>
struct MoveGatedHeads {
  Matrix<T> both;
  Matrix<T> heads;
  Matrix<T> gates;
  int size;
  bool splits;

  /// Each head's columns of the launch are rounded up to whole packs.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE int padded() const {
    return (size + pack_size - 1) / pack_size * pack_size;
  }

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index launch_col) const {
    const Index piece = static_cast<int>(launch_col) / padded();
    const Index col = launch_col - piece * padded();
    const Matrix<T> together = both.slice_cols(piece * size, size);
    const Matrix<T> apart = (piece % 2 == 0 ? heads : gates).slice_cols(piece / 2 * size, size);
    store(splits ? apart : together, row, col, load(splits ? together : apart, row, col));
  }
};

}  // namespace megatrain::detail
