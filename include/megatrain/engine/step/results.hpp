// What a trainer's calls return. With several ranks, every rank gets the results of the whole batch.
#pragma once

#include <vector>

#include "megatrain/engine/updates/update_coordinator.hpp"

namespace megatrain {

struct StepResult : StepOutcome {
  /// The mean over the targets of each one's loss times its weight; or the objective's loss, if there is one.
  double loss = 0;
  Index tokens = 0;   ///< The batch's tokens, without padding.
  Index targets = 0;  ///< How many of them have a target.
  /// The sums that the layers report of the step, one layer's after another: see `ForwardPass::auxiliary`.
  std::vector<float> auxiliary{};
  /// After a step on an objective, this has each sample's log-probability from before the update.
  std::vector<double> log_probabilities{};
  /// After a step on an objective, this has the same for each token's target, and 0 where there is none.
  std::vector<float> token_log_probabilities{};
};

struct Evaluation {
  double loss_sum = 0;  ///< The sum over the targets of each one's loss times its weight.
  Index targets = 0;
  /// How many targets have the largest of their token's logits. The batch's weights do not count here. It is
  /// 0 for a head that does not set `LossPass::correct`.
  Index correct = 0;
};

}  // namespace megatrain
