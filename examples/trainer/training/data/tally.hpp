// The sums of an evaluation. Those of several files add up to the sums of all.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "megatrain/io/data/dataset_options.hpp"
#include "megatrain/objectives/dpo.hpp"

namespace command {

using megatrain::Index;

/// Numbers for the metrics, by name.
using Figures = std::vector<std::pair<std::string, double>>;

/// Sums over the pairs that were compared with a reference.
struct Rewards {
  double pairs = 0;
  double loss = 0;
  double margin = 0;
  double wins = 0;  ///< The pairs whose margin is above 0.

  void add(const megatrain::Dpo& dpo, const std::vector<double>& log_probabilities);
  [[nodiscard]] Figures figures() const;
};

struct Tally {
  /// Of pairs, these two cover the chosen answers.
  double loss_sum = 0;
  Index targets = 0;
  Index correct_targets = 0;  ///< Those that the model finds likelier than any other token. Not for pairs.

  Index pairs = 0;
  Index likelier_chosen = 0;  ///< The pairs whose chosen answer is likelier than the rejected one.
  Rewards rewards{};

  Index truncated = 0;   ///< Samples or pairs.
  Index dropped = 0;     ///< The same.
  Index cut_tokens = 0;  ///< The targets that were not scored because of the sequence length.

  Tally& operator+=(const Tally& other);
};

/// A tally with nothing but what the sequence length has cut.
Tally tally_of_cuts(const megatrain::DatasetSummary& summary);

/// One line of the output of `megatrain eval`. It has a `file` unless that is empty.
std::string tally_json(const Tally& tally, const std::string& file);

}  // namespace command
