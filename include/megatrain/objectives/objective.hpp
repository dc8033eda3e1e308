// Objectives: losses other than the mean cross-entropy, computed on the host from log-probabilities.
//
// Let p(t) be the log-probability of token t's target. Its cross-entropy is -p(t). By the chain rule, the
// gradient of any loss L(p) is therefore that of the tokens' cross-entropies, each weighted by -dL/dp(t). So
// an objective gives only its loss and those slopes, and the trainer does the backward pass.
//
// `TokenObjective` is that general form. `Objective` is the special case that sees only each sample's sum.
#pragma once

#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "megatrain/core/batch.hpp"
#include "megatrain/core/error.hpp"
#include "megatrain/core/view.hpp"

namespace megatrain {

struct ObjectiveValue {
  double loss = 0;
  /// The derivative of the loss by each log-probability that the objective was given, in the same order.
  std::vector<double> slopes{};
};

/// Pairs of samples, by their numbers in the batch.
///
/// An objective of either form may have `Couples couples() const`. It thereby promises that the slopes of a
/// sample depend only on that sample and on those that it is coupled with; an empty list says that every
/// sample stands alone. If all coupled samples go through the model together, a step of several waves is
/// spared a forward pass. The objective is then called once for each wave, with 0 in place of the
/// log-probabilities that are not known yet.
using Couples = std::vector<std::pair<Index, Index>>;

/// A function of a batch, with its columns, and of the log-probability of each token's target. A token
/// without a target has 0, and its slope is ignored.
///
/// A step calls its objective several times, so the call should change nothing. The first call comes before
/// any work, with all log-probabilities 0. An objective that throws there refuses the batch without harm.
template <class O>
concept TokenObjective =
    requires(const O objective, const Batch& batch, const std::vector<float>& log_probabilities) {
      { objective(batch, log_probabilities) } -> std::convertible_to<ObjectiveValue>;
    };

/// A function of the log-probabilities of a batch's samples, in order. That of a sample is the sum over its
/// targets, so a sample without targets has 0. A step calls it as it calls a `TokenObjective`.
template <class O>
concept Objective = requires(const O objective, const std::vector<double>& log_probabilities) {
  { objective(log_probabilities) } -> std::convertible_to<ObjectiveValue>;
};

namespace detail {

template <class O>
concept EitherObjective = TokenObjective<O> || Objective<O>;

/// Adds up a value for each token to one for each sample. `samples` is `Batch::sample_numbers()`.
inline std::vector<double> sum_by_sample(const std::vector<Index>& samples,
                                         const std::vector<float>& values) {
  std::vector<double> sums(static_cast<std::size_t>(samples.back() + 1));
  for (std::size_t i = 0; i < values.size(); ++i) view_of(sums)[samples[i]] += values[i];
  return sums;
}

/// Adapts an objective on samples to tokens. A sample's log-probability is the sum of its tokens', so every
/// token has the slope of its sample.
struct SampleAdapter {
  std::function<ObjectiveValue(const std::vector<double>&)> on_samples;

  ObjectiveValue operator()(const Batch& batch, const std::vector<float>& log_probabilities) const {
    const std::vector<Index> samples = batch.sample_numbers();
    const std::vector<double> sums = sum_by_sample(samples, log_probabilities);
    const ObjectiveValue by_sample = on_samples(sums);
    require(by_sample.slopes.size() == sums.size(), "the objective gave ", by_sample.slopes.size(),
            " slopes for ", sums.size(), " samples");
    ObjectiveValue by_token{.loss = by_sample.loss};
    for (const Index sample : samples) by_token.slopes.push_back(view_of(by_sample.slopes)[sample]);
    return by_token;
  }
};

}  // namespace detail

/// Holds an objective of either form, and calls it as one on tokens. Code that takes this type is compiled
/// once for all objectives. Copies share the objective that they hold.
///
///   const AnyObjective objective = Dpo{.pairs = {{0, 1}}};
///   trainer.step(batch, learning_rate, objective);
class AnyObjective {
 public:
  using Function = std::function<ObjectiveValue(const Batch&, const std::vector<float>&)>;

  /// Holds no objective. A step on it takes the mean cross-entropy.
  AnyObjective() = default;

  /// Without `couples`, the slopes of every sample may depend on all other samples.
  AnyObjective(Function function, std::optional<Couples> couples)
      : function_(std::move(function)), couples_(std::move(couples)) {}

  template <class O>
    requires(!std::same_as<O, AnyObjective> && detail::EitherObjective<O>)
  AnyObjective(O objective) {
    hold<O>(std::make_shared<O>(std::move(objective)));
  }

  /// Refers to `objective` instead of copying it. The objective must outlive the result.
  template <detail::EitherObjective O>
  static AnyObjective referring_to(const O& objective) {
    AnyObjective any;
    any.hold<O>(&objective);
    return any;
  }

  [[nodiscard]] bool empty() const { return !function_; }
  [[nodiscard]] const std::optional<Couples>& couples() const { return couples_; }

  /// The result has a slope for each token.
  ObjectiveValue operator()(const Batch& batch, const std::vector<float>& log_probabilities) const {
    ObjectiveValue value = function_(batch, log_probabilities);
    detail::require(value.slopes.size() == log_probabilities.size(), "the objective gave ",
                    value.slopes.size(), " slopes for ", log_probabilities.size(), " tokens");
    return value;
  }

 private:
  /// `objective` is a plain or a shared pointer to an `O`.
  template <class O, class Pointer>
  void hold(const Pointer& objective) {
    if constexpr (requires(const O& coupled) { coupled.couples(); }) {
      couples_ = std::as_const(*objective).couples();
    }
    if constexpr (Objective<O>) {
      function_ = detail::SampleAdapter{[objective](const std::vector<double>& sums) -> ObjectiveValue {
        return std::as_const(*objective)(sums);
      }};
    } else {
      function_ = [objective](const Batch& batch, const std::vector<float>& values) -> ObjectiveValue {
        return std::as_const(*objective)(batch, values);
      };
    }
  }

  Function function_;
  std::optional<Couples> couples_;
};

}  // namespace megatrain
