// Refuses a batch that a trainer cannot take. These checks run on the host before any work is queued, so a
// refused batch changes nothing.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <string_view>
#include <vector>

#include "megatrain/core/batch.hpp"
#include "megatrain/core/random.hpp"
#include "megatrain/core/ranks.hpp"
#include "megatrain/engine/step/image_checks.hpp"
#include "megatrain/engine/step/workload.hpp"

namespace megatrain::detail {

inline void check_batch_shape(const Batch& batch, const Workload& workload) {
  const Index seq_len = workload.options.seq_len;
  require(batch.length == seq_len && batch.sequences >= 1 && batch.sequences <= workload.global_batch_size,
          "the batch has ", batch.sequences, " sequences of ", batch.length,
          " tokens, but the trainer takes 1 to ", workload.global_batch_size, " of ", seq_len);
  const auto size = static_cast<std::size_t>(batch.sequences * batch.length);
  require(batch.tokens.size() == size && batch.targets.size() == size &&
              (batch.positions.empty() || batch.positions.size() == size),
          "a batch of ", size, " tokens has ", batch.tokens.size(), " tokens, ", batch.targets.size(),
          " targets and ", batch.positions.size(), " positions");
  require(batch.weights.empty() || batch.weights.size() == size, "a batch of ", size, " tokens has ",
          batch.weights.size(), " weights");
}

/// Checks the values of the batch's own inputs. What an added column may hold is its reader's business.
inline void check_batch_values(const Batch& batch, Index vocabulary) {
  for (const float weight : batch.weights)
    require(std::isfinite(weight), "a token's weight cannot be ", weight);
  for (std::size_t i = 0; i < batch.tokens.size(); ++i) {
    require(batch.tokens[i] >= 0 && batch.tokens[i] < vocabulary, "token ", batch.tokens[i], " at index ", i,
            " of the batch is outside the vocabulary of ", vocabulary);
    require(batch.targets[i] >= no_target && batch.targets[i] < vocabulary, "target ", batch.targets[i],
            " at index ", i, " of the batch is outside the vocabulary of ", vocabulary);
    if (batch.positions.empty() || batch.positions[i] == 0) continue;
    const bool starts_row = static_cast<Index>(i) % batch.length == 0;
    require(!starts_row && batch.positions[i] == batch.positions[i - 1] + 1, "position ", batch.positions[i],
            " at index ", i, " of the batch neither starts a sample nor continues one");
  }
}

/// `declared` has the columns that the layers will read from this batch.
inline void check_batch(const Batch& batch, const Workload& workload, const std::vector<Column>& declared) {
  check_batch_shape(batch, workload);
  check_batch_values(batch, workload.vocabulary());
  check_batch_images(batch, workload.tower, workload.image_limits());
  for (const ColumnView& input : built_in_columns(batch)) {
    require(!batch.columns.contains(input.name), "a column cannot be named '", input.name,
            "', because the batch has an input of that name");
  }
  const Index shard_tokens = ceil_div(batch.sequences, workload.groups.ranks()) * batch.length;
  check_columns(all_columns(batch), count(batch.tokens), declared, shard_tokens);
}

inline Index hash_of_bytes(HostView<const std::byte> bytes) {
  const std::string_view as_text(reinterpret_cast<const char*>(bytes.data),
                                 static_cast<std::size_t>(bytes.size));
  return static_cast<Index>(std::hash<std::string_view>{}(as_text));
}

inline Index hash_of_image(const Image& image) {
  const Index of_pixels = hash_of_bytes(view_of(image.pixels).as<const std::byte>());
  return static_cast<Index>(Random(0).fork(image.first_token).fork(image.width).fork(of_pixels).bits(0));
}

/// All ranks call it, and all throw unless their batches are the same. Ranks with different tokens would
/// select different rows of the table, and mix up each other's weights. Ranks that differ in any other column
/// would train on a loss that none of them asked for.
inline void require_same_batch(Ranks& ranks, const Batch& batch) {
  Random hash = Random(0).fork(batch.sequences);
  for (const ColumnView& column : all_columns(batch)) {
    hash = hash.fork(column.name).fork(static_cast<Index>(column.type)).fork(column.width);
    if (!column.is_shard) hash = hash.fork(hash_of_bytes(column.bytes));
  }
  for (const Image& image : batch.images) hash = hash.fork(hash_of_image(image));
  const auto hashes = ranks.exchange(std::vector{hash.bits(0)});
  require(std::count(hashes.begin(), hashes.end(), hashes.front()) == count(hashes),
          "the ranks were given different batches; give each the whole batch, of which it takes its share");
}

}  // namespace megatrain::detail
