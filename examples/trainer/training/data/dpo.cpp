// --objective dpo. The reference is two log-probabilities for each pair, so no second model is ever in
// memory.
#include <algorithm>
#include <cmath>
#include <cstddef>

#include "cli/reports/progress.hpp"
#include "megatrain/io/data/pair_dataset.hpp"
#include "training/data/data.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

using megatrain::PairBatch;
using megatrain::view_of;

/// The number of targets in each sample of a batch.
std::vector<Index> targets_by_sample(const megatrain::Batch& batch) {
  std::vector<Index> targets;
  for (std::size_t i = 0; i < batch.targets.size(); ++i) {
    if (batch.positions[i] == 0) targets.push_back(0);
    if (batch.targets[i] != megatrain::no_target) ++targets.back();
  }
  return targets;
}

class DpoData final : public Data {
 public:
  DpoData(const std::vector<std::filesystem::path>& files, const megatrain::DatasetOptions& options,
          double beta)
      : set_(files, options), beta_(beta) {
    reference.assign(static_cast<std::size_t>(2 * set_.summary().rows), NAN);
  }

  [[nodiscard]] const megatrain::DatasetSummary& summary() const override { return set_.summary(); }
  [[nodiscard]] const megatrain::DatasetOptions& options() const override { return set_.options(); }
  [[nodiscard]] Index most_sequences(Index steps) const override { return set_.most_rows(steps); }
  [[nodiscard]] std::vector<megatrain::Token> first_tokens() const override {
    return set_.evaluation_batch(0).batch.tokens;
  }

  [[nodiscard]] megatrain::BatchMakeup makeup() const override {
    const auto tokens = static_cast<double>(summary().tokens);
    return {static_cast<double>(summary().targets) / tokens,
            tokens / static_cast<double>(2 * summary().rows)};
  }

  [[nodiscard]] std::string describe(std::string_view label) const override {
    const megatrain::DatasetSummary& s = summary();
    const Index unusable = s.dropped - s.dropped_for_length;
    std::string lines = field(label, text(counted(s.tokens, "token"), " in ", counted(s.rows, "pair"), "; ",
                                          counted(s.targets, "target")));
    lines += field(
        "",
        text(grouped(s.truncated), " truncated, ", grouped(s.dropped), " dropped",
             unusable > 0 ? text(", ", grouped(unusable), " of them for equal sides or an empty one") : ""));
    if (s.excluded_samples > 0)
      lines += field(
          "", counted(s.excluded_samples, "pair") + " taken out, whose prompts the held-out data has too");
    return lines;
  }

  [[nodiscard]] Step step(Index number) const override {
    return [this, pairs = set_.batch(number)](Engine& engine, double learning_rate, Figures& figures) {
      const megatrain::Dpo dpo = objective_of(pairs);
      megatrain::StepResult result = engine.step(pairs.batch, learning_rate, dpo);
      Rewards rewards;
      rewards.add(dpo, result.log_probabilities);
      figures = rewards.figures();
      return result;
    };
  }

  Scores evaluate(Engine& engine) const override {
    Rewards rewards;
    for_each_batch("evaluating", set_.evaluation_batches(), [&](Index number) {
      const PairBatch pairs = set_.evaluation_batch(number);
      rewards.add(objective_of(pairs), engine.log_probabilities(pairs.batch));
    });
    return {rewards.loss / rewards.pairs, summary().targets, rewards.figures()};
  }

  Tally tally(Engine& engine) const override {
    Tally sums = tally_of_cuts(summary());
    Rewards rewards;
    const bool has_reference =
        std::ranges::none_of(reference, [](double value) { return std::isnan(value); });
    for_each_batch("evaluating", set_.evaluation_batches(), [&](Index number) {
      const PairBatch pairs = set_.evaluation_batch(number);
      const std::vector<double> log_probabilities = engine.log_probabilities(pairs.batch);
      const std::vector<Index> targets = targets_by_sample(pairs.batch);
      for (const PairBatch::Pair& pair : pairs.pairs) {
        const double chosen = view_of(log_probabilities)[pair.chosen];
        sums.loss_sum -= chosen;
        sums.targets += view_of(targets)[pair.chosen];
        ++sums.pairs;
        if (chosen > view_of(log_probabilities)[pair.rejected]) ++sums.likelier_chosen;
      }
      if (has_reference) rewards.add(objective_of(pairs), log_probabilities);
    });
    sums.rewards = rewards;
    return sums;
  }

  /// Each pair is scored in the batch that first has it. So the policy starts with the reference's very bits,
  /// and a short run scores only what it uses.
  void complete_reference(Index steps, const std::function<Engine&()>& start) override {
    const auto known = view_of(reference);
    Index missing = std::ranges::count_if(reference, [](double value) { return std::isnan(value); }) / 2;
    const auto score = [&](Index number) {
      if (missing == 0) return;
      const auto [batch, pairs] = steps > 0 ? set_.batch(number + 1) : set_.evaluation_batch(number);
      std::vector<double> found;
      for (const auto& [pair, chosen, rejected] : pairs) {
        if (!std::isnan(known[2 * pair])) continue;
        if (found.empty()) found = start().log_probabilities(batch);
        known[2 * pair] = view_of(found)[chosen];
        known[2 * pair + 1] = view_of(found)[rejected];
        if (!std::isfinite(known[2 * pair] + known[2 * pair + 1]))
          throw megatrain::NumericError(
              "the starting model's log-probabilities are not finite; check its weights");
        --missing;
      }
    };
    // An epoch has all pairs, unless they are mixed by weight.
    const Index first = steps > 0 ? std::min(steps, set_.steps_for_epochs(1)) : set_.evaluation_batches();
    for_each_batch("the reference scores", first, score);
    for (Index number = first; number < steps && missing > 0; ++number) score(number);
  }

 private:
  [[nodiscard]] std::uint64_t whole_fingerprint() const override { return set_.fingerprint(); }
  [[nodiscard]] std::uint64_t sampled_fingerprint() const override { return set_.sampled_fingerprint(); }

  [[nodiscard]] megatrain::Dpo objective_of(const PairBatch& batch) const {
    megatrain::Dpo dpo{.beta = beta_};
    for (const auto& [pair, chosen, rejected] : batch.pairs)
      dpo.pairs.push_back({chosen, rejected, view_of(reference)[2 * pair], view_of(reference)[2 * pair + 1]});
    return dpo;
  }

  megatrain::PairDataset set_;
  double beta_;
};

}  // namespace

std::unique_ptr<Data> open_for_dpo(const std::vector<std::filesystem::path>& files,
                                   const megatrain::DatasetOptions& options, double beta) {
  return std::make_unique<DpoData>(files, options, beta);
}

}  // namespace command
