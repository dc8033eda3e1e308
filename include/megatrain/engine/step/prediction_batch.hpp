// A prediction as a batch. A trainer's buffers and kernels are sized for whole sequences, so the context is
// filled up to one.
#pragma once

#include <cstddef>
#include <numeric>
#include <vector>

#include "megatrain/core/batch.hpp"
#include "megatrain/engine/step/workload.hpp"

namespace megatrain::detail {

/// One sequence of `seq_len` tokens, without targets. `columns` have a row for each token of the context.
inline Batch prediction_batch(const std::vector<Token>& context, const Columns& columns,
                              const std::vector<Image>& images, Index seq_len) {
  require(!context.empty() && count(context) <= seq_len, "predict takes 1 to ", seq_len, " tokens, not ",
          context.size());
  check_columns(column_views(columns), count(context), {});
  // The batch's own checks refuse an image that only ends in the filler.
  for (const Image& image : images) {
    require(image.first_token < count(context), "an image starts at token ", image.first_token,
            ", but the context has only ", context.size());
  }

  const auto size = static_cast<std::size_t>(seq_len);
  Batch batch{.sequences = 1,
              .length = seq_len,
              .tokens = context,
              .targets = std::vector<Token>(size, no_target),
              .positions = std::vector<Token>(size)};
  batch.tokens.resize(size, context.back());
  // The filler is a sample of its own, because LongRoPE chooses its factors by a sample's length.
  const auto filler = batch.positions.begin() + count(context);
  std::iota(batch.positions.begin(), filler, 0);
  std::iota(filler, batch.positions.end(), 0);

  batch.images = images;
  batch.columns = columns;
  for (const ColumnView& column : column_views(columns)) {
    std::vector<std::byte>& bytes = batch.columns.find(column.name)->second.bytes;
    bytes.resize(static_cast<std::size_t>(seq_len * column.row_bytes()));
    copy_column_rows(view_of(bytes), column, 0);
  }
  return batch;
}

/// The columns that a prediction needs. Those that only the head declares are optional here, because the head
/// may read them for its loss alone, as it would a teacher's hidden states.
inline std::vector<Column> prediction_columns(const Workload& workload) {
  std::vector<Column> columns = workload.traits.back().columns;
  for (Column& column : columns) column.optional = true;
  for (std::size_t tile = 0; tile + 1 < workload.traits.size(); ++tile)
    merge_columns(columns, workload.traits[tile].columns);
  return columns;
}

}  // namespace megatrain::detail
