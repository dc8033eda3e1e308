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

}  // namespace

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
