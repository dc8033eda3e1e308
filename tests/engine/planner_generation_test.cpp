// The plan for generating, alone and beside that for training.
#include <doctest/doctest.h>

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "megatrain/cpu/backend.hpp"
#include "megatrain/encodings/builtin.hpp"
#include "megatrain/engine/planner.hpp"
#include "megatrain/engine/planning/cards.hpp"
#include "megatrain/io/models/architecture.hpp"
#include "megatrain/optim/adamw.hpp"
#include "megatrain/optim/frozen.hpp"

namespace megatrain::test {
namespace {

/// Eight layers of Qwen2.5-7B, whose weights take 5.5 GiB, and 64 answers of 128 tokens.
struct GeneratingModel {
  static constexpr Index layers = 8;

  LanguageModel model = preset_architecture("qwen2.5-7b").with_layers(layers).model();
  Machine machine{};
  GenerationOptions work{.sequences = 64, .prompt_tokens = 128, .new_tokens = 128};
  TrainerOptions options{};

  [[nodiscard]] Forecast only_generating(Index gpu_bytes) {
    options.budgets.gpu_bytes = gpu_bytes;
    options.generation = work;
    return plan_training(model, Frozen{}, DType::bf16, options, machine);
  }

  [[nodiscard]] Index weight_bytes() const { return 2 * model.parameters(); }
};

GenerationForecast generation_of(const Forecast& forecast) {
  INFO(forecast.problem);
  REQUIRE(forecast.fits);
  const GenerationForecast generation = forecast.generation.value_or(GenerationForecast{});
  REQUIRE(generation.fits);
  CHECK(generation.gpu_bytes <= forecast.idle_bytes);
  CHECK(forecast.gpu_bytes <= forecast.gpu_budget);
  return generation;
}

bool problem_has(const Forecast& forecast, const char* words) {
  return forecast.problem.find(words) != std::string::npos;
}

}  // namespace

TEST_CASE("a model that only generates, and fits, lies on the device alone and is replayed") {
  GeneratingModel given;
  const Forecast forecast = given.only_generating(24 * GiB);
  const GenerationForecast generation = generation_of(forecast);
  CHECK(generation.plan.graphs);
  CHECK(generation.plan.shape.sequences == 64);
  CHECK(generation.plan.shape.cache_tokens >= 64 * 256);
  CHECK(generation.streamed_bytes == 0);
  CHECK(generation.staying_tiles == given.layers + 2);
  CHECK(forecast.host_bytes < given.machine.host_runtime_bytes + 16 * MiB);
  CHECK(forecast.gpu_bytes < given.weight_bytes() + given.machine.gpu_runtime_bytes + 2 * GiB);
}

TEST_CASE("what does not fit streams, spread evenly, and a step is predicted to wait for the link") {
  GeneratingModel given;
  const Forecast forecast = given.only_generating(5 * GiB + 512 * MiB);
  const GenerationForecast generation = generation_of(forecast);
  CHECK_FALSE(generation.plan.graphs);
  CHECK(generation.plan.shape.sequences == 64);
  CHECK(generation.plan.ring_depth == 2);
  CHECK(generation.step_seconds ==
        doctest::Approx(static_cast<double>(generation.streamed_bytes) / generation.link_bandwidth));

  // The table is looked up on the host, the head stays, and no room is left for a further layer.
  const std::vector<Stay>& segments = generation.plan.segments;
  CHECK(segments.front() == Stay::streamed);
  CHECK(segments.back() == Stay::stored);
  const Index streamed_layers = std::count(segments.begin() + 1, segments.end(), Stay::streamed);
  REQUIRE(streamed_layers >= 3);
  CHECK(forecast.gpu_budget - forecast.gpu_bytes < generation.streamed_bytes / streamed_layers);
  CHECK(std::ranges::search_n(segments, 3, Stay::stored).empty());
}

TEST_CASE("the batch shrinks where its cache has no room") {
  GeneratingModel given;
  given.work = {.sequences = 1000, .prompt_tokens = 512, .new_tokens = 512};
  const GenerationForecast generation = generation_of(given.only_generating(10 * GiB));
  CHECK(generation.plan.shape.sequences < 1000);
  CHECK(generation.plan.shape.sequences > 100);
  CHECK(generation.plan.shape.cache_tokens >= generation.plan.shape.sequences * 1024);

  // Where steps wait for the link anyway, the cache counts on sequences that are not all at their full
  // length.
  const DecoderShape streamed = generation_of(given.only_generating(5 * GiB)).plan.shape;
  CHECK(streamed.cache_tokens < streamed.sequences * 1024);
  CHECK(streamed.cache_tokens >= streamed.sequences * 896);
}

TEST_CASE("encoded weights are expanded once as far as there is room") {
  GeneratingModel given;
  given.model.tuning.freeze = {"*"};
  given.model.tuning.encoding = frozen_format("nf4");
  const auto expanded_layers = [](const GenerationForecast& generation) {
    return std::ranges::count(generation.plan.segments, Stay::expanded);
  };
  const GenerationForecast roomy = generation_of(given.only_generating(24 * GiB));
  const GenerationForecast tight = generation_of(given.only_generating(6 * GiB + 512 * MiB));
  CHECK(expanded_layers(roomy) == given.layers);
  CHECK(expanded_layers(tight) < given.layers);
  CHECK(tight.plan.graphs);
  CHECK(tight.step_seconds > 1.3 * roomy.step_seconds);
}

TEST_CASE("weights that neither the device nor the host has room for stream from the disk") {
  GeneratingModel given;
  given.options.budgets.host_bytes = 5 * GiB;
  const Forecast refused = given.only_generating(4 * GiB);
  CHECK_FALSE(refused.fits);
  CHECK(problem_has(refused, "on disk: "));

  given.options.budgets.disk_bytes = 20 * GiB;
  const Forecast forecast = given.only_generating(4 * GiB);
  CHECK(forecast.disk_bytes > 0);
  CHECK(generation_of(forecast).step_seconds >=
        0.99 * static_cast<double>(forecast.disk_bytes) / given.machine.disk_read_bandwidth);
}

TEST_CASE("a sequence whose cache has no room is refused, with remedies that fit") {
  GeneratingModel given;
  given.work = {.sequences = 1, .prompt_tokens = 100, .new_tokens = 100'000};
  const Forecast refused = given.only_generating(4 * GiB);
  CHECK_FALSE(refused.fits);
  INFO(refused.problem);
  CHECK(problem_has(refused, "1 sequence of up to 100100 tokens"));
  CHECK(problem_has(refused, "of GPU memory: "));
  CHECK(problem_has(refused, "tokens with their answers: "));
  CHECK(given.only_generating(refused.gpu_bytes).fits);

  given.work.sequences = 0;
  CHECK_THROWS_WITH(static_cast<void>(given.only_generating(4 * GiB)),
                    doctest::Contains("number of sequences"));
}

TEST_CASE("training gives up memory to generation only if that is a part of its steps") {
  GeneratingModel given;
  given.work.new_tokens = 2048;
  TrainerOptions options{.batch_size = 1,
                         .seq_len = 128,
                         .clip = 0,
                         .budgets = {.gpu_bytes = 24 * GiB},
                         .choices = {.save_level = 0, .activations = Tier::device}};
  const auto plan = [&] { return plan_training(given.model, AdamW{}, DType::bf16, options, given.machine); };
  const Forecast alone = plan();
  CHECK_FALSE(alone.generation.has_value());

  given.work.sequences = 512;
  options.generation = given.work;
  const Forecast occasional = plan();
  CHECK(occasional.step_seconds == alone.step_seconds);

  given.work.rounds_per_step = 1;
  options.generation = given.work;
  const Forecast each_step = plan();
  CHECK(each_step.idle_bytes > occasional.idle_bytes);
  CHECK(each_step.step_seconds + generation_of(each_step).seconds <
        0.9 * (occasional.step_seconds + generation_of(occasional).seconds));

  // The quick prediction, by which remedies are tried, counts both the time and the memory of generating.
  const auto speed = [&] {
    return predicted_speed(given.model, AdamW{}, DType::bf16, options, given.machine);
  };
  const double step_seconds = each_step.step_seconds + generation_of(each_step).seconds;
  CHECK(speed().value_or(0) == doctest::Approx(128 / step_seconds));
  given.work.new_tokens = 10'000'000;
  options.generation = given.work;
  CHECK_FALSE(speed().has_value());
}

TEST_CASE("on the CPU backend a model that only generates is in memory once") {
  GeneratingModel given;
  given.machine = describe_machine(CpuBackend());
  given.machine.host_bytes = 8 * GiB;
  const Forecast forecast = given.only_generating(8 * GiB);
  const GenerationForecast generation = generation_of(forecast);
  CHECK(generation.streamed_bytes == 0);
  CHECK_FALSE(generation.plan.graphs);
}

}  // namespace megatrain::test
