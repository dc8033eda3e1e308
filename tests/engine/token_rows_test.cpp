// Trained rows of a frozen embedding and head. The plain loop writes them into its copy of the table, as PEFT
// does, so it shares none of their kernels with the engine.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "engine/plain_loop.hpp"
#include "megatrain/io/models/merging.hpp"
#include "support/backend.hpp"

namespace megatrain::test {
namespace {

constexpr const char* embedding_rows = "model.embed_tokens.token_adapter.trainable_tokens_delta";

/// The tokens with trained rows are frequent in it, as inputs and as targets. Token 77 never occurs.
Batch batch_with_markers(Index sequences, std::uint64_t seed) {
  Batch batch = random_batch(sequences, 7, seed);
  for (std::size_t i = 0; i < batch.tokens.size(); i += 3) {
    batch.tokens[i] = i % 2 == 0 ? 130 : 5;
    if (batch.targets[i] != no_target) batch.targets[i] = i % 4 == 0 ? 5 : 64;
  }
  std::ranges::replace(batch.tokens, 77, 78);
  return batch;
}

LanguageModel model_with_rows(bool tied) {
  LanguageModel model = mixed_model(tied);
  model.input.scale = 1.5F;
  model.tuning = {.lora = Lora{2, 4, {"v_proj"}}, .token_rows = {.embedding = {130, 5, 77}}};
  if (!tied) model.tuning.token_rows.head = {64, 5};
  return model;
}

Plan plan_with_table_in(Tier table, Tier rows, std::uint64_t seed) {
  Plan plan = random_plan(Random(seed), 4);
  plan.tiles.front().tier = table;
  plan.tiles.front().small_tier = plan.tiles.back().small_tier = rows;
  return plan;
}

TEST_CASE("trained token rows give the plain loop's norms and weights, wherever they and their table lie") {
  const std::vector<Batch> batches{batch_with_markers(4, 1), batch_with_markers(4, 2),
                                   batch_with_markers(3, 3)};
  const std::vector<Tier> tiers{Tier::device, Tier::host, Tier::disk};
  std::uint64_t seed = 900;
  for (const bool tied : {false, true}) {
    for (const double clip : {0.0, 0.05}) {
      const LanguageModel model = model_with_rows(tied);
      for (const bool per_tensor : {false, true}) {
        const AnyOptimizer optimizer = per_tensor ? AnyOptimizer(Adafactor{.weight_decay = 0.1}) : test_adamw;
        const Run expected = plain_run(model, clip, batches, optimizer);
        for (std::size_t trial = 0; trial < 3; ++trial, ++seed) {
          CAPTURE(seed);
          Plan plan = plan_with_table_in(per_tensor ? Tier::device : tiers[trial],
                                         tiers[(trial + seed / 6) % 3], seed);
          if (trial == 1) plan.waves = 1;
          const Run run = streamed_run(model, {.clip = clip, .plan = plan}, batches, optimizer);
          check_same_run(run, expected, per_tensor ? 1e-4 : 2e-5);
          for (const Param& tensor : tensors_of(model.layouts()))
            CHECK((run.after.at(tensor.name) == run.before.at(tensor.name)) == tensor.group.frozen);
        }
      }
    }
  }
}

TEST_CASE("a model may have more trained rows than one kernel's arguments hold") {
  LanguageModel model = mixed_model(true);
  model.input.vocabulary = model.head.vocabulary = 304;
  std::vector<Token> ids(300);
  std::iota(ids.rbegin(), ids.rend(), 2);
  model.tuning = {.freeze = {"*"}, .unfreeze = {"*trainable_tokens*"}, .token_rows = {.embedding = ids}};
  const auto batches = random_batches(2, 7);
  check_same_run(streamed_run(model, {}, batches), plain_run(model, 1, batches));
}

TEST_CASE("a trained row that is not looked up, or is the padding token's, only decays") {
  LanguageModel model = model_with_rows(false);
  model.input.padding_token = 5;
  const Run run = streamed_run(model, {}, {batch_with_markers(2, 1)});
  const auto row = [&](const Tensors& tensors, const char* name, Index number) {
    const auto first = tensors.at(name).begin() + number * model.width();
    return std::vector<double>(first, first + model.width());
  };
  for (const auto& [place, id] : {std::pair{0, 130}, std::pair{1, 5}, std::pair{2, 77}}) {
    std::vector<double> decayed = row(run.before, "model.embed_tokens.weight", id);
    CHECK(row(run.before, embedding_rows, place) == decayed);
    for (double& value : decayed) value *= 1 - test_rate * test_adamw.weight_decay;
    CHECK((relative_error(row(run.after, embedding_rows, place), decayed) < 1e-6) == (id != 130));
  }
}

TEST_CASE("a model with trained rows and adapters of several ranks acts as its merged weights do") {
  const Batch batch = batch_with_markers(2, 1);
  const TrainerOptions options{.batch_size = 2, .seq_len = 7};
  for (const bool tied : {false, true}) {
    CAPTURE(tied);
    const LanguageModel plain = mixture_model(tied);
    LanguageModel model = plain;
    model.tuning = model_with_rows(tied).tuning;
    model.tuning.lora = Lora{.rank = 2,
                             .targets = {"q_proj", "k_proj", "v_proj", "c_attn", "gate_up_proj", "down"},
                             .ranks = {{"q_proj", 5}, {"c_attn", 1}, {"layers.3.experts.gate_up_proj", 4}},
                             .alphas = {{"k_proj", 1}, {"gate_up_proj", 3}}};
    const auto backend = make_test_backend();
    MixedTrainer<float> tuned(*backend, model, test_adamw, options),
        whole(*backend, plain, test_adamw, options);
    const double at_first = whole.evaluate(batch).loss_sum;
    CHECK(tuned.evaluate(batch).loss_sum == doctest::Approx(at_first).epsilon(1e-5));

    for (int step = 0; step < 3; ++step) tuned.step(batch, 0.05);
    const ParameterStore& store = tuned.parameters();
    whole.parameters().fill(merged(store.tensors(), store.source()));
    const double trained = tuned.evaluate(batch).loss_sum;
    CHECK(trained < 0.95 * at_first);
    CHECK(whole.evaluate(batch).loss_sum == doctest::Approx(trained).epsilon(1e-5));
    CHECK(relative_error(tuned.predict({130, 9, 5}), whole.predict({130, 9, 5})) < 1e-4);

    // A step on preferences trains the rows as well.
    const std::vector<float> before = tuned.parameters().read(embedding_rows);
    Batch pair = batch;
    pair.positions.clear();
    const Dpo dpo{.pairs = {{0, 1}}};
    const double margin = dpo.margin(dpo.pairs[0], whole.log_probabilities(pair));
    const StepResult result = tuned.step(pair, test_rate, dpo);
    CHECK(dpo.margin(dpo.pairs[0], result.log_probabilities) == doctest::Approx(margin).epsilon(1e-4));
    CHECK(tuned.parameters().read(embedding_rows) != before);
  }
}

TEST_CASE("merging replaces trained rows in any piece of their table") {
  const std::vector<Param> tensors = tensors_of(model_with_rows(true).layouts());
  const TensorSource numbered = [](const Param& tensor, Index offset, HostView<float> values) {
    std::iota(values.begin(), values.end(), static_cast<float>(offset) + (tensor.rows_of ? 0.5F : 0.0F));
  };
  // Rows have 18 elements, and that of token 5 is the second of the trained ones.
  std::vector<float> piece(3);
  merged(tensors, numbered)(tensors[0], 89, view_of(piece));
  CHECK(piece == std::vector<float>{89, 18.5F, 19.5F});
  merged(tensors, numbered)(tensors[0], 106, view_of(piece));
  CHECK(piece == std::vector<float>{34.5F, 35.5F, 108});
}

TEST_CASE("in bf16, trained rows get nearly the gradient that they get in fp32") {
  for (const bool tied : {false, true}) {
    CAPTURE(tied);
    LanguageModel model = model_with_rows(tied);
    model.tuning.freeze = {"*lora*"};
    const std::vector<Batch> batches{batch_with_markers(4, 1)};
    const Run exact = streamed_run<float>(model, {}, batches),
              rounded = streamed_run<bf16>(model, {}, batches);
    CHECK(relative_error(rounded.norms, exact.norms) < 0.05);
    CHECK(relative_error(rounded.change(embedding_rows), exact.change(embedding_rows)) < 0.1);
  }
}

TEST_CASE("trained rows cost the memory of those rows, and not of their table's optimizer state") {
  LanguageModel model = model_with_rows(true);
  model.input.vocabulary = model.head.vocabulary = 1'000'000;
  const auto plan = [&] {
    return plan_training(model, AdamW{}, DType::bf16,
                         {.batch_size = 1, .seq_len = 8, .choices = {.pure_streaming = true}},
                         Machine{.gpu_bytes = 8 * GiB, .host_bytes = 64 * GiB});
  };
  const Forecast with_rows = plan();
  model.tuning.token_rows = {};
  const Forecast without = plan();
  REQUIRE((with_rows.fits && without.fits));
  CHECK(with_rows.trainable_parameters == without.trainable_parameters + 3 * model.width());
  // An fp32 copy of the table would have 72 MB.
  CHECK(with_rows.gpu_bytes + with_rows.host_bytes - without.gpu_bytes - without.host_bytes < 8 * MiB);
}

}  // namespace
}  // namespace megatrain::test
