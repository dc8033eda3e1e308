// The sums of an evaluation. They are sums and not means, so that those of several files add up to those of
// all.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "megatrain/io/data/dataset_options.hpp"

namespace command {

using megatrain::Index;

/// Named numbers for the metrics, in the order in which they are written.
using Figures = std::vector<std::pair<std::string, double>>;

/// Sums over the preference pairs that were compared with a reference model.
struct Rewards {
  double pairs = 0;
  double loss = 0;
  double margin = 0;  ///< A pair's margin is its chosen answer's reward less its rejected answer's.
  double wins = 0;    ///< The number of pairs whose margin is above 0.

  /// Returns the mean margin and the share of wins.
  [[nodiscard]] Figures figures() const;
};

struct Tally {
  // For pairs, the loss and the targets are those of the chosen answers, and no target counts as correct.
  double loss_sum = 0;
  Index targets = 0;
  Index correct_targets = 0;   ///< The targets that the model finds likelier than any other token.
  bool is_divergence = false;  ///< The loss is the divergence from a teacher, and so gives no perplexity.

  Index pairs = 0;
  Index likelier_chosen = 0;  ///< The pairs whose chosen answer is likelier than the rejected one.
  Rewards rewards{};

  // What the sequence length has cut off.
  Index truncated = 0;   ///< The samples or pairs that lost a part.
  Index dropped = 0;     ///< The samples or pairs that were left out.
  Index cut_tokens = 0;  ///< The targets that were not scored.

  Tally& operator+=(const Tally& other);
};

/// Returns the tally before the first batch, which has nothing but what the sequence length has cut off.
Tally tally_of_cuts(const megatrain::DatasetSummary& summary);

/// Returns one line of the output of `megatrain eval`. The line names `file`, unless that is empty.
std::string tally_json(const Tally& tally, const std::string& file);

}  // namespace command
