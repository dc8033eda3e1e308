// Takes tokens to their experts and back. Each of a token's choices gets a row, and an expert's rows lie
// together, in the order of their tokens. Nothing is dropped, and no sum depends on atomics.
#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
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

/// Choices are sorted in pieces, each with a row of `starts`. Those become how far a choice's row lies behind
/// its place in the sorted piece.
struct PadStarts {
  DeviceView<Token> padded;
  Matrix<Token> starts;
  Index unit;

  MEGATRAIN_HOST_DEVICE void operator()(Index /*only*/) const {
    Index row = 0;
    for (Index expert = 0; expert + 1 < starts.cols; ++expert) {
      padded[expert] = static_cast<Token>(row);
      for (Index piece = 0; piece < starts.rows; ++piece) {
        const Token start = starts(piece, expert);
        starts(piece, expert) = static_cast<Token>(row - start);
        row += starts(piece, expert + 1) - start;
      }
      row = round_up(row, unit);
    }
    padded[starts.cols - 1] = static_cast<Token>(row);
  }
};

struct PlaceChoices {
  DeviceView<Token> row_of_choice;
  DeviceView<Token> choice_of_row;
  DeviceView<const Token> sorted;
  DeviceView<const Token> order;
  Matrix<const Token> shifts;
  Index piece_size;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const {
    const Index piece = i / piece_size;
    const Index choice = piece * piece_size + order[i];
    const Index row = i - piece * piece_size + shifts(piece, sorted[i]);
    row_of_choice[choice] = static_cast<Token>(row);
    choice_of_row[row] = static_cast<Token>(choice + 1);
  }
};

template <class T>
struct GatherRows {
  static constexpr Index bytes_per_element = 4;

  Matrix<T> rows;
  Matrix<const T> tokens;
  DeviceView<const Token> choice_of_row;
  DeviceView<const float> weights;
  Index top_k;

  MEGATRAIN_HOST_DEVICE void operator()(Index row, Index col) const {
    const Token choice = choice_of_row[row] - 1;
    Pack<> values = choice < 0 ? Pack<>{} : load(tokens, choice / static_cast<Token>(top_k), col);
    const float weight = choice < 0 || weights.empty() ? 1 : weights[choice];
    for (int i = 0; i < pack_size; ++i) values[i] *= weight;
    store(rows, row, col, values);
  }
};

template <class T>
struct SumRows {
  static constexpr Index bytes_per_element = 16;  // With six choices a token.

  Matrix<T> tokens;
  Matrix<const T> rows;
  Matrix<const T> addend;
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

/// Runs a kernel on packs, and sets each row's sum of what it returns.
template <class F>
struct SumAlongRows {
  static constexpr Index bytes_per_element = 12;  // Of a gated activation's backward kernel.

  F f;
  Index cols;
  DeviceView<float> sums;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index row) const {
    float sum = 0;
    for (Index col = team.rank() * pack_size; col < cols; col += team.size() * pack_size) sum += f(row, col);
    sum = team.sum(sum);
    if (team.rank() == 0) sums[row] = sum;
  }
};

/// Adds each row's inner product.
template <class T>
struct AddRowProducts {
  DeviceView<float> sums;
  Matrix<const T> a;
  Matrix<const T> b;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index row) const {
    float sum = 0;
    for (Index col = team.rank() * pack_size; col < a.cols; col += team.size() * pack_size)
      sum += total(product(load(a, row, col), load(b, row, col)));
    sum = team.sum(sum);
    if (team.rank() == 0) sums[row] += sum;
  }
};

/// Consecutive rows of one segment's experts.
struct RowBatch {
  struct Share {
    Index expert;
    Index first;  ///< It counts from the start of the batch.
    Index count;

    template <class T>
    Matrix<T> operator()(Matrix<T> batch) const {
      return batch.slice_rows(first, count);
    }
  };

  Index segment;  ///< Counted from 0.
  Index first;
  Index count = 0;
  std::vector<Share> shares{};

  template <class T>
  Matrix<T> operator()(Matrix<T> all) const {
    return all.slice_rows(first, count);
  }
};

class Dispatch {
 public:
  static constexpr Index most_sorted = 2 * MiB;  // What a stream sorts at once.

  /// Its tables stay in `scratch`. It waits for the stream, since products take their sizes from the host.
  template <class Stream>
  Dispatch(Stream& stream, Scratch& scratch, Matrix<const Token> choices, Index experts,
           Index piece_size = most_sorted)
      : starts_(static_cast<std::size_t>(experts) + 1),
        row_of_choice_(scratch.matrix<Token>(choices.rows, choices.cols)),
        choice_of_row_(scratch.vector<Token>(most_rows(choices, experts))) {
    require(capacity() <= std::numeric_limits<Token>::max(), "a wave of ", choices.rows,
            " tokens makes 2^31 choices of experts or more; use more waves");
    Scratch rest = scratch;
    const auto all = choices.flat();
    const auto sorted = rest.vector<Token>(all.size);
    const auto order = rest.vector<Token>(all.size);
    const auto starts = rest.matrix<Token>(ceil_div(all.size, piece_size), experts + 1);
    const auto padded = rest.vector<Token>(experts + 1);
    for (Index piece = 0; piece < starts.rows; ++piece) {
      const Index at = piece * piece_size;
      const Index size = std::min(piece_size, all.size - at);
      stream.sort(all.slice(at, size), sorted.slice(at, size), order.slice(at, size));
      stream.for_each(starts.cols, FindStarts{starts.slice_rows(piece, 1).flat(), sorted.slice(at, size)});
    }
    stream.for_each(1, PadStarts{padded, starts, unit(choices, experts)});
    zero(stream, choice_of_row_);
    stream.for_each(all.size,
                    PlaceChoices{row_of_choice_.flat(), choice_of_row_, sorted, order, starts, piece_size});
    if constexpr (requires { stream.read_back(view_of(starts_), padded); }) {
      stream.read_back(view_of(starts_), padded);
    } else if constexpr (requires { stream.synchronize(); }) {
      copy(stream, view_of(starts_), padded);
      stream.synchronize();
    } else {  // A dry run gets the choice that needs the most scratch: the same for all tokens.
      for (Index expert = 0; expert <= experts; ++expert)
        view_of(starts_)[expert] = static_cast<Token>(std::min(expert, choices.cols) *
                                                      round_up(choices.rows, unit(choices, experts)));
    }
  }

  /// The rows that it may need, however the tokens choose.
  [[nodiscard]] Index capacity() const { return choice_of_row_.size; }
  [[nodiscard]] Matrix<const Token> row_of_choice() const { return row_of_choice_; }

  /// All rows in use, in batches of `most` or fewer. Only an expert that has more than that is divided.
  [[nodiscard]] std::vector<RowBatch> batches(Index most, Index experts_per_segment) const {
    std::vector<RowBatch> all;
    const auto starts = view_of(starts_);
    for (Index expert = 0; expert + 1 < starts.size; ++expert) {
      for (Index first = starts[expert]; first < starts[expert + 1]; first += most) {
        const Index rows = std::min<Index>(most, starts[expert + 1] - first);
        const Index segment = expert / experts_per_segment;
        if (all.empty() || all.back().segment != segment || all.back().count + rows > most)
          all.push_back({segment, first});
        all.back().shares.push_back({expert, all.back().count, rows});
        all.back().count += rows;
      }
    }
    return all;
  }

  /// Each of a batch's rows becomes its token's, times its choice's weight if there are any.
  template <class Stream, class T>
  void gather(Stream& stream, const RowBatch& batch, Matrix<T> rows, ConstMatrix<T> tokens,
              Matrix<const float> weights = {}) const {
    for_each_pack(stream, rows.rows, rows.cols,
                  GatherRows<T>{rows, tokens, choice_of_row_.slice(batch.first, batch.count), weights.flat(),
                                row_of_choice_.cols});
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
    const Index mean = choices.rows * choices.cols / experts;
    return mean >= 1024 ? 128 : mean >= 256 ? 64 : mean >= 32 ? 8 : 1;
  }
  static Index most_rows(Matrix<const Token> choices, Index experts) {
    return choices.rows * choices.cols + experts * (unit(choices, experts) - 1);
  }

  std::vector<Token> starts_;  // Of each expert's rows, and then their end.
  Matrix<Token> row_of_choice_;
  DeviceView<Token> choice_of_row_;  // Counted from 1. A row that only pads has 0.
};

}  // namespace megatrain::detail
