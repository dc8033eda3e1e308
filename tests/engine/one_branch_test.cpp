// Blocks with only one branch, in a trainer. There a block with experts runs in two stages.
#include <vector>

#include "fixtures.hpp"

namespace megatrain::test {
namespace {

/// The prefix has no layer's number, so the tensors' names and initial values depend only on the parts.
LanguageModel model_of_blocks(const std::vector<AnyBlock>& blocks) {
  LanguageModel model = mixed_model(false);
  std::get<Stack<AnyBlock>>(model.stacks) = {"layer.", blocks};
  return model;
}

std::vector<AnyBlock> one_block_for_each_branch(const AnyBlock& both) {
  return {AnyBlock{.before_mixer = both.before_mixer, .mixer = both.mixer, .after_mixer = both.after_mixer},
          AnyBlock{.before_feed_forward = both.before_feed_forward,
                   .feed_forward = both.feed_forward,
                   .after_feed_forward = both.after_feed_forward}};
}

TEST_CASE("a model trains alike if a block's two branches are layers of their own") {
  const std::vector<Batch> batches{random_batch(2, 9, 1), random_batch(2, 9, 2)};
  for (const LanguageModel& source : {mixed_model(false), mixture_model(false)}) {
    const AnyBlock& both = blocks_of(source).back();
    const Run expected = streamed_run(model_of_blocks({both}), {}, batches);
    const LanguageModel split = model_of_blocks(one_block_for_each_branch(both));
    for (int level = 0; level <= 4; ++level) {
      CAPTURE(level);
      const PlanChoices choices{.micro_batch = 1, .save_level = level, .pure_streaming = level % 2 == 0};
      check_same_run(streamed_run(split, {.choices = choices}, batches), expected);
    }
  }
}

}  // namespace
}  // namespace megatrain::test
