// The Objective concept: a loss that is any function of each sample's log-probability.
//
// With p(s) the sum of log p(target) over the targets of sample s, the chain rule makes the gradient of a
// loss L(p) that of the tokens' cross-entropies, each weighted by -dL/dp of its sample.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <functional>
#include <utility>
#include <vector>

#include "megatrain/core/batch.hpp"
#include "megatrain/core/error.hpp"
#include "megatrain/core/view.hpp"

namespace megatrain {

struct ObjectiveValue {
  double loss = 0;
  std::vector<double> slopes{};  ///< Of the loss, along each sample's log-probability.
};

/// Pairs of samples, by their numbers in the batch.
using Couples = std::vector<std::pair<Index, Index>>;

/// A function of the log-probabilities of a batch's samples, in order. One without targets has 0. A step
/// calls it several times, so it should change nothing.
///
/// It may have `Couples couples() const`, and so promise that a sample's slope depends on no others than
/// those it is coupled with. That spares a step of several waves a forward pass.
template <class O>
concept Objective = requires(const O objective, const std::vector<double>& log_probabilities) {
  { objective(log_probabilities) } -> std::convertible_to<ObjectiveValue>;
};

namespace detail {

/// An objective on one batch.
class BatchObjective {
 public:
  /// `objective` must outlive it. One that does not suit the batch throws now.
  template <Objective O>
  BatchObjective(const Batch& batch, const O& objective)
      : samples_(samples_of(batch)),
        targets_(static_cast<double>(batch.supervised_tokens())),
        objective_(std::cref(objective)) {
    require(batch.weights.empty(), "an objective sets the batch's weights, so it can have none of its own");
    if constexpr (requires { objective.couples(); }) {
      couples_ = objective.couples();
    } else {
      for (Index sample = 1; sample <= samples_.back(); ++sample) couples_.emplace_back(0, sample);
    }
    for (const auto& [one, other] : couples_) {
      require(std::min(one, other) >= 0 && std::max(one, other) <= samples_.back(),
              "the objective couples samples ", one, " and ", other, ", but the batch has ",
              samples_.back() + 1);
    }
    const std::vector<float> none(batch.tokens.size());
    learn(view_of(none));
  }

  /// Each token's sample, counted through the batch.
  static std::vector<Index> samples_of(const Batch& batch) {
    std::vector<Index> samples;
    for (Index i = 0; i < count(batch.tokens); ++i) {
      const bool starts = batch.positions.empty() ? i % batch.length == 0 : view_of(batch.positions)[i] == 0;
      samples.push_back(i == 0 ? 0 : samples.back() + (starts ? 1 : 0));
    }
    return samples;
  }

  static std::vector<double> sum_by_sample(const std::vector<Index>& samples, HostView<const float> losses) {
    std::vector<double> sums(static_cast<std::size_t>(samples.back() + 1));
    for (Index i = 0; i < losses.size; ++i) view_of(sums)[view_of(samples)[i]] -= losses[i];
    return sums;
  }

  /// Whether all that are coupled go through the model together. Each rank has `share` tokens, in waves of
  /// `wave`.
  [[nodiscard]] bool stays_within(Index share, Index wave) const {
    const auto wave_of = [&](Index sample) {
      return (std::ranges::lower_bound(samples_, sample) - samples_.begin()) % share / wave;
    };
    return std::ranges::all_of(couples_,
                               [&](const auto& two) { return wave_of(two.first) == wave_of(two.second); });
  }

  /// Takes each token's loss, or 0 where that is not known yet.
  void learn(HostView<const float> losses) {
    log_probabilities_ = sum_by_sample(samples_, losses);
    value_ = objective_(log_probabilities_);
    require(value_.slopes.size() == log_probabilities_.size(), "the objective gave ", value_.slopes.size(),
            " slopes for ", log_probabilities_.size(), " samples");
  }

  /// Sets the weights of the tokens from `first` on. A step divides by the targets, which they undo.
  void weigh(Index first, HostView<float> weights) const {
    for (Index i = 0; i < std::min(weights.size, count(samples_) - first); ++i)
      weights[i] = static_cast<float>(-view_of(value_.slopes)[view_of(samples_)[first + i]] * targets_);
  }

  [[nodiscard]] double loss() const { return value_.loss; }
  [[nodiscard]] const std::vector<double>& log_probabilities() const { return log_probabilities_; }

 private:
  std::vector<Index> samples_;
  double targets_;
  std::function<ObjectiveValue(const std::vector<double>&)> objective_;
  Couples couples_;
  std::vector<double> log_probabilities_;
  ObjectiveValue value_;
};

}  // namespace detail
}  // namespace megatrain
