// Frozen groups, adapters, and groups with optimizers of their own.
#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "engine/plain_loop.hpp"
#include "support/backend.hpp"

namespace megatrain::test {
namespace {

LanguageModel tuned_model(bool tied, Tuning tuning) {
  LanguageModel model = mixed_model(tied);
  model.tuning = std::move(tuning);
  return model;
}

Plan random_group_plan(std::uint64_t seed, bool table_on_device) {
  Plan plan = random_plan(Random(seed), 4);
  Index draws = 0;
  for (TilePlan& tile : plan.tiles)
    tile.small_tier = static_cast<Tier>(Random(seed).fork("small").below(draws++, 3));
  if (table_on_device) plan.tiles[0].tier = Tier::device;
  return plan;
}

Index bytes_for(const Forecast& forecast, const std::string& name) {
  Index bytes = 0;
  for (const auto* tier :
       {&forecast.gpu_allocations, &forecast.host_allocations, &forecast.disk_allocations}) {
    for (const Allocation& allocation : *tier) bytes += allocation.name == name ? allocation.bytes : 0;
  }
  return bytes;
}

/// Whether it freezes is known only at run time.
struct SometimesFrozen : AdamW {
  bool frozen = false;
};

struct NeverFrozen : AdamW {
  static constexpr bool frozen = false;
};

TEST_CASE("every random placement of a tuned model gives the plain loop's norms and weights") {
  const std::vector<Tuning> tunings{
      {.lora = Lora{3}},
      {.lora = Lora{2, 8, {"v_proj", "c_fc"}}, .unfreeze = {"*embed*", "layers.2.*.bias"}},
      {.freeze = {"model.embed*", "positions.*", "layers.0.*", "layers.1.*", "*q_proj*"}},
      {.freeze = {"layers.1.*", "layers.2.*", "layers.3.*", "model.norm*"}},
      {.freeze = {"*"}, .unfreeze = {"model.norm*"}}};
  const auto batches = random_batches(4, 7);
  std::uint64_t seed = 100;
  for (const Tuning& tuning : tunings) {
    for (const double clip : {0.0, 0.05}) {
      const LanguageModel model = tuned_model(clip > 0, tuning);
      const bool per_tensor = &tuning == &tunings[1];
      const AnyOptimizer optimizer = per_tensor ? AnyOptimizer(Adafactor{.weight_decay = 0.1}) : test_adamw;
      const Run expected = plain_run(model, clip, batches, optimizer);
      for (int trial = 0; trial < trials(3); ++trial, ++seed) {
        CAPTURE(seed);
        const Run run = streamed_run(model, {.clip = clip, .plan = random_group_plan(seed, per_tensor)},
                                     batches, optimizer);
        check_same_run(run, expected, per_tensor ? 1e-4 : 2e-5);
        // Not even weight decay touches what is frozen.
        for (const Param& tensor : tensors_of(model.layouts()))
          CHECK((run.after.at(tensor.name) == run.before.at(tensor.name)) == tensor.group.frozen);
      }
    }
  }
}

TEST_CASE("Muon gives the same bits wherever its state lies") {
  const auto batches = random_batches(4, 7);
  const Optimizers rules{test_adamw, Muon{}};
  std::uint64_t seed = 300;
  for (const double clip : {0.0, 0.5}) {
    LanguageModel model = mixture_model(false);
    model.tuning = {.freeze = {"*"}, .unfreeze = {"*_proj.weight", "*.up.weight"}, .rule = block_matrices()};
    for (int trial = 0; trial < 2; ++trial, ++seed) {
      CAPTURE(seed);
      Plan plan = random_plan(Random(seed), 4);
      if (trial == 0) plan.waves = 1;
      const Run run = run_with<float>(model, {.clip = clip, .plan = plan}, batches, rules);
      for (TilePlan& tile : plan.tiles) tile.tier = Tier::device;
      CHECK(run.after != run.before);
      for (const auto& tensor : run_with<float>(model, {.clip = clip, .plan = plan}, batches, rules).after)
        CHECK_MESSAGE(relative_error(run.after.at(tensor.first), tensor.second) == 0, tensor.first);
    }
  }
  CHECK_THROWS_WITH(plan_training(mixed_model(false), Muon{}, DType::bf16, {1, 8}, Machine{}),
                    doctest::Contains("Muon takes matrices"));
}

TEST_CASE("each group follows its own optimizer, under one norm") {
  const auto rule = [](const Param& param) { return param.projection ? 1 : param.decays() ? 0 : 2; };
  const std::vector<AnyOptimizer> rules{test_adamw, Adafactor{.weight_decay = 0.1},
                                        AdamW{.beta1 = 0.5, .epsilon = 0.1}};
  const auto batches = random_batches(4, 7);
  std::uint64_t seed = 200;
  for (const double clip : {0.0, 0.5}) {
    const LanguageModel model = tuned_model(clip > 0, {.freeze = {"*k_proj*"}, .rule = rule});
    const Run expected =
        PlainLoop(model, streamed_run(mixed_model(clip > 0), {}, {batches[0]}).before, clip, rules)
            .run(batches);
    for (int trial = 0; trial < 4; ++trial, ++seed) {
      CAPTURE(seed);
      Plan plan = random_group_plan(seed, false);
      if (trial == 0) plan.waves = 1;
      check_same_run(run_with<float>(model, {.clip = clip, .plan = plan}, batches, rules), expected, 1e-4);
    }
  }
  CHECK_THROWS_WITH(
      plan_training(tuned_model(false, {.rule = rule}), AdamW{}, DType::bf16, {1, 8}, Machine{}),
      doctest::Contains("optimizer number"));
}

TEST_CASE("a frozen weight costs two bytes, and backward stops at the lowest trained tile") {
  const TrainerOptions options{
      .batch_size = 2, .seq_len = 8, .choices = {.pure_streaming = true}, .trace = true};
  const LanguageModel model =
      tuned_model(false, {.freeze = {"*"}, .unfreeze = {"layers.3.input_layernorm.weight"}});
  const auto backend = make_test_backend();
  MixedTrainer<bf16> trainer(*backend, model, test_adamw, options);
  const TileStorage& frozen = trainer.parameters().storage_of("layers.3.mlp.up_proj.weight");
  CHECK(frozen.frozen);
  CHECK(frozen.weights.size == 2 * frozen.size());
  CHECK(frozen.remainders.size + frozen.moments.size == 0);
  CHECK(trainer.forecast().trainable_parameters == 18);
  CHECK(bytes_for(trainer.forecast(), "gradients") == 4096);  // One page.
  CHECK(bytes_for(trainer.forecast(), "gradient sums") == 4 * Layout::alignment);

  CHECK_FALSE(trainer.step(random_batch(2, 8, 1), test_rate).skipped());
  std::vector<std::string> backward, downloads;
  for (const TimelineSpan& span : trainer.take_timeline()) {
    if (span.name.starts_with("backward") && std::ranges::count(backward, span.name) == 0)
      backward.push_back(span.name);
    if (span.lane == "download" && !span.name.starts_with("activations")) downloads.push_back(span.name);
  }
  CHECK(backward == std::vector<std::string>{"backward 6", "backward 5"});
  CHECK(downloads == std::vector<std::string>{"gradient 5"});
}

TEST_CASE("an optimizer freezes only if its `frozen` is true, and then keeps no master") {
  const auto plan = [](const auto& optimizer) {
    return plan_training(mixed_model(false), optimizer, DType::bf16, {1, 8}, Machine{});
  };
  const Index all = mixed_model(false).parameters();
  CHECK(plan(NeverFrozen{}).trainable_parameters == all);
  CHECK(plan(SometimesFrozen{}).trainable_parameters == all);
  CHECK(plan(SometimesFrozen{{}, true}).trainable_parameters == 0);
  CHECK(bytes_for(plan(Frozen{}), "master remainders") == 0);
}

}  // namespace
}  // namespace megatrain::test
