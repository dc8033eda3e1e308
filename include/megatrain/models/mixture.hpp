// Functions for a `LanguageModel` with experts: they count the parameters that a token uses, set the weight
// of the load-balancing loss, and report how evenly the experts are loaded.
#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <optional>
#include <vector>

#include "megatrain/models/language_model.hpp"

namespace megatrain {

struct ExpertLoad {
  double router_loss = 0;  ///< The load-balancing loss, before its weight. An even load gives `top_k`.
  double largest = 0;      ///< The busiest expert's tokens over the mean, in the layer where that is highest.
};

/// The number of parameters that one token uses. In a dense model that is all of them.
inline Index active_parameters(const LanguageModel& model) {
  Index total = model.parameters();
  detail::for_each_part<Experts>(model, [&](const Experts& experts) {
    total -= (experts.router.width() - experts.top_k) * Layout(experts.expert.params()).parameters();
  });
  return total;
}

/// Sets the weight of the load-balancing loss in every layer. Returns false if the model has no experts.
inline bool set_router_loss(LanguageModel& model, float weight) {
  bool any = false;
  detail::for_each_part<Experts>(model, [&](Experts& experts) {
    experts.balance_weight = weight;
    any = true;
  });
  return any;
}

/// Computes the load from `StepResult::auxiliary`. Returns nothing for a dense model.
inline std::optional<ExpertLoad> expert_load(const LanguageModel& model,
                                             const std::vector<float>& auxiliary) {
  Index experts = 0;
  Index top_k = 0;
  detail::for_each_part<Experts>(model, [&](const Experts& part) {
    experts = part.router.width();
    top_k = part.top_k;
  });
  if (experts == 0) return std::nullopt;

  // 1. Each layer has each expert's number of choices, and then the sum of each expert's probabilities.
  ExpertLoad load;
  const Index sums_per_layer = 2 * experts;
  std::vector<double> pooled(static_cast<std::size_t>(sums_per_layer));
  for (Index at = 0; at + sums_per_layer <= detail::count(auxiliary); at += sums_per_layer) {
    const HostView<const float> layer = view_of(auxiliary).slice(at, sums_per_layer);
    const HostView<const float> choices = layer.first(experts);
    const double all_choices = std::accumulate(choices.begin(), choices.end(), 0.0);
    const double busiest = std::ranges::max(choices) * static_cast<double>(experts) / all_choices;
    load.largest = std::max(load.largest, busiest);
    for (Index i = 0; i < sums_per_layer; ++i) view_of(pooled)[i] += layer[i];
  }

  // 2. The loss is experts * the sum over e of (choices[e] / tokens) * (probabilities[e] / tokens), where
  //    choices, probabilities and tokens are all pooled over the layers.
  const auto probabilities = pooled.begin() + experts;
  const double tokens = std::accumulate(pooled.begin(), probabilities, 0.0) / static_cast<double>(top_k);
  const double sum = std::inner_product(pooled.begin(), probabilities, probabilities, 0.0);
  load.router_loss = static_cast<double>(experts) * sum / (tokens * tokens);
  return load;
}

}  // namespace megatrain
