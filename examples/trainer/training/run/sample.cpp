#include "training/run/sample.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <vector>

#include "megatrain/core/random.hpp"
#include "training/support/stopwatch.hpp"

namespace command {
namespace {

constexpr Index sample_prompt_bytes = 16;
constexpr Index most_sampled_bytes = 240;
constexpr double most_sampling_seconds = 3;
constexpr float sampling_temperature = 0.7F;

/// Draws one of the 256 byte values, however large the vocabulary is. `uniform` lies in [0, 1).
megatrain::Token draw_byte(std::vector<float> logits, float uniform) {
  logits.resize(std::min<std::size_t>(logits.size(), 256));
  const float largest = std::ranges::max(logits);
  std::vector<float> sums;
  for (const float logit : logits) sums.push_back(std::exp((logit - largest) / sampling_temperature));
  std::partial_sum(sums.begin(), sums.end(), sums.begin());
  const auto drawn = std::upper_bound(sums.begin(), sums.end() - 1, uniform * sums.back());
  return static_cast<megatrain::Token>(drawn - sums.begin());
}

}  // namespace

std::optional<ByteSample> sample_bytes(TrainingRun& run, double step_seconds) {
  const Workload& workload = run.spec().workload;
  // A training step costs at least as much as three forward passes for each of its sequences.
  const double pass_seconds = step_seconds / static_cast<double>(3 * workload.batch.batch_size);
  if (pass_seconds > most_sampling_seconds) return std::nullopt;

  const Index prompt = std::min(sample_prompt_bytes, workload.batch.seq_len);
  std::vector<megatrain::Token> tokens = run.data().training->first_tokens();
  tokens.resize(static_cast<std::size_t>(prompt));

  const auto random = megatrain::Random(workload.seed).fork("sample");
  const Stopwatch clock;
  for (Index drawn = 0; drawn < most_sampled_bytes; ++drawn) {
    const double seconds_per_byte = drawn > 0 ? clock.seconds() / static_cast<double>(drawn) : 0;
    if (clock.seconds() + seconds_per_byte >= most_sampling_seconds) break;
    const Index length = std::min(prompt + drawn, workload.batch.seq_len);
    const std::vector<megatrain::Token> context(tokens.end() - length, tokens.end());
    tokens.push_back(draw_byte(run.engine().run(calls::Predict{context}), random.uniform(drawn)));
  }
  return ByteSample{.prompt = std::string(tokens.begin(), tokens.begin() + prompt),
                    .continuation = std::string(tokens.begin() + prompt, tokens.end())};
}

}  // namespace command
