// Direct preference optimisation (arXiv 2305.18290). With p the log-probabilities of a pair's two answers,
// and r those under a reference model:
//
//   margin = beta ((p chosen - r chosen) - (p rejected - r rejected))
//   loss = mean of -log sigmoid(margin)
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "megatrain/objectives/objective.hpp"

namespace megatrain {

/// DPO on the pairs of one batch. The reference's log-probabilities are given as numbers, so no second model
/// is needed during the step.
///
///   const std::vector<double> reference = trainer.log_probabilities(batch);  // Before any training.
///   trainer.step(batch, learning_rate, Dpo{.pairs = {{0, 1, reference[0], reference[1]}}});
struct Dpo {
  struct Pair {
    Index chosen = 0;    ///< The number of the preferred sample in the batch.
    Index rejected = 0;  ///< The number of the other sample.
    double reference_chosen = 0;
    double reference_rejected = 0;
  };

  double beta = 0.1;  ///< A larger beta keeps the model closer to the reference.
  std::vector<Pair> pairs{};

  [[nodiscard]] double margin(const Pair& pair, const std::vector<double>& log_probabilities) const {
    const double chosen_gain = view_of(log_probabilities)[pair.chosen] - pair.reference_chosen;
    const double rejected_gain = view_of(log_probabilities)[pair.rejected] - pair.reference_rejected;
    return beta * (chosen_gain - rejected_gain);
  }

  ObjectiveValue operator()(const std::vector<double>& log_probabilities) const {
    ObjectiveValue value{.loss = 0, .slopes = std::vector<double>(log_probabilities.size())};
    const auto pair_count = static_cast<double>(pairs.size());
    for (const Pair& pair : pairs) {
      const double z = margin(pair, log_probabilities);
      // This is -log sigmoid(z), in a form that cannot overflow.
      const double loss = std::max(-z, 0.0) + std::log1p(std::exp(-std::abs(z)));
      value.loss += loss / pair_count;
      // The derivative of -log sigmoid(z) is -1 / (1 + exp(z)).
      const double slope = beta / (1 + std::exp(z)) / pair_count;
      view_of(value.slopes)[pair.chosen] -= slope;
      view_of(value.slopes)[pair.rejected] += slope;
    }
    return value;
  }

  /// A sample's slope depends only on the other sample of its pair.
  [[nodiscard]] Couples couples() const {
    Couples all;
    for (const Pair& pair : pairs) all.emplace_back(pair.chosen, pair.rejected);
    return all;
  }
};

static_assert(Objective<Dpo>);

}  // namespace megatrain
