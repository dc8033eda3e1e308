// A quick, repeatable share of what run.sh does at length.
#include <doctest/doctest.h>

#include "fuzz/config_target.hpp"
#include "fuzz/manifest_target.hpp"
#include "fuzz/mutator.hpp"
#include "fuzz/safetensors_target.hpp"
#include "fuzz/tokens_target.hpp"

namespace megatrain::test::fuzz {

TEST_CASE_TEMPLATE("a changed file is refused with a clear error, or is read as promised", Target,
                   SafetensorsTarget, ConfigTarget, TokensTarget, ManifestTarget) {
  Target target;
  const std::vector<std::string> seeds = Target::seeds();
  const std::vector<std::string> words = Target::words();
  for (const std::string& seed : seeds) CHECK(accepts(target, seed));

  constexpr Index trials = 1000;
  Index accepted = 0;
  for (Index trial = 0; trial < trials; ++trial) {
    CAPTURE(trial);
    const std::string& seed = seeds[static_cast<std::size_t>(trial) % seeds.size()];
    const std::string input = Mutator(seed, words, Random(1).fork(trial)).mutate();
    REQUIRE_NOTHROW(accepted += accepts(target, input) ? 1 : 0);
  }
  // Both sides of the checks are reached.
  CHECK(accepted > trials / 50);
  CHECK(accepted < trials - trials / 4);
}

}  // namespace megatrain::test::fuzz
