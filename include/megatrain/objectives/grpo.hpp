// Group relative policy optimisation (arXiv 2402.03300), with the defaults of TRL. The model answers each
// prompt several times, and an answer's *advantage* A says how much better its reward is than those of its
// group. For each token of an answer, with p its log-probability now, o that when it was sampled, and r that
// under a reference model:
//
//   ratio = exp(p - o)
//   kl = ratio (exp(r - p) - (r - p) - 1)
//   loss = -min(ratio A, clamp(ratio, 1 - clip_low, 1 + clip_high) A) + kl_beta kl
//
// The loss of a step is the mean over the tokens of all its answers, as in DAPO (arXiv 2503.14476).
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <iterator>
#include <numeric>
#include <vector>

#include "megatrain/objectives/objective.hpp"

namespace megatrain {

/// The mean of some rewards, and their standard deviation with Bessel's correction.
struct RewardSpread {
  Index count = 0;
  double mean = NAN;
  double deviation = 0;  ///< It is exactly 0 if all are equal, or if there are fewer than two.

  /// A reward that is NaN stands for an answer that could not be judged, and is left out.
  static RewardSpread of(HostView<const double> rewards) {
    std::vector<double> known;
    std::ranges::copy_if(rewards, std::back_inserter(known),
                         [](double reward) { return !std::isnan(reward); });
    if (known.empty()) return {};
    const Index count = detail::count(known);
    // The sum of equal numbers may be rounded, and that error must not become an advantage.
    if (std::ranges::count(known, known.front()) == count) return {.count = count, .mean = known.front()};
    const double mean = std::accumulate(known.begin(), known.end(), 0.0) / static_cast<double>(count);
    double squares = 0;
    for (const double reward : known) squares += (reward - mean) * (reward - mean);
    return {.count = count, .mean = mean, .deviation = std::sqrt(squares / static_cast<double>(count - 1))};
  }
};

/// Returns the advantage of each answer: its reward less the mean of its group, over the group's deviation.
/// Each `group_size` rewards in a row belong to one prompt. An answer whose reward is NaN gets 0.
inline std::vector<double> group_advantages(const std::vector<double>& rewards, Index group_size) {
  detail::require(group_size >= 1 && detail::count(rewards) % group_size == 0, rewards.size(),
                  " rewards do not make groups of ", group_size);
  constexpr double least_deviation = 1e-4;
  std::vector<double> advantages;
  for (Index first = 0; first < detail::count(rewards); first += group_size) {
    const HostView<const double> group = view_of(rewards).slice(first, group_size);
    const RewardSpread spread = RewardSpread::of(group);
    for (const double reward : group)
      advantages.push_back(
          std::isnan(reward) ? 0 : (reward - spread.mean) / (spread.deviation + least_deviation));
  }
  return advantages;
}

/// GRPO on one batch, whose samples are prompts with their answers, and whose targets are those answers.
///
///   Grpo grpo{.advantages = group_advantages(rewards, 8)};
///   grpo.old_log_probabilities = trainer.step(batch, learning_rate, grpo).token_log_probabilities;
///   trainer.step(batch, learning_rate, grpo);  // A second update on the same answers.
///
/// The log-probabilities must be those of the distribution that was sampled. So if the answers were drawn at
/// another temperature than 1, give `LossHead::temperature` that value too.
struct Grpo {
  /// One for each sample of the batch. That of a sample without targets, such as padding, is not read.
  std::vector<double> advantages{};
  /// One for each token, from the weights that gave the answers. It is empty in the first update on a batch,
  /// whose own log-probabilities are the old ones.
  std::vector<float> old_log_probabilities{};
  /// One for each token. It is needed only with a `kl_beta`.
  std::vector<float> reference_log_probabilities{};

  double clip_low = 0.2;
  double clip_high = 0.2;
  double kl_beta = 0;
  /// The number of tokens by which the sum is divided, or 0 for the batch's targets. With it, a batch may
  /// leave out the answers that add nothing to the loss.
  Index targets = 0;

  /// The loss and its slopes, with two more means over the same tokens.
  struct Measures {
    ObjectiveValue value{};
    double kl = 0;  ///< It is 0 without a `kl_beta`.
    /// The share of tokens to which the clip has left no slope of their advantage.
    double clipped_share = 0;
  };

  ObjectiveValue operator()(const Batch& batch, const std::vector<float>& log_probabilities) const {
    return measure(batch, log_probabilities).value;
  }

  [[nodiscard]] Measures measure(const Batch& batch, const std::vector<float>& log_probabilities) const {
    const std::vector<Index> samples = batch.sample_numbers();
    check_sizes(samples);
    const auto divisor = static_cast<double>(targets > 0 ? targets : batch.supervised_tokens());
    Measures measures{.value = {.slopes = std::vector<double>(samples.size())}};
    ObjectiveValue& value = measures.value;
    for (std::size_t token = 0; token < samples.size(); ++token) {
      if (batch.targets[token] == no_target) continue;
      const double now = log_probabilities[token];
      const double ratio = old_log_probabilities.empty() ? 1 : std::exp(now - old_log_probabilities[token]);

      // 1. The ratio is its own derivative. Once it has gone far enough in the advantage's direction, it is
      //    clipped, and has none.
      const double advantage = view_of(advantages)[samples[token]];
      const double bounded = advantage < 0 ? std::max(ratio, 1 - clip_low) : std::min(ratio, 1 + clip_high);
      const bool is_clipped = bounded != ratio && advantage != 0;
      double loss = -bounded * advantage;
      double slope = is_clipped ? 0 : loss;
      if (is_clipped) ++measures.clipped_share;

      // 2. By the product rule, the derivative of kl is ratio (p - r).
      if (kl_beta != 0) {
        const double lead = reference_log_probabilities[token] - now;
        const double kl = ratio * (std::expm1(lead) - lead);
        measures.kl += kl;
        loss += kl_beta * kl;
        slope -= kl_beta * ratio * lead;
      }
      value.loss += loss;
      value.slopes[token] = slope / divisor;
    }
    value.loss /= divisor;
    measures.kl /= divisor;
    measures.clipped_share /= divisor;
    return measures;
  }

  /// With the advantages given, every sample stands alone.
  [[nodiscard]] static Couples couples() { return {}; }

 private:
  void check_sizes(const std::vector<Index>& samples) const {
    const Index sample_count = samples.empty() ? 0 : samples.back() + 1;
    detail::require(detail::count(advantages) == sample_count, "GRPO has ", advantages.size(),
                    " advantages for ", sample_count, " samples");
    detail::require(old_log_probabilities.empty() || old_log_probabilities.size() == samples.size(),
                    "GRPO has ", old_log_probabilities.size(), " old log-probabilities for ", samples.size(),
                    " tokens");
    detail::require(kl_beta == 0 || reference_log_probabilities.size() == samples.size(),
                    "GRPO's KL term has ", reference_log_probabilities.size(),
                    " log-probabilities of the reference for ", samples.size(), " tokens");
  }
};

static_assert(TokenObjective<Grpo>);

}  // namespace megatrain
