// Losses other than the mean cross-entropy: any function of each sample's log-probability.
//
// With p(s) the sum of log p(target) over the targets of sample s, the chain rule makes the gradient of a
// loss L(p) that of the tokens' cross-entropies, each weighted by -dL/dp of its sample.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "megatrain/core/batch.hpp"
#include "megatrain/core/error.hpp"
#include "megatrain/core/view.hpp"

namespace megatrain {

struct ObjectiveValue {
  double loss = 0;
  std::vector<double> slopes{};  ///< Of the loss, along each sample's log-probability.
};

/// It is given the log-probabilities of a batch's samples, in order. One without targets has 0.
using Objective = std::function<ObjectiveValue(const std::vector<double>& log_probabilities)>;

namespace detail {

/// Each token's sample, counted through the batch.
inline std::vector<std::size_t> samples_of(const Batch& batch) {
  std::vector<std::size_t> samples;
  for (Index i = 0; i < count(batch.tokens); ++i) {
    const bool starts = batch.positions.empty() ? i % batch.length == 0 : view_of(batch.positions)[i] == 0;
    samples.push_back(i == 0 ? 0 : samples.back() + (starts ? 1 : 0));
  }
  return samples;
}

inline std::vector<double> log_probabilities(const Batch& batch, HostView<const float> losses) {
  const std::vector<std::size_t> samples = samples_of(batch);
  std::vector<double> sums(samples.back() + 1);
  for (Index i = 0; i < losses.size; ++i) sums[view_of(samples)[i]] -= losses[i];
  return sums;
}

/// The batch whose step has the objective's gradient. A step divides by the targets, which the weights undo.
inline Batch weighted_by(Batch batch, const ObjectiveValue& value) {
  const std::vector<std::size_t> samples = samples_of(batch);
  require(batch.weights.empty(), "an objective sets the batch's weights, so it can have none of its own");
  require(value.slopes.size() == samples.back() + 1, "the objective gave ", value.slopes.size(),
          " slopes for ", samples.back() + 1, " samples");
  const auto targets = static_cast<double>(batch.supervised_tokens());
  for (const std::size_t sample : samples)
    batch.weights.push_back(static_cast<float>(-value.slopes[sample] * targets));
  return batch;
}

}  // namespace detail
}  // namespace megatrain
