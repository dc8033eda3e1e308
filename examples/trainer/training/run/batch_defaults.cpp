#include "training/run/batch_defaults.hpp"

#include <algorithm>
#include <limits>
#include <optional>
#include <string>

#include "training/data/objectives.hpp"

namespace command {
namespace {

BatchSpec usual_batch(const ModelOptions& model, const ModelShape& shape) {
  if (is_tiny_preset(model)) return {.seq_len = 128, .batch_size = 8};
  if (model.preset == "gpt2") return {.seq_len = 1024, .batch_size = 16};
  if (!model.preset.empty()) return {.seq_len = 2048, .batch_size = 32};
  // A large model needs many tokens in a step to hide its transfers and updates.
  const bool is_large = shape.parameters >= 1'000'000'000;
  return {.seq_len = std::min<Index>(is_large ? 2048 : 1024, shape.longest_sequence()),
          .batch_size = is_large ? 16 : 8};
}

/// Gives what was not typed the value that it had in the `stored` run.
BatchOptions with_stored_values(BatchOptions batch, const StoredRun& stored) {
  if (!batch.seq_len) batch.seq_len = stored.integer("--seq-len");
  if (!batch.batch_size) batch.batch_size = stored.integer("--batch-size");
  const auto tail = stored.notes.find("--keep-tail");
  if (tail != stored.notes.end() && tail->second == "on") batch.keep_tail = true;
  return batch;
}

}  // namespace

BatchRules batch_rules(const Options& options, const ModelSource& model, const ObjectiveOptions& objective) {
  const RecordKind records = traits_of(objective).records;
  const Index ranks = count_ranks(options.machine);
  // KTO estimates its KL divergence from the step's samples, and one prompt alone often has equal rewards.
  const bool needs_several = records == RecordKind::labelled || records == RecordKind::prompts;
  return {.model = &model,
          .usual = usual_batch(options.model, model.shape()),
          .ranks = ranks,
          .records = records,
          .sequences_per_record = records == RecordKind::pairs ? 2 : answers_per_prompt(objective),
          .least_batch_size = std::max<Index>(ranks, needs_several ? 4 : 1),
          .chooses_seq_len = !options.batch.seq_len,
          .chooses_batch_size = !options.batch.batch_size};
}

bool is_tiny_preset(const ModelOptions& model) {
  return model.preset == "tiny" || model.preset == "tiny-moe";
}

BatchSpec initial_batch(const BatchOptions& typed, const BatchRules& rules, Listener& listener) {
  const StoredRun* resumed = rules.model->request().resumed.get();
  const BatchOptions known = resumed != nullptr ? with_stored_values(typed, *resumed) : typed;
  const Index seq_len = known.seq_len.value_or(rules.usual.seq_len);
  const Index batch_size =
      known.batch_size.value_or(batch_size_at(seq_len, rules.usual, rules.least_batch_size));
  // In a new run, only a length that the user has asked for may leave the tail of a text unused.
  const bool keeps_tail = known.keep_tail || (resumed == nullptr && rules.chooses_seq_len);

  const BatchSpec batch{.seq_len = seq_len,
                        .batch_size = batch_size,
                        .keeps_tail = keeps_tail,
                        .sequences = batch_size * rules.sequences_per_record};
  check_batch(batch, rules, listener);
  return batch;
}

Index batch_size_at(Index seq_len, const BatchSpec& other, Index least) {
  const Index nearest = (other.seq_len * other.batch_size + seq_len / 2) / seq_len;
  return std::max(std::min(nearest, other.batch_size), least);
}

void check_batch(const BatchSpec& batch, const BatchRules& rules, Listener& listener) {
  const Index sequences = batch.batch_size * rules.sequences_per_record;
  if (sequences > std::numeric_limits<megatrain::Token>::max() / batch.seq_len) {
    throw UsageError(text("a step of ", counted(sequences, "sequence"), " of ", grouped(batch.seq_len),
                          " tokens is more than 2^31 - 1; lower --batch-size or --seq-len"));
  }

  const ModelSource& model = *rules.model;
  const ModelShape& shape = model.shape();
  if (shape.index_top_k > 0 && batch.seq_len > shape.index_top_k) {
    throw UsageError(
        text("--seq-len ", batch.seq_len, " is more than the index_topk of ", model.name(),
             ", beyond which its attention is sparse, and that is not implemented; give --seq-len ",
             shape.index_top_k, " or less"));
  }
  if (batch.seq_len <= shape.positions) return;
  const std::string excess = text("--seq-len ", batch.seq_len, " is more than the ", shape.positions,
                                  " positions of ", model.name());
  if (shape.learns_positions) throw UsageError(excess + "; lower it");
  if (!model.pretrained()) return;
  std::string remedy;
  if (shape.yarn_base > 0)
    remedy = text("; --yarn ", (batch.seq_len + shape.yarn_base - 1) / shape.yarn_base, " stretches them");
  listener.on_warning(excess + ", so the loss may start high" + remedy);
}

Options with_batch(Options options, const BatchSpec& batch) {
  options.batch = {.seq_len = batch.seq_len, .batch_size = batch.batch_size, .keep_tail = batch.keeps_tail};
  return options;
}

}  // namespace command
