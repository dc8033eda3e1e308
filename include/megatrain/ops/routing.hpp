// A router's choice of experts, its gradient, and the load-balancing loss. With p = softmax(logits), a token
// takes the k experts of largest p, and weighs each by its p or, renormalised, by its share of the k.
//
// With s(e) = w(e) dL/dw(e) for a chosen expert, else 0, and S the sum of those:
//
//   dlogit(e) = s(e) - S p(e),  or renormalised  s(e) - S w(e)
//
// The balancing loss is E sum over e of f(e) P(e). Over all real tokens of all layers, f is how often a token
// chooses e, and P the mean of its p. Only P has a gradient.
#pragma once

#include "megatrain/ops/log_sum_exp.hpp"

namespace megatrain::detail {

/// A row per token.
struct Routing {
  Matrix<Token> choices;        ///< k experts, the likeliest first.
  Matrix<float> weights;        ///< Of those.
  Matrix<float> probabilities;  ///< Of all experts.
  bool renormalized;
};

/// Of equal logits the first wins. The k are distinct experts even if the logits are not numbers.
template <class T>
struct ChooseExperts {
  Matrix<Token> choices;
  Matrix<const T> logits;

  MEGATRAIN_HOST_DEVICE void operator()(Index token) const {
    for (Index n = 0; n < choices.cols; ++n) {
      Token best = -1;
      for (Token expert = 0; expert < logits.cols; ++expert) {
        bool better =
            best < 0 || static_cast<float>(logits(token, expert)) > static_cast<float>(logits(token, best));
        for (Index earlier = 0; better && earlier < n; ++earlier) better = choices(token, earlier) != expert;
        if (better) best = expert;
      }
      choices(token, n) = best;
    }
  }
};

template <class T>
struct WeighExperts {
  Routing routing;
  Matrix<const T> logits;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index token) const {
    const float log_sum = log_sum_exp(team, logits.slice_rows(token, 1), 1);
    const auto k = routing.choices.cols;
    for (Index expert = team.rank(); expert < logits.cols; expert += team.size())
      routing.probabilities(token, expert) = probability(token, expert, log_sum);
    float chosen = 0;
    for (Index n = 0; n < k; ++n) chosen += probability(token, routing.choices(token, n), log_sum);
    for (Index n = team.rank(); n < k; n += team.size())
      routing.weights(token, n) =
          probability(token, routing.choices(token, n), log_sum) / (routing.renormalized ? chosen : 1);
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE float probability(Index token, Index expert, float log_sum) const {
    return expf(static_cast<float>(logits(token, expert)) - log_sum);
  }
};

/// Adds to a layer's sums: how often each expert was chosen, and then each one's probabilities.
struct CountLoad {
  DeviceView<float> sums;
  Routing routing;
  DeviceView<const Token> padding;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index expert) const {
    float chosen = 0, probability = 0;
    for (Index token = team.rank(); token < routing.choices.rows; token += team.size()) {
      if (!padding.empty() && padding[token] != 0) continue;
      for (Index n = 0; n < routing.choices.cols; ++n)
        chosen += routing.choices(token, n) == expert ? 1.0F : 0.0F;
      probability += routing.probabilities(token, expert);
    }
    chosen = team.sum(chosen);
    probability = team.sum(probability);
    if (team.rank() != 0) return;
    sums[expert] += chosen;
    sums[routing.probabilities.cols + expert] += probability;
  }
};

/// The slope of the weighted balancing loss along a real token's probability of each expert.
struct BalanceSlopes {
  DeviceView<float> slopes;
  Matrix<const float> sums;  // `CountLoad`'s, a row for each layer.
  float weight;
  Index top_k;

  MEGATRAIN_HOST_DEVICE void operator()(Index expert) const {
    double own = 0, all = 0;
    for (Index layer = 0; layer < sums.rows; ++layer) {
      own += sums(layer, expert);
      for (Index other = 0; other < slopes.size; ++other) all += sums(layer, other);
    }
    const double tokens = all / static_cast<double>(top_k);
    slopes[expert] = static_cast<float>(weight * static_cast<double>(slopes.size) * own / (tokens * tokens));
  }
};

template <class T>
struct RouterGradient {
  Matrix<T> logits_grad;
  Routing routing;
  Matrix<const Token> rows;  // Where each choice lies in `s`.
  DeviceView<const float> s;
  DeviceView<const float> slopes;  // `BalanceSlopes`, or empty.
  DeviceView<const Token> padding;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index token) const {
    const auto p = routing.probabilities.slice_rows(token, 1);
    const bool balances = !slopes.empty() && (padding.empty() || padding[token] == 0);
    float mean_slope = 0;
    for (Index expert = team.rank(); balances && expert < p.cols; expert += team.size())
      mean_slope += p(0, expert) * slopes[expert];
    mean_slope = team.sum(mean_slope);
    float total = 0;
    for (Index n = 0; n < rows.cols; ++n) total += s[rows(token, n)];
    for (Index expert = team.rank(); expert < p.cols; expert += team.size()) {
      float grad = routing.renormalized ? 0 : -total * p(0, expert);
      for (Index n = 0; n < rows.cols; ++n) {
        if (routing.choices(token, n) == expert)
          grad += s[rows(token, n)] - (routing.renormalized ? total * routing.weights(token, n) : 0);
      }
      if (balances) grad += p(0, expert) * (slopes[expert] - mean_slope);
      logits_grad(token, expert) = T(grad);
    }
  }
};

}  // namespace megatrain::detail
