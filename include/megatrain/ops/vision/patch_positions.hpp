// Learned vectors for the places of patches. Each patch gets a weighted sum of a few rows of a table:
//
//   y[patch] = the sum over its taps of weight * table[row]
//
// The backward pass is that of one lookup for each tap.
#pragma once

#include <cstdint>

#include "megatrain/core/pass_images.hpp"
#include "megatrain/ops/lookup.hpp"

namespace megatrain {

/// How a table covers images of any size.
enum class PositionLookup : std::uint8_t {
  /// The table is a square that is stretched over the image. A patch takes the cell in which its top left
  /// corner lies.
  nearest,
  /// The corners of that square lie on the patches in the image's corners. A patch interpolates between the
  /// four cells around it.
  bilinear,
  /// The table has a row for each column of patches, and then one for each row. A patch adds its two.
  two_axes,
};

struct PositionGrid {
  PositionLookup lookup = PositionLookup::nearest;
  Index side = 0;  ///< The table's cells along each axis.

  [[nodiscard]] MEGATRAIN_HOST_DEVICE int taps() const {
    if (lookup == PositionLookup::nearest) return 1;
    return lookup == PositionLookup::bilinear ? 4 : 2;
  }
};

namespace detail {

struct Tap {
  Index cell;
  float weight;
};

/// Interpolates along one axis. Gives the cell before place `at` of `size` places, or the one `behind` it.
MEGATRAIN_HOST_DEVICE inline Tap linear_tap(Index at, Index size, Index side, bool behind) {
  const Index steps = greater(size - 1, Index{1});
  const Index before = at * (side - 1) / steps;
  const float fraction = static_cast<float>(at * (side - 1) % steps) / static_cast<float>(steps);
  return behind ? Tap{lesser(before + 1, side - 1), fraction} : Tap{before, 1 - fraction};
}

struct PatchTaps {
  Matrix<const Token> places;
  PositionGrid grid;

  /// The cell of the result is a row of the table.
  MEGATRAIN_HOST_DEVICE Tap operator()(Index patch, int tap) const {
    const Index row = places(patch, PatchPlace::row);
    const Index column = places(patch, PatchPlace::column);
    const Index rows = places(patch, PatchPlace::image_rows);
    const Index columns = places(patch, PatchPlace::image_columns);
    const Index side = grid.side;
    if (grid.lookup == PositionLookup::nearest)
      return {row * side / rows * side + column * side / columns, 1};
    if (grid.lookup == PositionLookup::two_axes)
      return {tap * side + lesser(tap == 0 ? column : row, side - 1), 1};
    const Tap down = linear_tap(row, rows, side, tap / 2 == 1);
    const Tap across = linear_tap(column, columns, side, tap % 2 == 1);
    return {down.cell * side + across.cell, down.weight * across.weight};
  }
};

template <class T>
struct SumOfTaps {
  Matrix<T> y;
  Matrix<const T> table;
  PatchTaps taps;

  MEGATRAIN_HOST_DEVICE void operator()(Index patch, Index col) const {
    Pack<> sum{};
    for (int number = 0; number < taps.grid.taps(); ++number) {
      const Tap tap = taps(patch, number);
      sum = added(sum, scaled(load(table, tap.cell, col), tap.weight));
    }
    store(y, patch, col, sum);
  }
};

/// Sets each patch's row of the table for one tap, and the gradient that goes there.
template <class T>
struct GradOfTap {
  DeviceView<Token> rows;
  Matrix<float> row_grads;
  Matrix<const T> y_grad;
  PatchTaps taps;
  int number;

  MEGATRAIN_HOST_DEVICE void operator()(Index patch, Index col) const {
    const Tap tap = taps(patch, number);
    if (col == 0) rows[patch] = static_cast<Token>(tap.cell);
    store(row_grads, patch, col, scaled(load(y_grad, patch, col), tap.weight));
  }
};

}  // namespace detail

/// `places` are those of `PassImages`.
template <class Stream, class T>
void patch_positions(Stream& stream, Matrix<T> y, ConstMatrix<T> table, PositionGrid grid,
                     Matrix<const Token> places) {
  for_each_pack(stream, y.rows, y.cols, detail::SumOfTaps<T>{y, table, {places, grid}});
}

/// Adds to the table's gradient. A frozen table has none, and then nothing is done.
template <class Stream, class T>
void patch_positions_backward(Stream& stream, Scratch scratch, Matrix<float> table_grad,
                              Matrix<const T> y_grad, PositionGrid grid, Matrix<const Token> places) {
  if (table_grad.empty()) return;
  const auto rows = scratch.vector<Token>(y_grad.rows);
  const auto row_grads = scratch.matrix<float>(y_grad.rows, y_grad.cols);
  for (int tap = 0; tap < grid.taps(); ++tap) {
    for_each_pack(stream, y_grad.rows, y_grad.cols,
                  detail::GradOfTap<T>{rows, row_grads, y_grad, {places, grid}, tap});
    lookup_backward(stream, scratch, table_grad, row_grads, rows);
  }
}

}  // namespace megatrain
