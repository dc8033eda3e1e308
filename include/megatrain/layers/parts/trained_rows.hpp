// How an embedding and a head use trained token rows: see `Tuning::token_rows`. Each first does its usual
// work with the frozen table, and then corrects the few results that belong to trained rows. Without such
// rows, nothing here queues work or takes scratch memory.
#pragma once

#include <optional>

#include "megatrain/layers/pass.hpp"
#include "megatrain/ops/linear.hpp"
#include "megatrain/ops/lookup.hpp"
#include "megatrain/ops/trained_rows.hpp"

namespace megatrain::detail {

/// Returns each token's place among the `ids`, as `FindIds` gives it. The result lies in `scratch`.
template <class Stream>
DeviceView<const Token> places_among(Stream& stream, Scratch& scratch, DeviceView<const Token> tokens,
                                     HostView<const Token> ids, std::optional<Token> left_out = {}) {
  const auto places = scratch.vector<Token>(tokens.size);
  const auto device_ids = ids_on_device(stream, scratch, ids);
  stream.for_each(tokens.size, FindIds{places, tokens, device_ids, left_out.value_or(-1)});
  return places;
}

/// Overwrites the output of the tokens that have trained rows. It follows the lookup in the table.
template <class Stream, class T>
void look_up_trained_rows(EmbedPass<Stream, T> pass, float scale) {
  const TrainedRows<const T>& rows = pass.trained_rows;
  if (rows.empty()) return;
  const auto places = places_among(pass.stream, pass.scratch, pass.tokens, rows.ids);
  for_each_pack(pass.stream, pass.output.rows, pass.output.cols,
                ReplaceRows<T>{pass.output, rows.values, places, scale});
}

/// Adds to the trained rows' gradient. As in PEFT, looking up the padding token gives its row none.
template <class Stream, class T>
void look_up_trained_rows_backward(EmbedBackwardPass<Stream, T> pass, std::optional<Token> padding_token,
                                   float scale) {
  const TrainedRows<float>& grad = pass.trained_rows_grad;
  if (grad.empty()) return;
  const auto places = places_among(pass.stream, pass.scratch, pass.tokens, grad.ids, padding_token);
  const FrozenRow all_other_tokens{places, static_cast<Token>(grad.ids.size)};
  lookup_backward(pass.stream, pass.scratch, grad.values, pass.output_grad, places, all_other_tokens, scale);
}

/// Overwrites the logits of the tokens that have trained rows. It follows the multiplication with the table.
template <class Stream, class T, class Logit>
void project_on_trained_rows(Stream& stream, Scratch scratch, Matrix<Logit> logits, ConstMatrix<T> hidden,
                             const TrainedRows<const T>& rows) {
  if (rows.empty()) return;
  const auto ids = ids_on_device(stream, scratch, rows.ids);
  const auto own = scratch.aligned_matrix<Logit>(logits.rows, ids.size);
  linear(stream, own, hidden, rows.values);
  stream.for_each(own.rows * own.cols, PutColumns<Logit>{logits, own, ids});
}

/// Moves the columns of the trained rows out of `logits_grad`, and leaves zeros. It comes before the table's
/// backward pass, so that the replaced rows of the table add nothing to it. The result lies in `scratch`.
template <class Stream, class T>
Matrix<const T> take_trained_columns(Stream& stream, Scratch& scratch, Matrix<T> logits_grad,
                                     const TrainedRows<const T>& rows) {
  const auto ids = ids_on_device(stream, scratch, rows.ids);
  const auto own = scratch.aligned_matrix<T>(logits_grad.rows, ids.size);
  stream.for_each(own.rows * own.cols, TakeColumns<T>{own, logits_grad, ids});
  return own;
}

}  // namespace megatrain::detail
