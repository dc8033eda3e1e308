// Whole steps with fp8 products, against the same in bf16.
#include <string>
#include <utility>
#include <vector>

#include "engine/fixtures.hpp"
#include "support/backend.hpp"

namespace megatrain::test {
namespace {

/// With biases, and weights stored either way round.
LanguageModel model_for_fp8(Tuning tuning) {
  constexpr Index width = 32;
  const LlamaBlock llama{.width = width,
                         .attention = {.heads = 2, .kv_heads = 1, .head_size = 16},
                         .mlp_width = 48,
                         .qkv_bias = true,
                         .init_deviation = 0.1F,
                         .output_init_deviation = 0.1F};
  LanguageModel model{
      TokenEmbedding{.vocabulary = mixed_vocabulary, .width = width, .init_deviation = 0.2F},
      LossHead{.vocabulary = mixed_vocabulary, .width = width, .init_deviation = 0.2F},
      {},
      Stack<AnyBlock>{"layers.{}.", {GptBlock{width, 2, 64, 1e-5F, 0.1F, 0.1F}.block(), llama.block()}}};
  model.tuning = std::move(tuning);
  return model;
}

/// Its first block divides its sequences and its heads, and its second has stages and a shared expert. No
/// fused attention takes heads of 12, so a run on a GPU has repeatable bits too.
LanguageModel repeatable_fp8_model(bool mlp_bias = false) {
  constexpr Index width = 32;
  const Init init = Init::normal(0.1F);
  const DenseBlock dense = LlamaBlock{.width = width,
                                      .attention = {.heads = 8, .kv_heads = 4, .head_size = 12},
                                      .mlp_width = 48,
                                      .mlp_bias = mlp_bias,
                                      .init_deviation = 0.1F,
                                      .output_init_deviation = 0.1F,
                                      .long_context = {.threshold = 4, .tile_tokens = 8, .head_groups = 2}}
                               .block();
  const Experts experts{.router = {width, {{"router", 4}}, false, init},
                        .expert = {.up = {width, {{"gate", 8}, {"up", 8}}, false, init},
                                   .down = {8, {{"down", width}}, false, init}},
                        .shared = dense.feed_forward};
  LanguageModel model{TokenEmbedding{.vocabulary = mixed_vocabulary, .width = width, .init_deviation = 0.2F},
                      LossHead{.vocabulary = mixed_vocabulary, .width = width, .init_deviation = 0.2F},
                      {},
                      Stack<AnyBlock>{"layers.{}.", {dense, dense.with(dense.mixer, experts)}}};
  model.tuning.fp8 = true;
  return model;
}

}  // namespace

TEST_CASE("a model that trains in fp8 generates in bf16") {
  const auto generated = [](bool fp8) {
    LanguageModel model = repeatable_fp8_model();
    model.tuning.fp8 = fp8;
    const auto backend = make_test_backend();
    MixedTrainer<bf16> trainer(*backend, model, test_adamw, {.batch_size = 1, .seq_len = 9});
    const Prompt prompt{.tokens = {4, 9, 2}, .max_new_tokens = 3};
    return trainer.generate({prompt}, {.temperature = 0, .return_logits = true}).at(0).logits;
  };
  CHECK(relative_error(generated(true), generated(false)) < rounding_error<bf16>);
}

TEST_CASE("keeping rounded weights for a visit or for a step changes no bit") {
  const LanguageModel model = repeatable_fp8_model();
  const std::vector batches{random_batch(4, 9, 1), random_batch(4, 9, 2)};
  for (const bool holds : {false, true}) {
    CAPTURE(holds);
    const auto run = [&](KeepRounded keeps) {
      const TilePlan tile{.save_level = holds ? 4 : 0, .keeps_rounded = keeps};
      const Plan plan{.micro_batch = 1, .waves = 2, .tiles = std::vector(4, tile), .holds = holds};
      return streamed_run<bf16>(model, {.plan = plan}, batches);
    };
    const Run expected = run(KeepRounded::call);
    check_same_run(run(KeepRounded::visit), expected, 0);
    check_same_run(run(KeepRounded::step), expected, 0);
  }
}

TEST_CASE("an MLP whose activation rounds to fp8 itself gives the bits of one that stores bf16") {
  // An MLP with biases takes the second way. They stay zero, and so add nothing.
  LanguageModel with_biases = repeatable_fp8_model(/*mlp_bias=*/true);
  LanguageModel without = repeatable_fp8_model();
  const std::vector batches{random_batch(2, 9, 1), random_batch(2, 9, 2)};
  const TrainerOptions options{.clip = 0, .choices = {.micro_batch = 1, .update = UpdateSite::host}};
  for (const std::vector<std::string>& frozen :
       {std::vector<std::string>{},
        {"*0.mlp.down_proj*", "*0.mlp.gate_proj*", "*1.mlp.gate*", "*1.mlp.up*"}}) {
    without.tuning.freeze = frozen;
    with_biases.tuning.freeze = frozen;
    with_biases.tuning.freeze.emplace_back("*.bias");
    const Run expected = streamed_run<bf16>(with_biases, options, batches);
    const Run fused = streamed_run<bf16>(without, options, batches);
    CHECK(fused.losses == expected.losses);
    for (const auto& [name, values] : fused.after) CHECK((values == expected.after.at(name)));
  }
}

TEST_CASE("fp8 products give bf16's steps up to their rounding, however the model is tuned") {
  const auto batches = random_batches(3, 13);
  for (Tuning tuning :
       {Tuning{}, Tuning{.lora = Lora{4}}, Tuning{.freeze = {"*k_proj*", "*c_fc.weight", "*up_proj*"}}}) {
    const TrainerOptions options{.choices = {.micro_batch = 2}};
    const Run exact = streamed_run<bf16>(model_for_fp8(tuning), options, batches);
    tuning.fp8 = true;
    const Run rounded = streamed_run<bf16>(model_for_fp8(tuning), options, batches);
    CHECK(rounded.losses != exact.losses);
    CHECK(relative_error(rounded.losses, exact.losses) < 0.01);
    CHECK(relative_error(rounded.norms, exact.norms) < 0.05);
    // A gradient has two bits of mantissa, and passes several products.
    for (const auto& entry : exact.after) {
      const std::string& name = entry.first;
      CAPTURE(name);
      CHECK(relative_error(rounded.change(name), exact.change(name)) < 0.3);
    }
  }
}

TEST_CASE("fp8 leaves out the head and adapters, and is refused where it would do nothing") {
  std::vector<std::string> rounded;
  for (const Param& tensor : tensors_of(model_for_fp8({.lora = Lora{16}, .fp8 = true}).layouts())) {
    if (tensor.projection && tensor.projection->fp8) rounded.push_back(tensor.name);
  }
  CHECK(rounded.size() == 4 + 7);
  CHECK_THROWS_WITH_AS(streamed_run<float>(model_for_fp8({.fp8 = true}), {}, random_batches(1, 4)),
                       doctest::Contains("computes in bf16"), InvalidArgument);
  LanguageModel odd = mixed_model(false);
  odd.tuning.fp8 = true;
  CHECK_THROWS_WITH_AS((void)odd.layouts(), doctest::Contains("multiples of 16"), InvalidArgument);
}

}  // namespace megatrain::test
