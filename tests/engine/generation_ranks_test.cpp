// Several ranks share out the prompts, and each gets the completions that one rank would.
#include <algorithm>
#include <filesystem>
#include <stdexcept>
#include <vector>

#include "engine/generation_fixtures.hpp"
#include "support/thread_ranks.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("ranks generate what one rank does, in every random placement") {
  constexpr Index longest = 20;
  const LanguageModel model = mixture_model(true);
  // The last prompt goes on long after the others, so some ranks then have no work.
  std::vector<Prompt> prompts = random_prompts({5, 9, 2, 4}, 4, 2);
  prompts.back().max_new_tokens = 15;
  const Sampling sampling{.top_k = 30, .seed = 2, .stop_tokens = {5, 60}};
  TrainerOptions options{.batch_size = 3, .seq_len = 4, .threads = 1};
  options.disk = std::filesystem::temp_directory_path();
  const auto lone_backend = make_test_backend();
  const std::vector<Completion> expected =
      MixedTrainer<float>(*lone_backend, model, test_adamw, options).generate(prompts, sampling);

  for (int trial = 0; trial < trials(4); ++trial) {
    CAPTURE(trial);
    options.plan = random_plan(Random(60).fork(trial), 1);
    if (trial > 0) options.generation = random_generation(Random(61).fork(trial), longest);
    const auto results = on_ranks(2 + trial % 2, [&](ThreadRanks& ranks) {
      const auto backend = make_test_backend();
      return MixedTrainer<float>(*backend, model, test_adamw, options, ranks).generate(prompts, sampling);
    });
    for (const std::vector<Completion>& completions : results) check_same_completions(completions, expected);
  }
}

TEST_CASE("ranks gather the tower together, and get the pixels that only rank 0 can fetch") {
  const LanguageModel model = with_tower(mixed_model(true));
  // The second prompt ends first, so one rank prefills an image while the other only decodes.
  std::vector<Prompt> prompts = prompts_with_images(6);
  prompts[1].max_new_tokens = 2;
  const auto lone_backend = make_test_backend();
  const std::vector<Completion> expected =
      MixedTrainer<float>(*lone_backend, model, Frozen{}, {.batch_size = 1, .seq_len = 1}).generate(prompts);

  GenerationOptions work{.longest = 28, .choices = {.sequences = 1, .graphs = true}, .images = ImageLimits{}};
  work.choices.segments.assign(mixed_tiles + test_tower_tiles, Stay::stored);
  std::fill_n(work.choices.segments.begin() + 1, test_tower_tiles, Stay::streamed);
  const auto results = on_ranks(2, [&](ThreadRanks& ranks) {
    const auto backend = make_test_backend();
    MixedTrainer<float> trainer(*backend, model, Frozen{}, {.generation = work}, ranks);
    CHECK_THROWS_WITH(trainer.generate(without_pixels(prompts)), doctest::Contains("has no pixels"));
    GenerationCallbacks callbacks;
    if (ranks.rank() == 0)
      callbacks.fetch_pixels = [&](Index prompt, std::vector<Image>& images) {
        images = view_of(prompts)[prompt].images;
      };
    return trainer.generate(without_pixels(prompts), {}, callbacks);
  });
  for (const std::vector<Completion>& completions : results) check_same_completions(completions, expected);
}

TEST_CASE("ranks work side by side, and all stop or throw if one does") {
  const std::vector<Prompt> prompts = random_prompts({3, 3}, 4);
  const auto passes = on_ranks(2, [&](ThreadRanks& ranks) {
    const auto backend = make_test_backend();
    const GenerationOptions generation{.sequences = 2, .longest = 8};
    MixedTrainer<float> trainer(*backend, mixed_model(false), Frozen{}, {.generation = generation}, ranks);
    Decoder decoder = trainer.decoder();
    CHECK(decoder.forecast().plan.shape.sequences == 1);

    const auto goes_on = [&](const GenerationProgress&) { return ranks.rank() == 0; };
    CHECK(decoder.generate(prompts, {}, {.on_progress = goes_on}).at(1).tokens.size() == 1);
    const auto fail = [&](const Completion&) {
      if (ranks.rank() == 1) throw std::runtime_error("enough");
    };
    CHECK_THROWS_WITH(decoder.generate(prompts, {}, {.on_token = fail}), doctest::Contains("enough"));
    CHECK_THROWS_AS(decoder.generate(prompts, {.top_k = ranks.rank()}), InvalidArgument);

    GenerationProgress progress;
    decoder.generate(prompts, {}, keeping_progress(progress));
    return progress.passes;
  });
  CHECK(passes == std::vector<Index>{4, 4});
}

}  // namespace
}  // namespace megatrain::test
