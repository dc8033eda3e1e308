#include "training/run/batch_fitting.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace command {
namespace {

/// Documents are not cut into shorter sequences than this, however short they are.
constexpr Index shortest_text_sequence = 128;

Index divide_up(Index dividend, Index divisor) { return (dividend + divisor - 1) / divisor; }

/// Rounds a length up, since kernels prefer round sizes. This adds at most an eighth, and at most 63.
Index rounded_length(Index length) {
  const auto power_of_two = static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(length)));
  const Index multiple = std::clamp<Index>(power_of_two / 8, 1, 64);
  return divide_up(length, multiple) * multiple;
}

/// Returns the positions that the longest sample needs. Its last token is only a target, and needs none.
Index longest_sample(const LengthsOfData& lengths) {
  return std::max(lengths.training.longest_sample, lengths.held_out.longest_sample);
}

/// Returns a round length that holds the longest sample. Throws if the model has too few positions for that.
Index length_for_samples(const LengthsOfData& lengths, const ModelSource& model) {
  const Index needed = longest_sample(lengths);
  const ModelShape& shape = model.shape();
  const Index longest = shape.longest_sequence();
  if (needed <= longest) return std::min(rounded_length(needed), longest);

  const bool is_in_eval_data =
      lengths.training.longest_sample < needed && lengths.training.longest_sample > 0;
  const std::string excess =
      text("the longest sample", is_in_eval_data ? " of --eval-data" : "", " has ", needed + 1, " tokens");
  if (shape.index_top_k > 0 && needed > shape.index_top_k) {
    throw UsageError(
        text(excess, ", and the index_topk of ", model.name(), " is ", shape.index_top_k,
             ". Beyond that its attention is sparse, which is not implemented. Shorten or remove "
             "such samples, or choose --seq-len ",
             longest, ", which cuts them to fit"));
  }

  std::string ways = text("--seq-len ", shape.positions, " cuts the long samples to fit");
  if (shape.yarn_base > 0)
    ways += text("; --yarn ", divide_up(needed, shape.yarn_base), " stretches the positions");
  if (!shape.learns_positions) ways += text("; --seq-len ", needed, " goes beyond the positions as they are");
  throw UsageError(text(excess, ", and ", model.name(), " has only ", shape.positions,
                        " positions. Shorten or remove such samples, or choose: ", ways));
}

/// Returns the least length for plain text. A sequence is the context of its tokens, so its length changes
/// their loss. Training text keeps room for its longest document. Held-out text keeps the `usual` length, so
/// that a later evaluation gives the loss that the run has reported.
Index length_for_text(const LengthsOfData& lengths, Index usual) {
  const megatrain::DataLengths& training = lengths.training;
  const Index for_training =
      std::min(std::max(training.longest_document, shortest_text_sequence), training.stream_tokens - 1);
  const Index for_held_out = lengths.held_out.stream_tokens - 1;
  return std::clamp<Index>(std::max(for_training, for_held_out), 1, usual);
}

/// Returns the length at which a step has `step_tokens`, but never more than `batch` has, nor less than the
/// data needs.
Index shrunk_length(const BatchSpec& batch, const BatchRules& rules, const LengthsOfData& lengths,
                    Index step_tokens) {
  Index rows = batch.batch_size;
  if (rules.chooses_batch_size) {
    // Text gives up rows first. Samples lose nothing by a shorter length, so it takes up the remainder.
    const bool has_text = lengths.training.stream_tokens > 0;
    const Index filled_rows = has_text ? step_tokens / batch.seq_len : divide_up(step_tokens, batch.seq_len);
    rows = std::min(rows, std::max(filled_rows, rules.ranks));
  }
  const Index wanted = rounded_length(divide_up(step_tokens, rows));
  const Index shortest =
      std::max(length_for_samples(lengths, *rules.model), length_for_text(lengths, rules.usual.seq_len));
  return std::min(batch.seq_len, std::max(shortest, wanted));
}

/// Returns the batch size at which an epoch of `rows` comes nearest to `steps`, judged by their ratio.
Index batch_size_for(Index rows, Index steps) {
  const Index smaller = rows / steps;
  const double exact = static_cast<double>(rows) / static_cast<double>(steps);
  const bool is_above_geometric_mean =
      exact * exact > static_cast<double>(smaller) * static_cast<double>(smaller + 1);
  return is_above_geometric_mean ? smaller + 1 : smaller;
}

}  // namespace

BatchSpec lengthen_batch(BatchSpec batch, const BatchRules& rules, const LengthsOfData& lengths,
                         Listener& listener) {
  if (longest_sample(lengths) <= std::min(batch.seq_len, rules.model->shape().longest_sequence()))
    return batch;
  const Index seq_len = length_for_samples(lengths, *rules.model);
  if (rules.chooses_batch_size) batch.batch_size = batch_size_at(seq_len, batch, rules.least_batch_size);
  batch.seq_len = seq_len;
  check_batch(batch, rules, listener);
  return batch;
}

BatchSpec fit_batch(BatchSpec batch, const BatchRules& rules, const LengthsOfData& lengths,
                    Index steps_per_epoch, const std::function<SizeOfData(const BatchSpec&)>& open,
                    Listener& listener) {
  // 1. Make room for the longest sample.
  const bool counts_rows = rules.records == RecordKind::samples;
  if (rules.chooses_seq_len) batch = lengthen_batch(batch, rules, lengths, listener);
  if (rules.chooses_seq_len && !counts_rows) {
    // A step's records are packed into as many rows as they need, so longer rows would only hold more
    // padding.
    const Index wanted = std::min(rounded_length(lengths.wanted), rules.model->shape().longest_sequence());
    batch.seq_len = std::max<Index>({length_for_samples(lengths, *rules.model), wanted, 1});
  }
  SizeOfData size = open(batch);

  // 2. Shrink the step if an epoch would have too few of them: first its length, and then its rows.
  if (rules.chooses_seq_len && counts_rows) {
    const Index seq_len = shrunk_length(batch, rules, lengths, divide_up(size.tokens, steps_per_epoch));
    if (seq_len < batch.seq_len) {
      batch.seq_len = seq_len;
      size = open(batch);
    }
  }
  const Index batch_size = std::max(batch_size_for(size.rows, steps_per_epoch), rules.least_batch_size);
  if (rules.chooses_batch_size && batch_size < batch.batch_size) {
    batch.batch_size = batch_size;
    open(batch);
  }
  return batch;
}

}  // namespace command
