#include "training/run/batch_fitting.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "training/data/objectives.hpp"
#include "training/run/defaults.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

constexpr Index usual_steps_per_epoch = 50;
/// Documents are not cut into shorter sequences than this, however short they are.
constexpr Index shortest_text_sequence = 128;

Index divide_up(Index dividend, Index divisor) { return (dividend + divisor - 1) / divisor; }

/// Kernels prefer round sizes. This adds at most an eighth, and at most 63.
Index rounded_length(Index length) {
  const auto power_of_two = static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(length)));
  const Index multiple = std::clamp<Index>(power_of_two / 8, 1, 64);
  return divide_up(length, multiple) * multiple;
}

Index longest_sample(const LengthsOfData& lengths) {
  return std::max(lengths.training.longest_sample, lengths.held_out.longest_sample);
}

/// The length that holds the longest sample, within the model's positions.
Index length_for_samples(const LengthsOfData& lengths, const ModelSource& model) {
  const Index needed = longest_sample(lengths);
  const Shape& shape = model.shape();
  if (needed <= shape.positions) return std::min(rounded_length(needed), shape.positions);
  std::string ways = text("--seq-len ", shape.positions, " cuts the long samples to fit");
  if (shape.yarn_base > 0)
    ways += text("; --yarn ", divide_up(needed, shape.yarn_base), " stretches the positions");
  if (!shape.learns_positions) ways += text("; --seq-len ", needed, " goes beyond the positions as they are");
  const bool in_eval_data = lengths.training.longest_sample < needed && lengths.training.longest_sample > 0;
  throw UsageError(text("the longest sample", in_eval_data ? " of --eval-data" : "", " has ", needed + 1,
                        " tokens, and ", model.name(), " has only ", shape.positions,
                        " positions. Shorten or remove such samples, or choose: ", ways));
}

/// The length of a sequence of text is the context of its tokens, so it changes their loss. Training text
/// keeps room for its longest document. Held-out text keeps the usual length, so that `eval` gives the run's
/// loss.
Index length_for_text(const LengthsOfData& lengths, Index usual) {
  const megatrain::DataLengths& training = lengths.training;
  const Index for_training =
      std::min(std::max(training.longest_document, shortest_text_sequence), training.stream_tokens - 1);
  return std::clamp<Index>(std::max(for_training, lengths.held_out.stream_tokens - 1), 1, usual);
}

/// An evaluation needs no more than one step. Nor does a tiny preset that goes over its text again and again.
Index wanted_steps_per_epoch(const Options& options, const LengthsOfData& lengths) {
  const bool repeats_text = is_tiny(options) && !options.epochs && lengths.training.longest_sample == 0;
  return options.verb == Verb::eval || repeats_text ? 1 : usual_steps_per_epoch;
}

/// The length at which a step of the batch has `step_tokens`, if that is below the present one.
Index shrunk_length(const Options& options, const ModelSource& model, const LengthsOfData& lengths,
                    Index step_tokens) {
  const Index length = *options.seq_len;
  Index rows = *options.batch_size;
  if (options.chooses_batch_size) {
    // Text gives up rows first. Samples lose nothing by a shorter length, so it takes up the remainder.
    const Index filled =
        lengths.training.stream_tokens > 0 ? step_tokens / length : divide_up(step_tokens, length);
    rows = std::min(rows, std::max(filled, count_ranks(options)));
  }
  const Index shortest = std::max(length_for_samples(lengths, model),
                                  length_for_text(lengths, usual_batch(options, model.shape()).seq_len));
  return std::min(length, std::max(shortest, rounded_length(divide_up(step_tokens, rows))));
}

/// The batch size whose steps in an epoch of `rows` come nearest to `steps`, by their ratio.
Index batch_size_for(Index rows, Index steps) {
  const Index fewer = rows / steps;
  const double exact = static_cast<double>(rows) / static_cast<double>(steps);
  const bool rounds_up = exact * exact > static_cast<double>(fewer) * static_cast<double>(fewer + 1);
  return rounds_up ? fewer + 1 : fewer;
}

}  // namespace

void lengthen_batch(Options& options, const ModelSource& model, const LengthsOfData& lengths) {
  const BatchShape before{.seq_len = *options.seq_len, .batch_size = *options.batch_size};
  if (longest_sample(lengths) <= std::min(before.seq_len, model.shape().positions)) return;
  options.seq_len = length_for_samples(lengths, model);
  if (options.chooses_batch_size) options.batch_size = batch_size_at(*options.seq_len, before, options);
  check_batch_shape(options, model);
}

void fit_batch(Options& options, const ModelSource& model, const LengthsOfData& lengths,
               const std::function<SizeOfData()>& open) {
  const bool takes_pairs = chosen_objective(options).takes_pairs;
  if (options.chooses_seq_len) {
    lengthen_batch(options, model, lengths);
    // A step's pairs are packed into as many rows as they need, so longer rows would only hold more padding.
    if (takes_pairs) options.seq_len = std::max<Index>(length_for_samples(lengths, model), 1);
  }
  SizeOfData size = open();

  const Index steps = wanted_steps_per_epoch(options, lengths);
  if (options.chooses_seq_len && !takes_pairs) {
    const Index length = shrunk_length(options, model, lengths, divide_up(size.tokens, steps));
    if (length < *options.seq_len) {
      options.seq_len = length;
      size = open();
    }
  }
  const Index batch_size = std::max(batch_size_for(size.rows, steps), count_ranks(options));
  if (options.chooses_batch_size && batch_size < *options.batch_size) {
    options.batch_size = batch_size;
    open();
  }
}

}  // namespace command
