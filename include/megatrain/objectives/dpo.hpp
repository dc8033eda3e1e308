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

struct Dpo {
  struct Pair {
    Index chosen = 0, rejected = 0;  ///< Samples of the batch.
    double reference_chosen = 0, reference_rejected = 0;
  };

  double beta = 0.1;
  std::vector<Pair> pairs{};

  [[nodiscard]] double margin(const Pair& pair, const std::vector<double>& log_probabilities) const {
    const auto p = view_of(log_probabilities);
    return beta * ((p[pair.chosen] - pair.reference_chosen) - (p[pair.rejected] - pair.reference_rejected));
  }

  ObjectiveValue operator()(const std::vector<double>& log_probabilities) const {
    ObjectiveValue value{0, std::vector<double>(log_probabilities.size())};
    const auto size = static_cast<double>(pairs.size());
    for (const Pair& pair : pairs) {
      const double z = margin(pair, log_probabilities);
      value.loss += (std::max(-z, 0.0) + std::log1p(std::exp(-std::abs(z)))) / size;
      const double pull = beta / (1 + std::exp(z)) / size;
      view_of(value.slopes)[pair.chosen] -= pull;
      view_of(value.slopes)[pair.rejected] += pull;
    }
    return value;
  }

  [[nodiscard]] Couples couples() const {
    Couples all;
    for (const Pair& pair : pairs) all.emplace_back(pair.chosen, pair.rejected);
    return all;
  }
};

static_assert(Objective<Dpo>);

}  // namespace megatrain
