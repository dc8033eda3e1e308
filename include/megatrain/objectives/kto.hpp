// Kahneman-Tversky optimisation (arXiv 2402.01306), which learns from single answers that are labelled as
// desirable or not. With p the log-probability of an answer, and r that under a reference model:
//
//   kl = max(0, mean of (p - r) over answers that are put behind the wrong prompts)
//   loss of a desirable answer    = desirable_weight   (1 - sigmoid(beta (p - r - kl)))
//   loss of an undesirable answer = undesirable_weight (1 - sigmoid(beta (kl - p + r)))
//
// The loss of a step is the mean over its answers. No gradient goes through kl.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "megatrain/objectives/objective.hpp"

namespace megatrain {

/// KTO on the answers of one batch. The reference's log-probabilities and the estimate of the KL divergence
/// are given as numbers, so no second model is needed during the step.
///
///   const std::vector<double> reference = trainer.log_probabilities(batch);  // Before any training.
///   trainer.step(batch, learning_rate, Kto{.answers = {{0, true, reference[0]}, {1, false, reference[1]}}});
struct Kto {
  struct Answer {
    Index sample = 0;  ///< Its number in the batch.
    bool is_desirable = true;
    double reference = 0;  ///< Its log-probability under the reference model.
  };

  double beta = 0.1;  ///< A larger beta keeps the model closer to the reference.
  double desirable_weight = 1;
  double undesirable_weight = 1;
  double kl = 0;  ///< The point against which each answer's gain is judged: see `estimate_kl`.
  std::vector<Answer> answers{};

  /// Returns `kl`, given the summed log-probabilities of so many `mismatched` answers under the model and
  /// under the reference. A `LabelledDataset` gives a batch of such answers for each step.
  static double estimate_kl(double model_sum, double reference_sum, Index mismatched) {
    return std::max((model_sum - reference_sum) / static_cast<double>(mismatched), 0.0);
  }

  /// The implicit reward of an answer is beta times its gain over the reference.
  [[nodiscard]] double reward(const Answer& answer, const std::vector<double>& log_probabilities) const {
    return beta * (view_of(log_probabilities)[answer.sample] - answer.reference);
  }

  ObjectiveValue operator()(const std::vector<double>& log_probabilities) const {
    ObjectiveValue value{.loss = 0, .slopes = std::vector<double>(log_probabilities.size())};
    for (const Answer& answer : answers) {
      detail::require(answer.sample >= 0 && answer.sample < detail::count(log_probabilities),
                      "KTO names sample ", answer.sample, ", but the batch has ", log_probabilities.size());
      const double sign = answer.is_desirable ? 1 : -1;
      const double weight =
          (answer.is_desirable ? desirable_weight : undesirable_weight) / static_cast<double>(answers.size());
      const double z = sign * (reward(answer, log_probabilities) - beta * kl);
      // The loss is 1 - sigmoid(z) = sigmoid(-z), and its derivative by z is -sigmoid(z) sigmoid(-z).
      const double loss = 1 / (1 + std::exp(z));
      value.loss += weight * loss;
      view_of(value.slopes)[answer.sample] -= weight * sign * beta * loss / (1 + std::exp(-z));
    }
    return value;
  }

  /// With `kl` given, every sample stands alone.
  [[nodiscard]] static Couples couples() { return {}; }
};

static_assert(Objective<Kto>);

}  // namespace megatrain
