#include "training/run/sample.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

#include "megatrain/core/random.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

using megatrain::Token;

constexpr Index prompt_bytes = 16;
constexpr Index most_bytes = 240;

constexpr double most_seconds = 3;
constexpr float temperature = 0.7F;

/// Draws among the byte values, however large the vocabulary. `uniform` lies in [0, 1).
Token draw_byte(std::vector<float> logits, float uniform) {
  logits.resize(std::min<std::size_t>(logits.size(), 256));
  const float top = std::ranges::max(logits);
  for (float& logit : logits) logit = std::exp((logit - top) / temperature);
  std::partial_sum(logits.begin(), logits.end(), logits.begin());
  const auto drawn = std::upper_bound(logits.begin(), logits.end() - 1, uniform * logits.back());
  return static_cast<Token>(drawn - logits.begin());
}

}  // namespace

std::string describe_sample(const Job& job, Engine& engine, const Data& data, double step_seconds) {
  // A training step costs at least three forward passes for each of its sequences.
  if (step_seconds / static_cast<double>(3 * job.batch_size()) > most_seconds) {
    return field("sample", "none, since each byte would take seconds");
  }
  const Index prompt = std::min(prompt_bytes, job.seq_len());
  std::vector<Token> tokens = data.first_tokens();
  tokens.resize(static_cast<std::size_t>(prompt));

  const auto random =
      megatrain::Random(static_cast<std::uint64_t>(job.options.seed.value_or(0))).fork("sample");
  const Stopwatch clock;
  Index drawn = 0;
  const auto has_time = [&] {
    return clock.seconds() * static_cast<double>(drawn + 1) < most_seconds * static_cast<double>(drawn);
  };
  do {
    const Index context = std::min(prompt + drawn, job.seq_len());
    tokens.push_back(
        draw_byte(engine.predict({tokens.end() - context, tokens.end()}), random.uniform(drawn)));
  } while (++drawn < most_bytes && has_time());

  return field("sample",
               text("the data's first ", counted(prompt, "byte"), ", and ", drawn, " from the model")) +
         '\n' + printable(std::string(tokens.begin(), tokens.end())) + '\n';
}

}  // namespace command
