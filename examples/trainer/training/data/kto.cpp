// --objective kto: Kahneman-Tversky optimisation, on single answers that are labelled as desirable or not.
//
// As in DPO, the reference is the model as it was before step 1, and all that is needed of it is computed
// before training. That is the log-probability of each answer, and for each step the sum of those of its
// mismatched answers, from which the step estimates how far the model has moved.
#include "megatrain/objectives/kto.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <map>
#include <numeric>
#include <utility>

#include "megatrain/io/data/labelled_dataset.hpp"
#include "training/data/objectives.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

using megatrain::LabelledBatch;
using megatrain::view_of;

double summed_log_probability(Engine& engine, const megatrain::Batch& batch) {
  const std::vector<double> of_samples = engine.run(calls::ScoreSamples{batch});
  return std::accumulate(of_samples.begin(), of_samples.end(), 0.0);
}

/// Names a batch by its answers and their order. A double holds the result exactly, so that it can be stored
/// among the reference's values.
double key_of_batch(const std::vector<Index>& numbers) {
  megatrain::Random hash(0);
  for (const Index number : numbers) hash = hash.fork(number);
  return static_cast<double>(hash.bits(0) >> 12U);
}

/// Sums over the answers of some batches.
class KtoSums {
 public:
  void add(const megatrain::Kto& kto, const std::vector<double>& log_probabilities) {
    const auto answers = static_cast<double>(kto.answers.size());
    loss_ += kto(log_probabilities).loss * answers;
    kl_ += kto.kl * answers;
    for (const megatrain::Kto::Answer& answer : kto.answers) {
      Side& side = answer.is_desirable ? desirable_ : undesirable_;
      ++side.answers;
      side.rewards += kto.reward(answer, log_probabilities);
    }
  }

  [[nodiscard]] double loss() const { return loss_ / answers(); }

  /// A mean over no answers is left out.
  [[nodiscard]] Figures figures() const {
    Figures all{{"kl", kl_ / answers()}};
    if (desirable_.answers > 0) all.emplace_back("reward_desirable", desirable_.mean());
    if (undesirable_.answers > 0) all.emplace_back("reward_undesirable", undesirable_.mean());
    if (desirable_.answers > 0 && undesirable_.answers > 0)
      all.emplace_back("reward_margin", desirable_.mean() - undesirable_.mean());
    return all;
  }

 private:
  struct Side {
    double answers = 0;
    double rewards = 0;

    [[nodiscard]] double mean() const { return rewards / answers; }
  };

  [[nodiscard]] double answers() const { return desirable_.answers + undesirable_.answers; }

  double loss_ = 0;
  double kl_ = 0;
  Side desirable_;
  Side undesirable_;
};

class KtoData final : public Data {
 public:
  KtoData(const DataSource& source, const KtoOptions& settings)
      : Data(source),
        dataset_(source.files, source.options),
        settings_(settings),
        answer_references_(static_cast<std::size_t>(dataset_.summary().rows), NAN) {}

  [[nodiscard]] const megatrain::DatasetOptions& options() const override { return dataset_.options(); }
  [[nodiscard]] const megatrain::DatasetSummary& summary() const override { return dataset_.summary(); }

  [[nodiscard]] std::vector<std::string> describe() const override {
    const megatrain::DatasetSummary& counts = summary();
    const Index desirable = dataset_.desirable_answers();
    const Index undesirable = counts.rows - desirable;
    std::vector<std::string> lines{
        text(counted(counts.tokens, "token"), " in ", counted(counts.rows, "sample"), "; ",
             counted(counts.targets, "target")),
        text(grouped(desirable), " desirable, ", grouped(undesirable), " undesirable; ",
             grouped(counts.truncated), " truncated, ", grouped(counts.dropped), " dropped")};
    if (counts.excluded_samples > 0) {
      lines.push_back(counted(counts.excluded_samples, "sample") +
                      " taken out, whose prompts the held-out data has too");
    }
    return lines;
  }

  [[nodiscard]] Notes notes_on_evaluation() const override {
    // The batch counts too, since each has its own estimate of the KL divergence.
    return {{"kto", text(exact(settings_.beta), ' ', exact(settings_.desirable_weight), ' ',
                         exact(settings_.undesirable_weight), ' ', options().batch_size)}};
  }

  [[nodiscard]] std::vector<megatrain::Token> first_tokens() const override {
    return dataset_.evaluation_batch(0).batch.tokens;
  }

  [[nodiscard]] Index most_sequences(Index steps) const override { return dataset_.most_rows(steps); }

  [[nodiscard]] megatrain::BatchMakeup makeup() const override {
    const auto tokens = static_cast<double>(summary().tokens);
    return {.target_share = static_cast<double>(summary().targets) / tokens,
            .sample_length = tokens / static_cast<double>(summary().rows)};
  }

  [[nodiscard]] Step step(Index number, Engine& scorer) override {
    LabelledBatch labelled = load_batch(number);
    megatrain::Kto objective = objective_of(labelled, scorer);
    return [batch = std::move(labelled.batch), kto = std::move(objective)](
               Engine& engine, double learning_rate, Figures& figures) mutable {
      megatrain::StepResult result = engine.run(
          calls::Step{.batch = std::move(batch), .learning_rate = learning_rate, .objective = kto});
      KtoSums sums;
      sums.add(kto, result.log_probabilities);
      figures = sums.figures();
      return result;
    };
  }

  Scores evaluate(Engine& engine, const BatchLoop& loop) const override {
    KtoSums sums;
    loop.run("evaluating", dataset_.evaluation_batches(), [&](Index number) {
      const LabelledBatch labelled = load_evaluation_batch(number);
      const megatrain::Kto kto = objective_of(labelled, engine);
      sums.add(kto, engine.run(calls::ScoreSamples{labelled.batch}));
    });
    return {.loss = sums.loss(), .targets = summary().targets, .others = sums.figures()};
  }

  /// The list has the value of each answer, and then for each batch its key and its sum.
  [[nodiscard]] std::vector<double> reference() const override {
    std::vector<double> values = answer_references_;
    for (const auto& [key, sum] : mismatched_references_) values.insert(values.end(), {key, sum});
    return values;
  }

  void restore_reference(const std::vector<double>& values) override {
    const std::size_t answers = answer_references_.size();
    if (values.size() < answers) return;
    std::copy_n(values.begin(), answers, answer_references_.begin());
    for (std::size_t at = answers; at + 1 < values.size(); at += 2)
      mismatched_references_[values[at]] = values[at + 1];
  }

  /// Each answer is scored in the first batch that has it, with the same neighbours as in the step. So the
  /// first step finds the reference's values bit for bit.
  void complete_reference(Index steps, const StartingModel& starting_model, const BatchLoop& loop) override {
    const bool is_for_training = steps > 0;
    const auto score_batch = [&](Index number) {  // These numbers count from 0, and those of steps from 1.
      const double key = key_of_batch(is_for_training ? dataset_.numbers_of_step(number + 1)
                                                      : dataset_.numbers_of_evaluation(number));
      if (mismatched_references_.contains(key)) return;
      const LabelledBatch labelled = is_for_training ? load_batch(number + 1) : load_evaluation_batch(number);
      Engine& engine = starting_model();
      score_new_answers(labelled, engine);
      mismatched_references_[key] = require_finite(summed_log_probability(engine, labelled.mismatched));
    };
    loop.run("the reference scores", is_for_training ? steps : dataset_.evaluation_batches(), score_batch);
  }

 private:
  [[nodiscard]] std::uint64_t whole_fingerprint() const override { return dataset_.fingerprint(); }

  // These two return both batches with their pixels, and have those of the next ones decoded meanwhile.

  [[nodiscard]] LabelledBatch load_batch(Index step) const {
    LabelledBatch labelled = dataset_.batch(step);
    if (has_images()) load_pixels(labelled, dataset_.batch(step + 1).pictures);
    return labelled;
  }

  [[nodiscard]] LabelledBatch load_evaluation_batch(Index index) const {
    LabelledBatch labelled = dataset_.evaluation_batch(index);
    const Index next = (index + 1) % dataset_.evaluation_batches();
    if (has_images()) load_pixels(labelled, dataset_.evaluation_batch(next).pictures);
    return labelled;
  }

  void load_pixels(LabelledBatch& labelled, const megatrain::Pictures& upcoming) const {
    labelled.batch.images = image_loader().load(labelled.pictures, labelled.mismatched_pictures);
    labelled.mismatched.images = image_loader().load(labelled.mismatched_pictures, upcoming);
  }

  static double require_finite(double log_probability) {
    if (std::isfinite(log_probability)) return log_probability;
    throw megatrain::NumericError("the starting model's log-probabilities are not finite; check its weights");
  }

  /// Adds the batch's unscored answers to the reference. Without any, it runs no model.
  void score_new_answers(const LabelledBatch& labelled, Engine& starting_model) {
    std::vector<double> log_probabilities;
    for (const LabelledBatch::Answer& answer : labelled.answers) {
      double& reference = view_of(answer_references_)[answer.number];
      if (!std::isnan(reference)) continue;
      if (log_probabilities.empty())
        log_probabilities = starting_model.run(calls::ScoreSamples{labelled.batch});
      reference = require_finite(view_of(log_probabilities)[answer.sample]);
    }
  }

  /// This takes the mismatched answers through the model, forward only.
  [[nodiscard]] megatrain::Kto objective_of(const LabelledBatch& labelled, Engine& engine) const {
    megatrain::Kto kto{.beta = settings_.beta,
                       .desirable_weight = settings_.desirable_weight,
                       .undesirable_weight = settings_.undesirable_weight};
    std::vector<Index> numbers;
    for (const auto& [number, sample, is_desirable] : labelled.answers) {
      numbers.push_back(number);
      kto.answers.push_back(
          {.sample = sample, .is_desirable = is_desirable, .reference = view_of(answer_references_)[number]});
    }
    kto.kl =
        megatrain::Kto::estimate_kl(summed_log_probability(engine, labelled.mismatched),
                                    mismatched_references_.at(key_of_batch(numbers)), std::ssize(numbers));
    return kto;
  }

  megatrain::LabelledDataset dataset_;
  KtoOptions settings_;
  std::vector<double> answer_references_;           // By the answer's number. One that is not known is NaN.
  std::map<double, double> mismatched_references_;  // By `key_of_batch`.
};

}  // namespace

std::unique_ptr<Data> open_for_kto(const DataSource& source, const ObjectiveOptions& options) {
  return std::make_unique<KtoData>(source, options.kto);
}

}  // namespace command
