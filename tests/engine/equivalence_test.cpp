// No way of cutting up or placing a step changes its result.
#include <cstdint>
#include <vector>

#include "engine/plain_loop.hpp"
#include "support/backend.hpp"

namespace megatrain::test {
namespace {

constexpr double active_clip = 0.5;

/// One row for each list of sample lengths, padded to `length`. Sample number n has the same tokens anywhere.
Batch batch_of_samples(const std::vector<std::vector<Index>>& rows, Index length) {
  Batch batch{detail::count(rows), length};
  std::uint64_t sample = 0;
  const auto append = [&](Index size, bool is_padding) {
    const auto ids = random_tokens(size + 1, mixed_vocabulary, is_padding ? 99 : sample++);
    for (Token i = 0; i < size; ++i) {
      batch.tokens.push_back(view_of(ids)[i]);
      batch.targets.push_back(is_padding ? no_target : view_of(ids)[i + 1]);
      batch.positions.push_back(i);
    }
    if (is_padding) batch.padding += size;
  };
  for (const auto& row : rows) {
    for (const Index size : row) append(size, false);
    append((length - detail::count(batch.tokens) % length) % length, true);
  }
  return batch;
}

}  // namespace

TEST_CASE("the streamed trainer matches a plain loop for every ring depth and micro-batch split") {
  const auto batches = random_batches(5, 9);
  for (const bool tied : {false, true}) {
    const double clip = tied ? active_clip : 0;
    const LanguageModel model = mixed_model(tied);
    const Run expected = plain_run(model, clip, batches);
    REQUIRE(expected.norms.back() > active_clip);
    for (const int depth : {1, 2, 3}) {
      for (Index micro_batch = 1; micro_batch <= 5; ++micro_batch) {
        INFO("tied ", tied, ", depth ", depth, ", micro-batch ", micro_batch);
        const PlanChoices choices{.micro_batch = micro_batch,
                                  .waves = 1,
                                  .ring_depth = depth,
                                  .save_level = 0,
                                  .activations = Tier::host,
                                  .pure_streaming = true};
        check_same_run(streamed_run(model, {.clip = clip, .choices = choices}, batches), expected);
      }
    }
  }
}

TEST_CASE("every random placement gives the plain loop's norms and weights") {
  const auto batches = random_batches(4, 7);
  std::uint64_t seed = 0;
  for (const bool tied : {false, true}) {
    for (const double clip : {0.0, active_clip}) {
      const LanguageModel model = mixed_model(tied);
      const Run expected = plain_run(model, clip, batches);
      for (int trial = 0; trial < trials(10); ++trial, ++seed) {
        CAPTURE(seed);
        const TrainerOptions options{.clip = clip,
                                     .plan = random_plan(Random(seed), 4),
                                     .overlap_updates = trial != 0,
                                     .trace = trial == 1};
        check_same_run(streamed_run(model, options, batches), expected);
      }
    }
  }
}

TEST_CASE("every random budget is kept and gives the plain loop's result, or is refused") {
  const auto batches = random_batches(6, 16);
  const Machine machine = describe_machine(*make_test_backend());
  int trained = 0;
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    const LanguageModel model = mixed_model(seed % 2 == 0);
    TrainerOptions options{.batch_size = 6, .seq_len = 16, .clip = seed < 2 ? active_clip : 0};
    const Run expected = plain_run(model, options.clip, batches);
    const Forecast roomy = plan_training(model, AdamW{}, DType::fp32, options, machine);
    const Index buffers = roomy.gpu_bytes - machine.gpu_runtime_bytes;
    for (Index trial = 0; trial < 4; ++trial) {
      INFO("seed ", seed, ", trial ", trial);
      options.budgets.gpu_bytes = machine.gpu_runtime_bytes + 1 + Random(seed).below(trial, buffers);
      const Forecast forecast = plan_training(model, AdamW{}, DType::fp32, options, machine);
      if (!forecast.fits) {
        CHECK_THROWS_AS(streamed_run(model, options, batches), OutOfMemory);
        continue;
      }
      CHECK(forecast.gpu_bytes <= options.budgets.gpu_bytes);
      check_same_run(streamed_run(model, options, batches), expected);
      ++trained;
    }
  }
  CHECK(trained >= 4);
}

TEST_CASE("in bf16 placements differ by rounding alone, and stay near fp32") {
  const auto batches = random_batches(4, 7);
  const LanguageModel model = mixed_model(true);
  const Run exact = plain_run(model, active_clip, batches);
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    CAPTURE(seed);
    const TrainerOptions options{.clip = active_clip, .plan = random_plan(Random(seed), 4)};
    check_same_run(streamed_run<bf16>(model, options, batches), exact, 0x1p-6);
  }
}

TEST_CASE("samples of 11 and 101 tokens give one gradient, however they are split or packed") {
  const LanguageModel model = mixed_model(false);
  const std::vector<Batch> apart(2, batch_of_samples({{11}, {101}}, 112));
  const std::vector<Batch> packed(2, batch_of_samples({{11, 101}}, 112));
  const Run expected = plain_run(model, active_clip, packed);
  check_same_run(streamed_run(model, {.clip = active_clip}, packed), expected);
  for (const PlanChoices& choices : {PlanChoices{.micro_batch = 2}, PlanChoices{.micro_batch = 1, .waves = 1},
                                     PlanChoices{.micro_batch = 1, .waves = 2, .pure_streaming = true}}) {
    check_same_run(streamed_run(model, {.clip = active_clip, .choices = choices}, apart), expected);
  }
}

TEST_CASE("the optimizer's thread count changes no bit") {
  const auto run = [](int threads) {
    const PlanChoices choices{.micro_batch = 2, .waves = 1, .save_level = 1, .pure_streaming = true};
    return streamed_run<bf16>(mixed_model(false), {.threads = threads, .choices = choices},
                              random_batches(3, 8));
  };
  CHECK(run(1).after == run(5).after);
}

}  // namespace megatrain::test
