// Embedding lookup: y[t] = scale table[ids[t]]. Backward adds each token's gradient to its row. Tokens are
// sorted by row first, so that one thread sums each row in a fixed order, with no atomics.
#pragma once

#include <type_traits>

#include "megatrain/core/pack.hpp"
#include "megatrain/core/scratch.hpp"

namespace megatrain {

/// Denies a gradient to the row that is looked up wherever `tokens` holds `token`.
struct FrozenRow {
  DeviceView<const Token> tokens{};
  Token token = 0;
};

namespace detail {

template <class T>
struct Lookup {
  Matrix<T> y;
  Matrix<const T> table;
  Matrix<const T> addend;
  DeviceView<const Token> ids;
  float scale;

  MEGATRAIN_HOST_DEVICE void operator()(Index token, Index col) const {
    Pack<> values = load(table, ids[token], col);
    const Pack<> extra = load_or_zero(addend, token, col);
    for (int i = 0; i < pack_size; ++i) values[i] = scale * values[i] + extra[i];
    store(y, token, col, values);
  }
};

template <class T>
struct AddToRows {
  Matrix<float> table_grad;
  Matrix<const T> y_grad;
  DeviceView<const Token> sorted_ids;
  DeviceView<const Token> tokens;
  FrozenRow frozen;
  float scale;

  MEGATRAIN_HOST_DEVICE void operator()(Index first, Index col) const {
    const Token id = sorted_ids[first];
    if (first > 0 && sorted_ids[first - 1] == id) return;
    if (!frozen.tokens.empty() && frozen.tokens[tokens[first]] == frozen.token) return;
    Pack<> sum = load(table_grad, id, col);
    for (Index at = first; at < sorted_ids.size && sorted_ids[at] == id; ++at) {
      const Pack<> values = load(y_grad, tokens[at], col);
      for (int i = 0; i < pack_size; ++i) sum[i] += scale * values[i];
    }
    store(table_grad, id, col, sum);
  }
};

}  // namespace detail

/// Every id must be a row of the table. `addend`, if present, is added to the result.
template <class Stream, class T>
void lookup(Stream& stream, Matrix<T> y, ConstMatrix<T> table, DeviceView<const Token> ids,
            ConstMatrix<T> addend = {}, float scale = 1) {
  for_each_pack(stream, y.rows, y.cols, detail::Lookup<T>{y, table, addend, ids, scale});
}

/// A frozen table has no gradient, and then nothing is done.
template <class Stream, class T>
void lookup_backward(Stream& stream, Scratch scratch, Matrix<float> table_grad, Matrix<T> y_grad,
                     DeviceView<const Token> ids, FrozenRow frozen = {}, float scale = 1) {
  if (table_grad.empty()) return;
  const auto sorted_ids = scratch.vector<Token>(ids.size);
  const auto tokens = scratch.vector<Token>(ids.size);
  stream.sort(ids, sorted_ids, tokens);
  for_each_pack(
      stream, y_grad.rows, y_grad.cols,
      detail::AddToRows<std::remove_const_t<T>>{table_grad, y_grad, sorted_ids, tokens, frozen, scale});
}

}  // namespace megatrain
