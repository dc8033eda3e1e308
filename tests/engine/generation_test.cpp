// Generating with a cache gives what whole forward passes give, whatever the batch and the placement.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <span>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "engine/generation_fixtures.hpp"
#include "support/backend.hpp"

namespace megatrain::test {
namespace {

/// A `mixture_model` whose blocks have latent attention, Mamba-2, the delta rule, and a window with sinks.
LanguageModel model_of_all_mixers(bool tied) {
  LanguageModel model = mixture_model(tied);
  std::vector<AnyBlock>& blocks = blocks_of(model);
  const Init init = Init::normal(0.2F);
  const MambaShape mamba{.heads = 4, .head_size = 5, .groups = 2, .state_size = 7, .span_chunks = 1};
  blocks[0].mixer = LatentAttention{.shape = {.heads = 3, .kv_heads = 3, .head_size = 11, .value_size = 7},
                                    .rope_size = 6,
                                    .down = {18, {{"q_down", 13}, {"kv_down", 15}}, false, init},
                                    .q_norm = {"q_norm", 13},
                                    .q_up = Linear{13, {{"q_up", 33}}, false, init},
                                    .kv_norm = {"kv_norm", 9},
                                    .kv_up = {9, {{"kv_up", 36}}, false, init},
                                    .rope = {.theta = 50, .interleaved = true},
                                    .out = {21, {{"out", 18}}, false, init}};
  blocks[1].mixer = Mamba2{.shape = mamba,
                           .in = {18, {{"in_proj", Mamba2::projection_width(mamba)}}, false, init},
                           .norm_epsilon = 0.1F,
                           .out = {20, {{"out_proj", 18}}, false, init},
                           .prefix = "mixer."};
  blocks[2].mixer = GatedDelta{
      .shape = {.key_heads = 2, .value_heads = 4, .key_size = 7, .value_size = 5, .span_chunks = 1},
      .in = {18, {{"qkv", 48}, {"z", 20}, {"b", 4}, {"a", 4}}, false, init},
      .norm = {"delta_norm", 5, {NormKind::rms, 0.1F}},
      .out = {20, {{"out", 18}}, false, init}};
  std::get<Attention>(blocks[3].mixer).shape.window = 5;
  return model;
}

TEST_CASE("cached logits are the whole forward pass's at each position, past windows, pages and chunks") {
  LanguageModel model = mixed_model(true);
  SUBCASE("with attention") {}
  SUBCASE("with every other mixer") { model = model_of_all_mixers(false); }
  const auto backend = make_test_backend();
  MixedTrainer<float> trainer(*backend, model, test_adamw, {.batch_size = 1, .seq_len = 72});
  // The first prompt is shorter than a convolution, the second grows past a chunk, and the third has two.
  std::vector<Prompt> prompts = random_prompts({1, 61, 66}, 6);
  prompts[0].max_new_tokens = 19;
  check_logits_against_whole_passes(trainer, prompts, trainer.generate(prompts, {.return_logits = true}));
}

TEST_CASE("a seed gives the same samples in every random placement and batch") {
  constexpr Index longest = 40;
  const std::vector<Prompt> prompts = random_prompts({16, 3, 21}, 18, 2);
  const Sampling sampling{.repetition_penalty = 1.3,
                          .temperature = 0.9,
                          .top_k = 40,
                          .top_p = 0.95,
                          .seed = 7,
                          .stop_tokens = {3, 17, 40, 77}};
  for (const bool tied : {false, true}) {
    LanguageModel model = tied ? mixture_model(true) : model_of_all_mixers(false);
    if (tied) {
      model.tuning.lora = Lora{2, 4, {"gate_up_proj", "q_proj"}};
      model.tuning.expanders = expanders_for<TestBackend, float, Int4Encoding>();
      model.tuning.encoding = [](const Param& matrix) {
        return matrix.projection ? AnyEncoding(Int4Encoding{}) : AnyEncoding();
      };
    }
    std::vector<Completion> expected;
    for (int trial = 0; trial <= trials(4); ++trial) {
      CAPTURE(tied);
      CAPTURE(trial);
      const Random random = Random(tied ? 1 : 2).fork(trial);
      TrainerOptions options{.batch_size = 1, .seq_len = longest, .threads = 1};
      options.disk = std::filesystem::temp_directory_path();
      if (trial > 0) options.plan = random_plan(random, 1);
      if (trial > 0) options.generation = random_generation(random.fork("generation"), longest);
      const auto backend = make_test_backend();
      MixedTrainer<float> trainer(*backend, model, test_adamw, options);
      // Adapters start as zeros, so some get other values.
      for (const Param& tensor : trainer.parameters().tensors()) {
        if (tensor.name.find("lora_B") == std::string::npos) continue;
        trainer.parameters().write(tensor.name, 0, view_of(random_values(tensor.size(), 5, 0.2F)));
      }

      const std::vector<Completion> completions = trainer.generate(prompts, sampling);
      if (trial == 0) {
        expected = completions;
        check_against_whole_pass(trainer, longest, prompts, completions);
        CHECK(completions[0].tokens != completions[1].tokens);
      }
      check_same_completions(completions, expected);
    }
  }
}

TEST_CASE("sequences wait in a full cache, and none is cut") {
  const auto backend = make_test_backend();
  MixedTrainer<float> trainer(*backend, model_of_all_mixers(true), test_adamw,
                              {.batch_size = 1, .seq_len = 4});
  const std::vector<Prompt> prompts = random_prompts({5, 2}, 30, 2);
  const Sampling sampling{.repetition_penalty = 1.2, .seed = 3};
  GenerationProgress progress;
  const std::vector<Completion> expected = trainer.generate(prompts, sampling, keeping_progress(progress));
  CHECK(progress.prefill_tokens == 7);
  CHECK(progress.passes == 30);

  Decoder decoder =
      trainer.decoder({.sequences = 4, .longest = 35, .choices = {.sequences = 4, .cache_tokens = 64}});
  check_same_completions(decoder.generate(prompts, sampling, keeping_progress(progress)), expected);
  CHECK(progress.preemptions > 0);
  CHECK(progress.new_tokens == 4 * 30);
}

TEST_CASE("a batch of more sequences than have logits at once gives each what it gets alone") {
  const auto backend = make_test_backend();
  MixedTrainer<float> trainer(*backend, mixed_model(true), test_adamw, {.batch_size = 1, .seq_len = 4});
  const Index samples = detail::DecoderSizes::logit_rows + 2;
  std::vector<Prompt> prompts = random_prompts({2}, 2, samples);
  Decoder decoder = trainer.decoder({.sequences = samples, .longest = 4, .choices = {.sequences = samples}});
  const std::vector<Completion> all = decoder.generate(prompts);
  prompts[0].first_sample = samples - 3;
  prompts[0].samples = 3;
  check_same_completions(decoder.generate(prompts), {all.end() - 3, all.end()});
}

TEST_CASE("a pass with several rows of prefill gives each prompt what it gets alone") {
  LanguageModel model = mixture_model(true);
  blocks_of(model) = {blocks_of(model).back()};
  const auto backend = make_test_backend();
  MixedTrainer<float> trainer(*backend, model, test_adamw, {.batch_size = 1, .seq_len = 52});
  const Index sequences = detail::DecoderSizes::packed_row / 50 + 2;
  const std::vector<Prompt> prompts = random_prompts(std::vector<Index>(sequences, 50), 2);
  const GenerationChoices choices{
      .sequences = sequences, .pass_tokens = 5000, .cache_tokens = 64 * sequences};
  GenerationProgress progress;
  const std::vector<Completion> all =
      trainer.decoder({.sequences = sequences, .longest = 52, .choices = choices})
          .generate(prompts, {}, keeping_progress(progress));
  CHECK(progress.passes == 2);
  check_against_whole_pass(trainer, 52, prompts, {all.end() - 3, all.end()});
}

TEST_CASE(
    "a sequence takes LongRoPE's factors by the length that it may reach, also in a prefill in pieces") {
  LanguageModel model = mixed_model(false);
  for (AnyBlock& block : std::span(blocks_of(model)).subspan(1)) {
    block.long_context = {.threshold = 4, .tile_tokens = 5, .head_groups = 2};
    std::get<Attention>(block.mixer).rope = Rope{.scaling = RopeScaling::longrope,
                                                 .original_length = 8,
                                                 .short_factors = {{1, 1, 1}},
                                                 .long_factors = {{8, 8, 8}}};
  }
  const auto backend = make_test_backend();
  MixedTrainer<float> trainer(*backend, model, test_adamw, {.batch_size = 1, .seq_len = 9});
  // The last new token never goes through the model, so the first prompt just stays within 8 positions.
  const std::vector<Prompt> prompts = random_prompts({4, 5}, 5, 2);
  check_against_whole_pass(trainer, 9, prompts, trainer.generate(prompts));
}

TEST_CASE("the repetition penalty counts the tokens of the prompt and of the completion") {
  const auto backend = make_test_backend();
  MixedTrainer<float> trainer(*backend, mixed_model(true), test_adamw, {.batch_size = 1, .seq_len = 4});
  const std::vector<Prompt> prompts = random_prompts({30, 2}, 12);
  constexpr float penalty = 1.5F;
  // The second prompt takes the slot of the first, whose tokens it must not count.
  Decoder decoder = trainer.decoder({.sequences = 1, .longest = 42});
  Index changed_choices = 0;
  for (const Completion& completion :
       decoder.generate(prompts, {.repetition_penalty = penalty, .temperature = 0, .return_logits = true})) {
    for (Index i = 0; i < 12; ++i) {
      const HostView<const float> logits =
          view_of(completion.logits).slice(i * mixed_vocabulary, mixed_vocabulary);
      std::vector<float> scores(logits.begin(), logits.end());
      for (const Token seen : text_of(prompts, completion, i))
        view_of(scores)[seen] = logits[seen] < 0 ? logits[seen] * penalty : logits[seen] / penalty;
      const Token chosen = view_of(completion.tokens)[i];
      CHECK(chosen == std::ranges::max_element(scores) - scores.begin());
      changed_choices += logits[chosen] < *std::max_element(logits.begin(), logits.end()) ? 1 : 0;
    }
  }
  CHECK(changed_choices > 0);
}

TEST_CASE("a trainer generates with its newest weights between steps, which that leaves as they were") {
  constexpr Index length = 12;
  const std::vector<Batch> batches = random_batches(2, length);
  const std::vector<Prompt> prompts = random_prompts({4, 6}, 6);
  const LanguageModel model = mixture_model(false);
  for (int trial = 0; trial < trials(2); ++trial) {
    CAPTURE(trial);
    TrainerOptions options{.batch_size = 2, .seq_len = length, .threads = 2};
    options.disk = std::filesystem::temp_directory_path();
    options.plan = random_plan(Random(30).fork(trial), 2);
    const Run plain = streamed_run(model, options, batches);
    if (trial == 0) options.generation = random_generation(Random(31), length);
    const auto backend = make_test_backend();
    MixedTrainer<float> trainer(*backend, model, test_adamw, options);
    std::vector<double> losses;
    for (const Batch& batch : batches) {
      losses.push_back(trainer.step(batch, test_rate).loss);
      check_against_whole_pass(trainer, length, prompts, trainer.generate(prompts));
    }
    CHECK(relative_error(losses, plain.losses) <= 2e-5);
  }
}

TEST_CASE("generating in bf16 stays close to the whole forward pass") {
  const auto backend = make_test_backend();
  MixedTrainer<bf16> trainer(*backend, mixed_model(true), test_adamw, {.batch_size = 1, .seq_len = 24});
  const std::vector<Prompt> prompts = random_prompts({3, 14}, 10, 2);
  check_against_whole_pass(trainer, 24, prompts, trainer.generate(prompts), 4 * rounding_error<bf16>);
}

TEST_CASE(
    "completions stream to the caller, end at stop tokens and at the last position, and can be stopped") {
  const auto backend = make_test_backend();
  MixedTrainer<float> trainer(*backend, mixed_model(false), Frozen{},
                              {.generation = GenerationOptions{.sequences = 2, .longest = 12}});
  const std::vector<Prompt> prompts = random_prompts({3, 9, 4}, 6);
  const std::vector<float> logits = trainer.predict(prompts[0].tokens);
  Decoder decoder = trainer.decoder();
  const std::vector<Completion> whole = decoder.generate(prompts, {.temperature = 0});
  CHECK(whole[0].tokens[0] == std::ranges::max_element(logits) - logits.begin());
  CHECK(whole[0].tokens.size() == 6);
  CHECK(whole[1].tokens.size() == 3);
  CHECK(whole[1].finish_reason == FinishReason::length);
  CHECK_THROWS_AS(trainer.parameters(), InvalidArgument);
  CHECK_THROWS_AS(trainer.decoder(), InvalidArgument);

  // Every token and every end is reported once.
  std::vector<Completion> streamed(3);
  const GenerationCallbacks streaming{
      .on_token =
          [&](const Completion& now) { view_of(streamed)[now.prompt].tokens.push_back(now.tokens.back()); },
      .on_finish =
          [&](const Completion& now) {
            view_of(streamed)[now.prompt].log_probabilities = now.log_probabilities;
            view_of(streamed)[now.prompt].finish_reason = now.finish_reason;
          }};
  const Token stop = whole[0].tokens[2];
  const std::vector<Completion> stopped =
      decoder.generate(prompts, {.temperature = 0, .stop_tokens = {stop}}, streaming);
  check_same_completions(streamed, stopped);
  const auto end = std::ranges::find(whole[0].tokens, stop) + 1;
  CHECK(stopped[0].tokens == std::vector<Token>(whole[0].tokens.begin(), end));
  CHECK(stopped[0].finish_reason == FinishReason::stop);

  // A caller that stops or throws leaves the decoder as it was.
  const std::vector<Completion> begun =
      decoder.generate(prompts, {.temperature = 0},
                       {.on_progress = [](const GenerationProgress& now) { return now.passes < 2; }});
  CHECK(begun[0].tokens == std::vector<Token>(whole[0].tokens.begin(), whole[0].tokens.begin() + 2));
  CHECK(begun[0].finish_reason == FinishReason::unfinished);
  CHECK(begun[2].tokens.empty());
  const GenerationCallbacks throwing{
      .on_token = [](const Completion&) { throw std::runtime_error("enough"); }};
  CHECK_THROWS_WITH(decoder.generate(prompts, {}, throwing), "enough");
  check_same_completions(decoder.generate(prompts, {.temperature = 0}), whole);
}

TEST_CASE("wrong prompts and sampling are refused before anything is generated") {
  const auto backend = make_test_backend();
  MixedTrainer<float> trainer(*backend, mixed_model(true), test_adamw, {.batch_size = 1, .seq_len = 4});
  Index tokens = 0;
  const GenerationCallbacks counting{.on_token = [&](const Completion&) { ++tokens; }};
  CHECK_THROWS_WITH(trainer.generate(random_prompts({2, 128}, 1), {}, counting),
                    "prompt 1 has 128 tokens, which leaves no room for a new one among 128 positions");
  for (const Prompt& prompt :
       {Prompt{}, Prompt{.tokens = {mixed_vocabulary}}, Prompt{.tokens = {1}, .samples = 0},
        Prompt{.tokens = {1}, .max_new_tokens = 0}}) {
    CHECK_THROWS_AS(trainer.generate({prompt}, {}, counting), InvalidArgument);
  }
  CHECK_THROWS_AS(trainer.decoder(), InvalidArgument);
  const std::vector<Prompt> prompts = random_prompts({2}, 2);
  {
    Decoder decoder = trainer.decoder({.longest = 4});
    for (const Sampling& sampling :
         {Sampling{.temperature = -1}, Sampling{.repetition_penalty = 0}, Sampling{.top_k = -1},
          Sampling{.top_p = 1.5}, Sampling{.min_p = -0.1}, Sampling{.stop_tokens = {-1}},
          Sampling{.vocabulary = mixed_vocabulary + 1}}) {
      CHECK_THROWS_AS(decoder.generate(prompts, sampling, counting), InvalidArgument);
    }
  }
  CHECK(tokens == 0);
  CHECK(trainer.generate({}).empty());

  // The model has 128 positions, whatever the prompt allows.
  CHECK(trainer.generate(random_prompts({126}, std::numeric_limits<Index>::max())).at(0).tokens.size() == 2);

  trainer.parameters().write("model.norm.weight", 0,
                             view_of(std::vector<float>(18, std::numeric_limits<float>::quiet_NaN())));
  CHECK_THROWS_AS(trainer.generate(prompts), NumericError);
}

}  // namespace
}  // namespace megatrain::test
