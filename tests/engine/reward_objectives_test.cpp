#include <doctest/doctest.h>

#include <cmath>
#include <cstddef>
#include <vector>

#include "megatrain/objectives/grpo.hpp"
#include "megatrain/objectives/kto.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("advantages leave out rewards that are missing, and are exactly 0 in a group of equal ones") {
  const std::vector<double> advantages = group_advantages({1, NAN, 3, 0.1, 0.1, 0.1, NAN, NAN, 5}, 3);
  const double expected = 1 / (std::sqrt(2.0) + 1e-4);
  CHECK(advantages == std::vector<double>{-expected, 0, expected, 0, 0, 0, 0, 0, 0});
  CHECK_THROWS_WITH(group_advantages({1, 2, 3}, 2), doctest::Contains("groups of 2"));
}

TEST_CASE("the slopes of GRPO and of KTO are the derivatives of their losses") {
  const Batch batch{.sequences = 2,
                    .length = 4,
                    .tokens = std::vector<Token>(8),
                    .targets = {no_target, 1, 1, 1, 1, 1, 1, no_target}};
  // Under either sign of the advantage, one ratio is below the clip, one within it, and one above.
  const std::vector<float> now{0, -1.5F, -1, -0.5F, -2.5F, -2, -1.5F, 0};
  const Grpo grpo{.advantages = {0.7, -1.1},
                  .old_log_probabilities = {0, -1, -1.1F, -1, -2, -1.9F, -2, 0},
                  .reference_log_probabilities = {0, -2, -0.3F, -1, -2, -3, -1, 0},
                  .kl_beta = 0.4};
  CHECK(grpo.measure(batch, now).clipped_share == doctest::Approx(2.0 / 6));
  const Kto kto{.beta = 0.3, .undesirable_weight = 2, .kl = 0.8, .answers = {{0, true, -4}, {1, false, -5}}};

  constexpr float step = 0x1p-10F;
  for (const AnyObjective& objective : {AnyObjective(grpo), AnyObjective(kto)}) {
    const std::vector<double> slopes = objective(batch, now).slopes;
    for (std::size_t token = 1; token < 7; ++token) {
      std::vector<float> above = now;
      std::vector<float> below = now;
      above[token] += step;
      below[token] -= step;
      const double difference = objective(batch, above).loss - objective(batch, below).loss;
      CHECK(slopes[token] == doctest::Approx(difference / (2 * step)).epsilon(1e-5));
    }
  }
  CHECK_THROWS_WITH((Grpo{.advantages = {1}}(batch, now)), doctest::Contains("1 advantages for 2 samples"));
  CHECK_THROWS_WITH((Grpo{.advantages = {1, 1}, .kl_beta = 1}(batch, now)), doctest::Contains("reference"));
}

}  // namespace
}  // namespace megatrain::test
