// Turns an objective's slopes into the weights of the tokens' cross-entropies, for one step.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "megatrain/objectives/objective.hpp"

namespace megatrain::detail {

/// A token's loss is its cross-entropy, which is minus the log-probability of its target.
inline std::vector<float> log_probabilities_from(HostView<const float> losses) {
  std::vector<float> log_probabilities;
  log_probabilities.reserve(static_cast<std::size_t>(losses.size));
  for (const float loss : losses) log_probabilities.push_back(0 - loss);  // A loss of 0 gives 0, not -0.
  return log_probabilities;
}

/// An objective on one batch, and its value at the tokens' losses that are known so far. The batch and the
/// objective must outlive it.
class ObjectiveWeights {
 public:
  /// Calls the objective once, so that one which does not suit the batch throws before any work is queued.
  ObjectiveWeights(const Batch& batch, const AnyObjective& objective)
      : batch_(&batch),
        objective_(&objective),
        samples_(batch.sample_numbers()),
        targets_(static_cast<double>(batch.supervised_tokens())) {
    require(batch.weights.empty(), "an objective sets the batch's weights, so it can have none of its own");
    const Index sample_count = samples_.back() + 1;
    if (objective.couples()) {
      couples_ = *objective.couples();
    } else {
      for (Index sample = 1; sample < sample_count; ++sample) couples_.emplace_back(0, sample);
    }
    for (const auto& [one, other] : couples_) {
      require(std::min(one, other) >= 0 && std::max(one, other) < sample_count,
              "the objective couples samples ", one, " and ", other, ", but the batch has ", sample_count);
    }
    const std::vector<float> unknown_losses(batch.tokens.size());
    update(view_of(unknown_losses));
  }

  /// Whether all coupled samples go through the model together. Each rank has `shard_tokens` tokens, in waves
  /// of `wave_tokens`. The ranks take their n-th waves at the same time, so those count as one.
  [[nodiscard]] bool couples_stay_within_waves(Index shard_tokens, Index wave_tokens) const {
    const auto wave_of = [&](Index sample) {
      const Index first_token = std::lower_bound(samples_.begin(), samples_.end(), sample) - samples_.begin();
      return first_token % shard_tokens / wave_tokens;
    };
    return std::all_of(couples_.begin(), couples_.end(),
                       [&](const auto& couple) { return wave_of(couple.first) == wave_of(couple.second); });
  }

  /// Calls the objective. `losses` has the loss of each token of the batch, or 0 where that is not known yet.
  void update(HostView<const float> losses) {
    log_probabilities_ = log_probabilities_from(losses);
    value_ = (*objective_)(*batch_, log_probabilities_);
  }

  /// Sets the weights of the batch's tokens from `first_token` on. Tokens without a target get 0, and so do
  /// those past the batch's end, which are filler.
  void write_weights(Index first_token, HostView<float> weights) const {
    for (Index i = 0; i < weights.size; ++i) {
      const Index token = first_token + i;
      const bool has_target = token < count(samples_) && view_of(batch_->targets)[token] != no_target;
      // A step divides its weighted losses by the number of targets, which this factor undoes.
      weights[i] = has_target ? static_cast<float>(-view_of(value_.slopes)[token] * targets_) : 0;
    }
  }

  [[nodiscard]] double loss() const { return value_.loss; }
  [[nodiscard]] const std::vector<float>& token_log_probabilities() const { return log_probabilities_; }
  [[nodiscard]] std::vector<double> sample_log_probabilities() const {
    return sum_by_sample(samples_, log_probabilities_);
  }

 private:
  const Batch* batch_;
  const AnyObjective* objective_;
  std::vector<Index> samples_;  // The number of each token's sample.
  double targets_;              // How many tokens have a target.
  Couples couples_;
  std::vector<float> log_probabilities_;
  ObjectiveValue value_;
};

}  // namespace megatrain::detail
