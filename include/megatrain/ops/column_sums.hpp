// Sums over all tokens, for the gradients of biases and gains. Two fixed stages and no atomics: repeatable.
#pragma once

#include "megatrain/core/pack.hpp"
#include "megatrain/core/scratch.hpp"

namespace megatrain::detail {

inline constexpr Index rows_per_partial_sum = 32;

template <class T>
struct Elements {
  Matrix<const T> matrix;

  MEGATRAIN_HOST_DEVICE Pack<> operator()(Index row, Index col) const { return load(matrix, row, col); }
};

template <class Term>
struct PartialColumnSums {
  static constexpr int rows_at_once = 4;

  Matrix<float> partial;
  Index rows;
  Term term;

  MEGATRAIN_HOST_DEVICE void operator()(Index group, Index col) const {
    Pack<> sum{};
    const Index end = lesser(rows, (group + 1) * rows_per_partial_sum);
    for (Index first = group * rows_per_partial_sum; first < end; first += rows_at_once) {
      // The kernel has few threads, so each starts several loads before it waits for one.
      Pack<> terms[rows_at_once];
      for (int n = 0; n < rows_at_once; ++n) terms[n] = first + n < end ? term(first + n, col) : Pack<>{};
      for (const Pack<>& one : terms) sum = added(sum, one);
    }
    store(partial, group, col, sum);
  }
};

struct FinishColumnSums {
  Matrix<float> sums;
  Matrix<const float> partial;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index col) const {
    float sum = 0;
    for (Index group = team.rank(); group < partial.rows; group += team.size()) sum += partial(group, col);
    sum = team.sum(sum);
    if (team.rank() == 0) sums(0, col) += sum;
  }
};

inline Matrix<float> partial_column_sums(Scratch scratch, Index rows, Index cols) {
  return scratch.matrix<float>(ceil_div(rows, rows_per_partial_sum), cols);
}

/// sums(0, col) += the sum over all rows of `term(row, col)`, which gives a pack.
template <class Stream, class Term>
void add_column_sums(Stream& stream, Scratch scratch, Matrix<float> sums, Index rows, Term term) {
  const auto partial = partial_column_sums(scratch, rows, sums.cols);
  for_each_pack(stream, partial.rows, partial.cols, PartialColumnSums<Term>{partial, rows, term});
  stream.for_each_row(sums.cols, partial.rows, FinishColumnSums{sums, partial});
}

}  // namespace megatrain::detail
