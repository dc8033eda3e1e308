// Takes tokens to their experts and back. Each of a token's choices gets a row, and an expert's rows lie
// together, in the order of their tokens. Nothing is dropped, and no sum depends on atomics.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "megatrain/core/backend.hpp"
#include "megatrain/core/pack.hpp"
#include "megatrain/core/scratch.hpp"

namespace megatrain::detail {

/// Where each expert's choices start among the sorted ones, and where the last one's end.
struct FindStarts {
  DeviceView<Token> starts;
  DeviceView<const Token> sorted;

  MEGATRAIN_HOST_DEVICE void operator()(Index expert) const {
    Index low = 0;
    for (Index high = sorted.size; low < high;) {
      const Index middle = (low + high) / 2;
      if (sorted[middle] < expert) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    starts[expert] = static_cast<Token>(low);
  }
};

struct PadStarts {
  DeviceView<Token> padded;
  DeviceView<const Token> starts;
  Index unit;

  MEGATRAIN_HOST_DEVICE void operator()(Index /*only*/) const {
    padded[0] = 0;
    for (Index expert = 1; expert < starts.size; ++expert)
      padded[expert] =
          padded[expert - 1] + static_cast<Token>(round_up(starts[expert] - starts[expert - 1], unit));
  }
};

struct PlaceChoices {
  DeviceView<Token> row_of_choice, choice_of_row;
  DeviceView<const Token> sorted, order, starts, padded;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const {
    const auto row = static_cast<Token>(padded[sorted[i]] + i - starts[sorted[i]]);
    row_of_choice[order[i]] = row;
    choice_of_row[row] = order[i] + 1;
  }
};

template <class T>
struct GatherRows {
  Matrix<T> rows;
  Matrix<const T> tokens;
  DeviceView<const Token> choice_of_row;
  DeviceView<const float> weights;
  Index top_k;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index col) const {
    const Index choice = choice_of_row[row] - 1;
    Pack<> values = choice < 0 ? Pack<>{} : load(tokens, choice / top_k, col);
    const float weight = choice < 0 || weights.empty() ? 1 : weights[choice];
    for (int i = 0; i < pack_size; ++i) values[i] *= weight;
    store(rows, row, col, values);
  }
};

template <class T>
struct SumRows {
  Matrix<T> tokens;
  Matrix<const T> rows, addend;
  Matrix<const Token> row_of_choice;
  Matrix<const float> weights;

  MEGATRAIN_HOST_DEVICE void operator()(Index token, Index col) const {
    Pack<> sum = load_or_zero(addend, token, col);
    for (Index n = 0; n < row_of_choice.cols; ++n) {
      const Pack<> values = load(rows, row_of_choice(token, n), col);
      const float weight = weights.empty() ? 1 : weights(token, n);
      for (int i = 0; i < pack_size; ++i) sum[i] += weight * values[i];
    }
    store(tokens, token, col, sum);
  }
};

/// Adds each row's inner product.
template <class T>
struct AddRowProducts {
  DeviceView<float> sums;
  Matrix<const T> a, b;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index row) const {
    float sum = 0;
    for (Index col = team.rank() * pack_size; col < a.cols; col += team.size() * pack_size)
      sum += total(product(load(a, row, col), load(b, row, col)));
    sum = team.sum(sum);
    if (team.rank() == 0) sums[row] += sum;
  }
};

class Dispatch {
 public:
  /// Its tables stay in `scratch`. It waits for the stream, since products take their sizes from the host.
  template <class Stream>
  Dispatch(Stream& stream, Scratch& scratch, Matrix<const Token> choices, Index experts)
      : starts_(static_cast<std::size_t>(experts) + 1),
        row_of_choice_(scratch.matrix<Token>(choices.rows, choices.cols)),
        choice_of_row_(scratch.vector<Token>(most_rows(choices, experts))) {
    Scratch rest = scratch;
    const auto all = choices.flat();
    const auto sorted = rest.vector<Token>(all.size), order = rest.vector<Token>(all.size);
    const auto starts = rest.vector<Token>(experts + 1), padded = rest.vector<Token>(experts + 1);
    stream.sort(all, sorted, order);
    stream.for_each(starts.size, FindStarts{starts, sorted});
    stream.for_each(1, PadStarts{padded, starts, unit(choices, experts)});
    zero(stream, choice_of_row_);
    stream.for_each(all.size,
                    PlaceChoices{row_of_choice_.flat(), choice_of_row_, sorted, order, starts, padded});
    if constexpr (requires { stream.synchronize(); }) {
      copy(stream, view_of(starts_), padded);
      stream.synchronize();
    } else {  // A dry run gets the choice that needs the most scratch: the same for all tokens.
      for (Index expert = 0; expert <= experts; ++expert)
        view_of(starts_)[expert] = static_cast<Token>(std::min(expert, choices.cols) *
                                                      round_up(choices.rows, unit(choices, experts)));
    }
  }

  /// However the tokens choose.
  [[nodiscard]] Index capacity() const { return choice_of_row_.size; }
  /// The rows in use, of a matrix that has room for `capacity()`.
  template <class T>
  [[nodiscard]] Matrix<T> used(Matrix<T> all) const {
    return all.slice_rows(0, starts_.back());
  }
  [[nodiscard]] Matrix<const Token> row_of_choice() const { return row_of_choice_; }

  /// Calls `f(expert, first row, rows)` for each expert that has any.
  template <class F>
  void for_each_expert(F f) const {
    for (std::size_t expert = 0; expert + 1 < starts_.size(); ++expert) {
      if (starts_[expert + 1] > starts_[expert])
        f(expert, Index{starts_[expert]}, Index{starts_[expert + 1] - starts_[expert]});
    }
  }

  /// Each row becomes its token's, times its choice's weight if there are any.
  template <class Stream, class T>
  void gather(Stream& stream, Matrix<T> rows, ConstMatrix<T> tokens, Matrix<const float> weights = {}) const {
    for_each_pack(stream, rows.rows, rows.cols,
                  GatherRows<T>{rows, tokens, choice_of_row_, weights.flat(), row_of_choice_.cols});
  }

  /// Each token becomes `addend` plus its rows, weighted likewise.
  template <class Stream, class T>
  void sum(Stream& stream, Matrix<T> tokens, ConstMatrix<T> rows, ConstMatrix<T> addend,
           Matrix<const float> weights = {}) const {
    for_each_pack(stream, tokens.rows, tokens.cols,
                  SumRows<T>{tokens, rows, addend, row_of_choice_, weights});
  }

 private:
  /// A library chooses a kernel for each new shape of product, so well-fed experts get rows of zeros up to
  /// one of a few sizes.
  static Index unit(Matrix<const Token> choices, Index experts) {
    return choices.rows * choices.cols >= 256 * experts ? 64 : 1;
  }
  static Index most_rows(Matrix<const Token> choices, Index experts) {
    return choices.rows * choices.cols + experts * (unit(choices, experts) - 1);
  }

  std::vector<Token> starts_;  // Of each expert's rows, and then their end.
  Matrix<Token> row_of_choice_;
  DeviceView<Token> choice_of_row_;  // Counted from 1. A row that only pads has 0.
};

}  // namespace megatrain::detail
