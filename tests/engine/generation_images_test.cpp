// Generating from prompts with images gives what whole forward passes give, and decoding steps leave the
// tower alone.
#include <algorithm>
#include <filesystem>
#include <stdexcept>
#include <utility>
#include <vector>

#include "engine/generation_fixtures.hpp"
#include "support/backend.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("greedy tokens after images are the whole forward pass's") {
  const auto backend = make_test_backend();
  MixedTrainer<float> trainer(*backend, with_tower(mixed_model(true)), test_adamw,
                              {.batch_size = 1, .seq_len = 28});
  std::vector<Prompt> prompts = prompts_with_images(4);
  const std::vector<Completion> completions =
      trainer.generate(prompts, {.temperature = 0, .return_logits = true});
  check_logits_against_whole_passes(trainer, prompts, completions);
  check_against_whole_pass(trainer, 28, prompts, completions);
  for (const Completion& completion : completions) {
    const auto last_row = completion.logits.end() - mixed_vocabulary;
    CHECK(completion.tokens.back() == std::max_element(last_row, completion.logits.end()) - last_row);
  }

  // The answer depends on the pixels, and not on the ids of their tokens.
  prompts.resize(1);
  prompts[0].tokens[3] = prompts[0].tokens[3] == 0 ? 1 : 0;
  check_same_completions(trainer.generate(prompts, {.temperature = 0}), {completions[0]});
  prompts[0].images[0] = random_image(2, 2, 3, 99);
  CHECK(relative_error(trainer.generate(prompts, {.temperature = 0})[0].log_probabilities,
                       completions[0].log_probabilities) > 1e-3);
}

TEST_CASE("prompts with images give the same samples in every random placement and batch") {
  constexpr Index longest = 32;
  const std::vector<Prompt> prompts = prompts_with_images(10, 2);
  const LanguageModel model = with_tower(mixture_model(false));
  std::vector<Completion> expected;
  for (int trial = 0; trial <= trials(4); ++trial) {
    CAPTURE(trial);
    TrainerOptions options{.batch_size = 1, .seq_len = longest, .threads = 1};
    options.disk = std::filesystem::temp_directory_path();
    if (trial > 0) {
      options.plan = random_plan_with_tower(Random(70).fork(trial), 1);
      options.generation = random_generation(Random(71).fork(trial), longest);
      // In odd trials a pass has room for only the images of one prompt.
      options.generation->images = trial % 2 == 1 ? ImageLimits{10, 6} : ImageLimits{};
      options.generation->prompt_tokens = trial % 2 == 1 ? 20 : 1;
      options.generation->image_tokens = 1;
    }
    const auto backend = make_test_backend();
    MixedTrainer<float> trainer(*backend, model, test_adamw, options);
    const std::vector<Completion> completions = trainer.generate(prompts, {.seed = 7});
    if (trial == 0) {
      expected = completions;
      check_against_whole_pass(trainer, longest, prompts, completions);
    }
    check_same_completions(completions, expected);
  }
}

TEST_CASE(
    "pixels are fetched for each prefill, also after a preemption, while the tower streams beside graphs") {
  const auto backend = make_test_backend();
  MixedTrainer<float> trainer(*backend, with_tower(mixed_model(false)), test_adamw,
                              {.batch_size = 1, .seq_len = 4, .choices = {.pure_streaming = true}});
  const std::vector<Prompt> prompts = prompts_with_images(30, 2);
  const std::vector<Prompt> bare = without_pixels(prompts);
  const std::vector<Completion> expected = trainer.generate(prompts);
  GenerationProgress progress;
  GenerationCallbacks callbacks = keeping_progress(progress);
  std::vector<Index> fetched;
  callbacks.fetch_pixels = [&](Index prompt, std::vector<Image>& images) {
    fetched.push_back(prompt);
    images = view_of(prompts)[prompt].images;
  };
  check_same_completions(trainer.generate(bare, {}, callbacks), expected);
  CHECK(fetched == std::vector<Index>{0, 2, 3});

  std::vector<Stay> segments(mixed_tiles + test_tower_tiles, Stay::stored);
  std::fill_n(segments.begin() + 1, test_tower_tiles, Stay::streamed);
  Decoder decoder =
      trainer.decoder({.sequences = 8,
                       .longest = 52,
                       .choices = {.sequences = 4, .cache_tokens = 128, .segments = segments, .graphs = true},
                       .images = ImageLimits{}});
  CHECK(decoder.forecast().plan.graphs);
  CHECK(decoder.forecast().streamed_bytes == 0);
  CHECK(decoder.forecast().staying_tiles == mixed_tiles);
  fetched.clear();
  check_same_completions(decoder.generate(bare, {}, callbacks), expected);
  CHECK(progress.preemptions > 0);
  CHECK(fetched.size() > 3);
}

TEST_CASE("wrong images are refused, and leave the decoder as it was") {
  const auto backend = make_test_backend();
  const GenerationOptions work{.longest = 24, .images = ImageLimits{8, 6}};
  MixedTrainer<float> trainer(*backend, with_tower(mixed_model(true)), Frozen{}, {.generation = work});
  const std::vector<Token> tokens = random_tokens(14, mixed_vocabulary, 1);
  const Image good = random_image(1, 2, 2, 1);
  const std::vector<Prompt> prompts{{.tokens = tokens, .max_new_tokens = 2, .images = {good}}};
  const std::vector<float> logits = trainer.predict(tokens, {}, {good});
  CHECK_THROWS_WITH(trainer.decoder({.longest = 24}).generate(prompts),
                    doctest::Contains("set GenerationOptions::images"));
  CHECK_THROWS_WITH(
      MixedTrainer<float>(*backend, mixed_model(true), Frozen{}, {.generation = work}).generate(prompts),
      "the model has no tower, so it takes no images");

  Decoder decoder = trainer.decoder();
  const auto check_refusal = [&](std::vector<Image> images, const char* words,
                                 const GenerationCallbacks& callbacks = {}) {
    CHECK_THROWS_WITH_AS(
        decoder.generate({prompts[0], {.tokens = tokens, .images = std::move(images)}}, {}, callbacks),
        doctest::Contains(words), InvalidArgument);
  };
  const Image bare{.height = 8, .width = 8};
  check_refusal({{.height = 8, .width = 6}},
                "image 0 of prompt 1 is 6 pixels wide and 8 high, but both sides");
  check_refusal({{.height = Index{1} << 40, .width = Index{1} << 40}}, "no side above");
  check_refusal({{.height = 8, .width = 8, .pixels = {1, 2, 3}}}, "it has 3 bytes");
  check_refusal({random_image(11, 2, 2, 1)}, "must lie within the prompt");
  check_refusal({random_image(-1, 2, 2, 1)}, "must lie within the prompt");
  check_refusal({good, random_image(4, 1, 1, 1)}, "image 1 of prompt 1 has 1 tokens from index 4 on");
  check_refusal({random_image(0, 1, 7, 1)}, "has room for 8 and 6");
  check_refusal({good, random_image(5, 1, 5, 1)}, "has room for 8 and 6");
  check_refusal({bare}, "an image of prompt 1 has no pixels");
  check_refusal({bare}, "it has 0 bytes", {.fetch_pixels = [](Index, std::vector<Image>&) {}});
  check_refusal({bare}, "fetch_pixels has changed",
                {.fetch_pixels = [&](Index, std::vector<Image>& images) { images = {good}; }});
  const GenerationCallbacks failing{
      .fetch_pixels = [](Index, std::vector<Image>&) { throw std::runtime_error("no file"); }};
  CHECK_THROWS_WITH(decoder.generate(without_pixels(prompts), {}, failing), "no file");

  const Completion first = decoder.generate(prompts, {.return_logits = true}).at(0);
  CHECK(std::vector(first.logits.begin(), first.logits.begin() + mixed_vocabulary) == logits);
}

TEST_CASE("the tower is the last to stay, costs only prefills, and costs nothing if no prompt has an image") {
  const auto plan = [](const LanguageModel& model, const GenerationOptions& work, Index gpu_bytes = GiB) {
    const TrainerOptions options{.budgets = {.gpu_bytes = gpu_bytes}, .generation = work};
    const Forecast forecast =
        plan_training(model, Frozen{}, DType::fp32, options, Machine{.gpu_runtime_bytes = 0});
    REQUIRE(forecast.fits);
    return std::pair(forecast.gpu_bytes, forecast.generation.value_or(GenerationForecast{}));
  };
  const LanguageModel model = with_tower(mixed_model(false));
  LanguageModel text_model = model;
  text_model.input.tower = {};
  GenerationOptions work{.prompt_tokens = 20, .new_tokens = 10, .choices = {.cache_tokens = 32}};
  const GenerationForecast of_text = plan(text_model, work).second;
  const GenerationForecast unused = plan(model, work).second;
  CHECK(unused.staying_bytes == of_text.staying_bytes);
  CHECK(unused.seconds == doctest::Approx(of_text.seconds).scale(0));

  work.images = ImageLimits{12, 6};
  const auto [all_bytes, all] = plan(model, work);
  CHECK(all.staying_tiles == mixed_tiles + test_tower_tiles);
  CHECK(all.step_seconds == doctest::Approx(of_text.step_seconds).epsilon(0.01).scale(0));
  CHECK(all.tower_seconds > 0);
  CHECK(all.seconds >= of_text.seconds + 0.99 * all.tower_seconds);

  const GenerationForecast tight = plan(model, work, all_bytes - 1).second;
  CHECK(tight.staying_tiles < all.staying_tiles);
  CHECK(tight.streamed_bytes == 0);
  CHECK(tight.plan.graphs);
}

}  // namespace
}  // namespace megatrain::test
