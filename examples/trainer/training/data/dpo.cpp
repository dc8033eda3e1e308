// --objective dpo: direct preference optimisation, on pairs of a chosen and a rejected answer.
//
// The loss compares the model with a reference model, which is the model as it was before step 1. All that it
// needs of that model is two log-probabilities for each pair. They are computed before training, so no second
// model is ever in memory.
#include "megatrain/objectives/dpo.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <utility>

#include "megatrain/io/data/pair_dataset.hpp"
#include "training/data/objectives.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

using megatrain::PairBatch;
using megatrain::view_of;

/// Returns the number of targets in each sample of a batch.
std::vector<Index> targets_by_sample(const megatrain::Batch& batch) {
  std::vector<Index> targets;
  for (std::size_t token = 0; token < batch.targets.size(); ++token) {
    const bool starts_sample = batch.positions[token] == 0;
    if (starts_sample) targets.push_back(0);
    if (batch.targets[token] != megatrain::no_target) ++targets.back();
  }
  return targets;
}

/// Adds the pairs of one batch to `rewards`, given the model's log-probability of each sample.
void add_rewards(Rewards& rewards, const megatrain::Dpo& dpo, const std::vector<double>& log_probabilities) {
  const auto pairs = static_cast<double>(dpo.pairs.size());
  rewards.pairs += pairs;
  rewards.loss += dpo(log_probabilities).loss * pairs;
  for (const megatrain::Dpo::Pair& pair : dpo.pairs) {
    const double margin = dpo.margin(pair, log_probabilities);
    rewards.margin += margin;
    if (margin > 0) ++rewards.wins;
  }
}

class DpoData final : public Data {
 public:
  DpoData(const DataSource& source, double beta)
      : Data(source),
        dataset_(source.files, source.options),
        beta_(beta),
        reference_(static_cast<std::size_t>(2 * dataset_.summary().rows), NAN) {}

  [[nodiscard]] const megatrain::DatasetOptions& options() const override { return dataset_.options(); }
  [[nodiscard]] const megatrain::DatasetSummary& summary() const override { return dataset_.summary(); }

  [[nodiscard]] std::vector<std::string> describe() const override {
    const megatrain::DatasetSummary& counts = summary();
    const Index unusable = counts.dropped - counts.dropped_for_length;
    const std::string why_dropped =
        unusable > 0 ? text(", ", grouped(unusable), " of them for equal sides or an empty one") : "";
    std::vector<std::string> lines;
    lines.push_back(text(counted(counts.tokens, "token"), " in ", counted(counts.rows, "pair"), "; ",
                         counted(counts.targets, "target")));
    lines.push_back(
        text(grouped(counts.truncated), " truncated, ", grouped(counts.dropped), " dropped", why_dropped));
    if (counts.excluded_samples > 0) {
      lines.push_back(counted(counts.excluded_samples, "pair") +
                      " taken out, whose prompts the held-out data has too");
    }
    return lines;
  }

  [[nodiscard]] std::vector<megatrain::Token> first_tokens() const override {
    return dataset_.evaluation_batch(0).batch.tokens;
  }

  [[nodiscard]] Index most_sequences(Index steps) const override { return dataset_.most_rows(steps); }

  [[nodiscard]] megatrain::BatchMakeup makeup() const override {
    const auto tokens = static_cast<double>(summary().tokens);
    const auto samples = static_cast<double>(2 * summary().rows);
    return {.target_share = static_cast<double>(summary().targets) / tokens,
            .sample_length = tokens / samples};
  }

  [[nodiscard]] Step step(Index number, Engine& /*engine*/) override {
    return
        [this, pairs = load_batch(number)](Engine& engine, double learning_rate, Figures& figures) mutable {
          const megatrain::Dpo dpo = objective_of(pairs);
          megatrain::StepResult result = engine.run(
              calls::Step{.batch = std::move(pairs.batch), .learning_rate = learning_rate, .objective = dpo});
          Rewards rewards;
          add_rewards(rewards, dpo, result.log_probabilities);
          figures = rewards.figures();
          return result;
        };
  }

  Scores evaluate(Engine& engine, const BatchLoop& loop) const override {
    Rewards rewards;
    loop.run("evaluating", dataset_.evaluation_batches(), [&](Index number) {
      const PairBatch pairs = load_evaluation_batch(number);
      add_rewards(rewards, objective_of(pairs), engine.run(calls::ScoreSamples{pairs.batch}));
    });
    return {.loss = rewards.loss / rewards.pairs, .targets = summary().targets, .others = rewards.figures()};
  }

  Tally tally(Engine& engine, const BatchLoop& loop) const override {
    Tally sums = tally_of_cuts(summary());
    const bool has_reference = count_unscored_pairs() == 0;
    loop.run("evaluating", dataset_.evaluation_batches(), [&](Index number) {
      const PairBatch pairs = load_evaluation_batch(number);
      const std::vector<double> log_probabilities = engine.run(calls::ScoreSamples{pairs.batch});
      const std::vector<Index> targets = targets_by_sample(pairs.batch);
      for (const PairBatch::Pair& pair : pairs.pairs) {
        const double chosen = view_of(log_probabilities)[pair.chosen];
        const double rejected = view_of(log_probabilities)[pair.rejected];
        sums.loss_sum -= chosen;
        sums.targets += view_of(targets)[pair.chosen];
        ++sums.pairs;
        if (chosen > rejected) ++sums.likelier_chosen;
      }
      if (has_reference) add_rewards(sums.rewards, objective_of(pairs), log_probabilities);
    });
    return sums;
  }

  [[nodiscard]] std::vector<double> reference() const override { return reference_; }
  void restore_reference(const std::vector<double>& values) override {
    if (values.size() == reference_.size()) reference_ = values;
  }

  /// Each pair is scored in the first batch that has it, with the same neighbours as in the step. So the
  /// first step finds the reference's values bit for bit, and a short run scores only the pairs that it uses.
  void complete_reference(Index steps, const StartingModel& starting_model, const BatchLoop& loop) override {
    const bool is_for_training = steps > 0;
    Index unscored = count_unscored_pairs();
    const auto score_batch = [&](Index number) {  // These numbers count from 0, and those of steps from 1.
      if (unscored == 0) return;
      const PairBatch pairs = is_for_training ? load_batch(number + 1) : load_evaluation_batch(number);
      unscored -= score_new_pairs(pairs, starting_model);
    };

    // The first epoch has all pairs, unless files are mixed by weight. Then a few may first come in later
    // steps.
    const Index first_batches =
        is_for_training ? std::min(steps, dataset_.steps_for_epochs(1)) : dataset_.evaluation_batches();
    loop.run("the reference scores", first_batches, score_batch);
    for (Index number = first_batches; number < steps && unscored > 0; ++number) score_batch(number);
  }

 private:
  [[nodiscard]] std::uint64_t whole_fingerprint() const override { return dataset_.fingerprint(); }
  [[nodiscard]] std::uint64_t sampled_fingerprint() const override { return dataset_.sampled_fingerprint(); }

  // These two return a batch with its pixels, and have those of the next one decoded meanwhile.

  [[nodiscard]] PairBatch load_batch(Index step) const {
    PairBatch pairs = dataset_.batch(step);
    if (has_images())
      pairs.batch.images = image_loader().load(dataset_.pictures(step), dataset_.pictures(step + 1));
    return pairs;
  }

  [[nodiscard]] PairBatch load_evaluation_batch(Index index) const {
    PairBatch pairs = dataset_.evaluation_batch(index);
    if (!has_images()) return pairs;
    const Index next = (index + 1) % dataset_.evaluation_batches();
    pairs.batch.images =
        image_loader().load(dataset_.evaluation_pictures(index), dataset_.evaluation_pictures(next));
    return pairs;
  }

  [[nodiscard]] Index count_unscored_pairs() const {
    const Index unknown_values =
        std::ranges::count_if(reference_, [](double value) { return std::isnan(value); });
    return (unknown_values + 1) / 2;
  }

  /// Adds the batch's unscored pairs to the reference, and returns their number. Without any, it runs no
  /// model.
  Index score_new_pairs(const PairBatch& pairs, const StartingModel& starting_model) {
    const auto reference = view_of(reference_);
    std::vector<double> log_probabilities;
    Index scored = 0;
    for (const auto& [number, chosen, rejected] : pairs.pairs) {
      if (!std::isnan(reference[2 * number])) continue;
      if (log_probabilities.empty())
        log_probabilities = starting_model().run(calls::ScoreSamples{pairs.batch});
      reference[2 * number] = view_of(log_probabilities)[chosen];
      reference[2 * number + 1] = view_of(log_probabilities)[rejected];
      if (!std::isfinite(reference[2 * number] + reference[2 * number + 1]))
        throw megatrain::NumericError(
            "the starting model's log-probabilities are not finite; check its weights");
      ++scored;
    }
    return scored;
  }

  [[nodiscard]] megatrain::Dpo objective_of(const PairBatch& pairs) const {
    const auto reference = view_of(reference_);
    megatrain::Dpo dpo{.beta = beta_};
    for (const auto& [number, chosen, rejected] : pairs.pairs) {
      dpo.pairs.push_back({.chosen = chosen,
                           .rejected = rejected,
                           .reference_chosen = reference[2 * number],
                           .reference_rejected = reference[2 * number + 1]});
    }
    return dpo;
  }

  megatrain::PairDataset dataset_;
  double beta_;
  /// Pair n has the log-probability of its chosen answer at 2n, and that of its rejected one at 2n + 1.
  std::vector<double> reference_;
};

}  // namespace

std::unique_ptr<Data> open_for_dpo(const DataSource& source, const ObjectiveOptions& options) {
  return std::make_unique<DpoData>(source, options.dpo_beta);
}

}  // namespace command
