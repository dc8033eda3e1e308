// Layers that stream in segments.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "engine/plain_loop.hpp"
#include "support/backend.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("every random placement of a mixture gives the plain loop's norms and weights") {
  // A key's bias has no true gradient without RoPE, and Adafactor would blow up its noise.
  const std::vector<Tuning> tunings{
      {},
      {.freeze = {"*c_attn.bias"}},
      {.lora = Lora{2, 4, {"gate_up_proj", "q_proj"}}, .unfreeze = {"*.3.down.*"}}};
  const auto batches = random_batches(4, 7);
  std::uint64_t seed = 300;
  for (const Tuning& tuning : tunings) {
    for (const double clip : {0.0, 0.05}) {
      LanguageModel model = mixture_model(clip > 0);
      model.tuning = tuning;
      const bool per_tensor = &tuning == &tunings[1];
      const AnyOptimizer optimizer = per_tensor ? AnyOptimizer(Adafactor{.weight_decay = 0.1}) : test_adamw;
      const Run expected = plain_run(model, clip, batches, optimizer);
      for (int trial = 0; trial < trials(3); ++trial, ++seed) {
        CAPTURE(seed);
        Plan plan = random_plan(Random(seed), 4);
        if (trial == 0) plan.waves = 1;
        if (per_tensor) plan.tiles[0].tier = Tier::device;
        check_same_run(streamed_run(model, {.clip = clip, .plan = plan}, batches, optimizer), expected,
                       per_tensor ? 1e-4 : 2e-5);
      }
    }
  }
}

TEST_CASE("an expert without tokens still gets its decay") {
  LanguageModel model = mixture_model(false);
  experts_of(model, 2).router.init = experts_of(model, 3).router.init = Init::zeros();
  model.tuning.freeze = {"*router*"};  // All logits stay equal, so all tokens take the first two experts.
  const Run run = streamed_run(model, {.clip = 0, .choices = {.pure_streaming = true}}, random_batches(4, 7));
  const double kept = std::pow(1 - test_rate * test_adamw.weight_decay, 3);
  const std::string name = "layers.2.experts.5.down.weight";
  std::vector<double> decayed;
  for (const float weight : run.before.at(name)) decayed.push_back(weight * kept);
  CHECK(relative_error(run.after.at(name), decayed) < 1e-6);
}

TEST_CASE("the buffers in transit do not grow with the number of experts") {
  const auto in_transit = [](Index experts) {
    LanguageModel model = mixture_model(false);
    blocks_of(model).pop_back();
    experts_of(model, 2).router.outputs[0].width = experts;
    experts_of(model, 2).expert = {{18, {{"up", 4096}}}, Activation::gelu, {4096, {{"down", 18}}}};
    const PlanChoices choices{.micro_batch = 1, .waves = 1, .ring_depth = 2, .pure_streaming = true};
    const Forecast forecast = plan_training(model, AdamW{}, DType::bf16,
                                            {.batch_size = 1, .seq_len = 8, .choices = choices}, Machine{});
    Index bytes = 0;
    for (const Allocation& part : forecast.gpu_allocations)
      bytes += part.name == "weight ring" || part.name.starts_with("gradient") ? part.bytes : 0;
    return static_cast<double>(bytes);
  };
  CHECK(in_transit(64) < 1.02 * in_transit(8));
}

TEST_CASE(
    "a loop of your own may go through the segments again, but not after they have given up their "
    "gradients") {
  const auto backend = make_test_backend();
  std::vector<Param> params;
  for (int i = 1; i <= 6; ++i)
    params.push_back({.name = std::to_string(i),
                      .shape = {1},
                      .init = {.mean = static_cast<float>(i)},
                      .group = {.segment = i}});
  std::vector<float> seen(3);
  TestPasses<float> passes(*backend, {Layout(params)}, {AdamW{}}, {.threads = 1});
  passes.forward(0, 1, [&](const BoundTile<float>& tile) {
    Index turn = 0;
    for (const int segment : {2, 6, 1}) {
      const auto weight = tile.weights.segment(segment)[static_cast<std::size_t>(segment - 1)];
      copy(passes.stream(), view_of(seen).slice(turn++, 1), weight.flat());
    }
    CHECK_THROWS_WITH(tile.weights[0], doctest::Contains("lies in segment 1"));
  });
  passes.synchronize();
  CHECK(seen == std::vector<float>{2, 6, 1});
  passes.begin_step(0.1);
  const auto twice = [](const BoundTile<float>& tile) {
    for (const int segment : {2, 1}) static_cast<void>(tile.grads.segment(segment));
  };
  CHECK_THROWS_WITH(passes.backward(0, 1, twice), doctest::Contains("each segment once"));
}

}  // namespace
}  // namespace megatrain::test
