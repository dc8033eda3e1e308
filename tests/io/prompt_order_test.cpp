#include "megatrain/io/data/prompt_order.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <map>
#include <set>
#include <vector>

namespace megatrain::test {
namespace {

TEST_CASE("prompts are split by their content, mixed by weight, and shuffled anew in each epoch") {
  // Prompts 20 to 29 are copies of the first ten.
  std::vector<std::vector<Token>> tokens;
  for (Token i = 0; i < 30; ++i) tokens.push_back({7, i % 20});
  const PromptOrder::Prompts prompts(tokens.begin(), tokens.end());

  const PromptOrder trained(prompts, {.batch_size = 4, .held_out = 0.25});
  const PromptOrder held(prompts, {.batch_size = 4, .held_out = 0.25, .takes_held_out = true});
  std::multiset<Index> held_contents;
  for (Index batch = 0; batch < held.evaluation_batches(); ++batch) {
    for (const Index number : held.of_evaluation(batch)) held_contents.insert(number % 20);
  }
  CHECK(std::set(held_contents.begin(), held_contents.end()).size() == 5);
  CHECK(held_contents.size() + trained.numbers().size() == 30);
  for (const Index number : trained.numbers()) CHECK(!held_contents.contains(number % 20));

  const PromptOrder whole(prompts, {.batch_size = 30});
  CHECK(std::ranges::is_permutation(whole.of_step(1), whole.numbers()));
  CHECK(whole.of_step(1) != whole.of_step(2));
  CHECK(whole.fingerprint() != trained.fingerprint());

  std::map<bool, Index> draws_by_part;
  for (const Index number : PromptOrder(prompts, {.batch_size = 30, .mix = {{10, 4}, {20, 1}}}).of_step(1))
    ++draws_by_part[number < 10];
  CHECK(draws_by_part[true] == 24);

  CHECK(PromptOrder(prompts, {}, {prompts[0], prompts[15]}).excluded() == 3);
  CHECK_THROWS_WITH(PromptOrder(prompts, {}, prompts), doctest::Contains("nothing is left"));
  CHECK_THROWS_WITH(PromptOrder(prompts, {.held_out = 20}), doctest::Contains("leaves none"));
}

}  // namespace
}  // namespace megatrain::test
