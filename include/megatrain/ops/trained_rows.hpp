// The kernels by which a few trained rows stand in for those of a frozen token table. Row j of the trained
// rows replaces row ids[j] of the table, so in a head it makes column ids[j] of the logits.
#pragma once

#include <algorithm>

#include "megatrain/core/pack.hpp"
#include "megatrain/core/scratch.hpp"

namespace megatrain::detail {

/// Carries ids to the device as a kernel's argument.
struct WriteIds {
  static constexpr int capacity = 256;

  DeviceView<Token> to;
  Pack<Token, capacity> ids;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const { to[i] = ids[static_cast<int>(i)]; }
};

/// Gives a copy of the ids that stays in `scratch`. It uses kernels, because a real copy would wait on the
/// link behind the weights of the next layers.
template <class Stream>
DeviceView<const Token> ids_on_device(Stream& stream, Scratch& scratch, HostView<const Token> ids) {
  const auto all = scratch.vector<Token>(ids.size);
  for (Index first = 0; first < ids.size; first += WriteIds::capacity) {
    WriteIds write{.to = all.slice(first, lesser<Index>(WriteIds::capacity, ids.size - first)), .ids = {}};
    std::copy_n(&ids[first], write.to.size, write.ids.lanes);
    stream.for_each(write.to.size, write);
  }
  return all;
}

/// Sets each token's place among the `ids`. A token that is not among them, or that is `left_out`, gets the
/// number of ids. The search costs far less than the head's product for the same token.
struct FindIds {
  DeviceView<Token> places;
  DeviceView<const Token> tokens;
  DeviceView<const Token> ids;
  Token left_out;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const {
    const Token token = tokens[i];
    Index place = token == left_out ? ids.size : 0;
    while (place < ids.size && ids[place] != token) ++place;
    places[i] = static_cast<Token>(place);
  }
};

/// y[t] = scale rows[places[t]], for the tokens whose place is among the rows.
template <class T>
struct ReplaceRows {
  Matrix<T> y;
  Matrix<const T> rows;
  DeviceView<const Token> places;
  float scale;

  MEGATRAIN_HOST_DEVICE void operator()(Index token, Index col) const {
    if (places[token] < rows.rows) store(y, token, col, scaled(load(rows, places[token], col), scale));
  }
};

/// Copies column j of `narrow` to column ids[j] of `wide`.
template <class T>
struct PutColumns {
  static constexpr Index bytes_per_element = 1;

  Matrix<T> wide;
  Matrix<const T> narrow;
  DeviceView<const Token> ids;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const {
    const Index row = i / ids.size;
    const Index col = i % ids.size;
    wide(row, ids[col]) = narrow(row, col);
  }
};

/// Moves column ids[j] of `wide` to column j of `narrow`, and leaves zeros behind.
template <class T>
struct TakeColumns {
  static constexpr Index bytes_per_element = 1;

  Matrix<T> narrow;
  Matrix<T> wide;
  DeviceView<const Token> ids;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const {
    const Index row = i / ids.size;
    const Index col = i % ids.size;
    narrow(row, col) = wide(row, ids[col]);
    wide(row, ids[col]) = T(0.0F);
  }
};

}  // namespace megatrain::detail
