// Draws follow the distribution that transformers' filters leave.
#include "megatrain/ops/sampling.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

#include "support/backend.hpp"
#include "support/device.hpp"

namespace megatrain::test {
namespace {

using detail::DrawnToken;
using detail::SamplingRule;

/// Each token's probability, by sorting in double precision. Every third token counts as seen.
std::vector<double> filtered_distribution(const std::vector<float>& logits, const SamplingRule& rule) {
  const double penalty = rule.repetition_penalty;
  std::vector<double> weights(logits.size());
  for (Index i = 0; i < rule.vocabulary; ++i) {
    double logit = view_of(logits)[i];
    if (i % 3 == 0) logit = logit < 0 ? logit * penalty : logit / penalty;
    view_of(weights)[i] = std::exp(logit / double{rule.temperature});
  }
  const auto total = [&] { return std::accumulate(weights.begin(), weights.end(), 0.0); };
  const auto drop_below = [&](double least) {
    std::ranges::replace_if(weights, [&](double weight) { return weight < least; }, 0.0);
  };
  std::vector<double> sorted = weights;
  std::ranges::sort(sorted, std::greater{});
  if (rule.top_k > 0) drop_below(view_of(sorted)[rule.top_k - 1]);
  if (rule.top_p < 1) {
    std::size_t last = 0;
    const double wanted = double{rule.top_p} * total();
    double mass = sorted[0];
    while (mass < wanted) mass += sorted[++last];
    drop_below(sorted[last]);
  }
  drop_below(double{rule.min_p} * sorted[0]);
  const double sum = total();
  for (double& weight : weights) weight /= sum;
  return weights;
}

/// Draws so many times from the same logits, with the keys 0, 1, 2 and so on.
std::vector<DrawnToken> draw_often(const std::vector<float>& logits, const SamplingRule& rule, Index draws) {
  const Index vocabulary = detail::count(logits);
  const Index seen_bytes = detail::ceil_div(vocabulary, 8);
  std::vector<detail::DrawRequest> requests;
  std::vector<std::uint8_t> seen(static_cast<std::size_t>(draws * seen_bytes));
  const detail::SamplingHistory on_host{.seen = {seen.data(), draws, seen_bytes}};
  for (Token slot = 0; slot < draws; ++slot) {
    requests.push_back({.noise_key = static_cast<std::uint64_t>(slot), .slot = slot});
    for (Token token = 0; token < vocabulary; token += 3) on_host.mark_seen(slot, token);
  }
  Device device;
  const auto drawn = device.vector(std::vector<DrawnToken>(requests.size()));
  const detail::SamplingHistory history{.last_tokens = device.vector(std::vector<Token>(requests.size())),
                                        .seen = {device.vector(seen).data, draws, seen_bytes}};
  const Matrix<const float> rows(device.vector(logits).data, draws, vocabulary, /*row_stride=*/0);
  detail::draw_tokens(device.stream, drawn, rows, device.vector(requests), device.vector(std::vector{rule}),
                      history);
  const std::vector<DrawnToken> results = device.download(drawn);
  CHECK(device.download(history.last_tokens).back() == results.back().token);
  return results;
}

TEST_CASE("sampled frequencies match the filtered distribution") {
  constexpr Index draws = 1500;
  constexpr Token vocabulary = 21;
  const std::vector<float> logits = random_values(vocabulary, 3, 1.2F);
  const std::vector<SamplingRule> rules{
      {.vocabulary = vocabulary},
      {.repetition_penalty = 2, .temperature = 1.6F, .vocabulary = 13},
      {.temperature = 0.6F, .top_p = 0.85F, .vocabulary = vocabulary},
      {.temperature = 2, .min_p = 0.4F, .vocabulary = vocabulary},
      {.temperature = 1.3F, .top_p = 0.7F, .min_p = 0.05F, .top_k = 11, .vocabulary = vocabulary}};
  for (std::size_t number = 0; number < rules.size(); ++number) {
    CAPTURE(number);
    const std::vector<double> expected = filtered_distribution(logits, rules[number]);
    std::vector<double> counts(logits.size());
    for (const DrawnToken& drawn : draw_often(logits, rules[number], draws)) ++view_of(counts)[drawn.token];

    // Pearson's statistic must stay below its 99.9th percentile, by Wilson and Hilferty's approximation.
    double statistic = 0;
    double degrees = -1;
    for (std::size_t token = 0; token < logits.size(); ++token) {
      const double mean = expected[token] * draws;
      if (mean == 0) {
        CHECK(counts[token] == 0);
        continue;
      }
      statistic += (counts[token] - mean) * (counts[token] - mean) / mean;
      ++degrees;
    }
    REQUIRE(degrees >= 3);
    const double spread = 2 / (9 * degrees);
    CHECK(statistic < degrees * std::pow(1 - spread + 3.09 * std::sqrt(spread), 3));
  }
}

TEST_CASE("a draw from a large vocabulary is the kept token with the largest noisy logit") {
  // A GPU's threads then have more logits than they hold in registers.
  constexpr Token vocabulary = 20011;
  const std::vector<float> logits = random_values(vocabulary, 5, 2);
  double normalizer = 0;
  for (const float logit : logits) normalizer += std::exp(double{logit});
  for (const SamplingRule& rule :
       {SamplingRule{.repetition_penalty = 1.1F, .top_p = 0.8F, .top_k = 20, .vocabulary = vocabulary},
        SamplingRule{.temperature = 30, .top_k = 9000, .vocabulary = vocabulary},
        SamplingRule{.temperature = 3, .top_p = 0.6F, .vocabulary = vocabulary - 100}}) {
    const std::vector<double> probabilities = filtered_distribution(logits, rule);
    std::uint64_t key = 0;
    for (const DrawnToken& drawn : draw_often(logits, rule, 4)) {
      std::vector<double> scores;
      const Random noise(key++);
      for (const double probability : probabilities)
        scores.push_back(std::log(probability) +
                         double{detail::gumbel_noise(noise.bits(detail::count(scores)))});
      CHECK(drawn.token == std::ranges::max_element(scores) - scores.begin());
      const double expected = double{view_of(logits)[drawn.token]} - std::log(normalizer);
      CHECK(double{drawn.log_probability} == doctest::Approx(expected).epsilon(1e-5));
    }
  }
}

TEST_CASE("a greedy choice is the first of the likeliest tokens, after the penalty") {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  std::vector<float> logits{5, 1, -infinity, 0, 4, 0, 0, 0, 0, 0, 4};
  const auto greedy = [&](float penalty) {
    return draw_often(logits, {.repetition_penalty = penalty, .temperature = 0, .vocabulary = 11}, 1).at(0);
  };
  CHECK(greedy(1).token == 0);
  CHECK(greedy(2).token == 4);
  CHECK(draw_often(logits, {.top_p = 0, .vocabulary = 11}, 1).at(0).token == 0);
  for (const float broken : {infinity, std::numeric_limits<float>::quiet_NaN()}) {
    logits[7] = broken;
    CHECK(std::isnan(greedy(1).log_probability));
    CHECK(std::isnan(
        draw_often(logits, {.top_p = 0.5F, .top_k = 3, .vocabulary = 11}, 1).at(0).log_probability));
  }
}

}  // namespace
}  // namespace megatrain::test
