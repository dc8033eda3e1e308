// Takes some rows of a matrix together, and back. A negative row number only pads the list.
#pragma once

#include "megatrain/core/pack.hpp"

namespace megatrain::detail {

template <class T>
struct MoveRows {
  Matrix<T> to;
  Matrix<const T> from;
  DeviceView<const Token> rows;
  bool gathers;

  MEGATRAIN_HOST_DEVICE void operator()(Index i, Index col) const {
    if (gathers) return store(to, i, col, rows[i] < 0 ? Pack<>{} : load(from, rows[i], col));
    if (rows[i] >= 0) store(to, rows[i], col, load(from, i, col));
  }
};

/// Adds row i of `from` to the listed row i of `to`. Without `from`, it zeroes that row.
template <class T>
struct ChangeRows {
  Matrix<T> to;
  Matrix<const T> from;
  DeviceView<const Token> rows;

  MEGATRAIN_HOST_DEVICE void operator()(Index i, Index col) const {
    if (rows[i] < 0) return;
    if (from.empty()) return store(to, rows[i], col, Pack<>{});
    Pack<> sum = load(to, rows[i], col);
    const Pack<> addend = load(from, i, col);
    for (int element = 0; element < pack_size; ++element) sum[element] += addend[element];
    store(to, rows[i], col, sum);
  }
};

template <class T>
struct GatherNumbers {
  DeviceView<T> to;
  DeviceView<const T> from;
  DeviceView<const Token> rows;
  T padding;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const { to[i] = rows[i] < 0 ? padding : from[rows[i]]; }
};

template <class Stream, class T>
void gather_rows(Stream& stream, Matrix<T> to, ConstMatrix<T> from, DeviceView<const Token> rows) {
  for_each_pack(stream, rows.size, to.cols, MoveRows<T>{to, from, rows, true});
}

template <class Stream, class T>
void scatter_rows(Stream& stream, Matrix<T> to, ConstMatrix<T> from, DeviceView<const Token> rows) {
  for_each_pack(stream, rows.size, to.cols, MoveRows<T>{to, from, rows, false});
}

/// No row may be listed twice.
template <class Stream, class T>
void add_to_rows(Stream& stream, Matrix<T> to, ConstMatrix<T> from, DeviceView<const Token> rows) {
  for_each_pack(stream, rows.size, to.cols, ChangeRows<T>{to, from, rows});
}

template <class Stream, class T>
void zero_rows(Stream& stream, Matrix<T> to, DeviceView<const Token> rows) {
  for_each_pack(stream, rows.size, to.cols, ChangeRows<T>{to, {}, rows});
}

}  // namespace megatrain::detail
