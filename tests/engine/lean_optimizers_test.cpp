// The optimizers that keep no fp32 master.
#include <cmath>
#include <cstdint>
#include <limits>
#include <memory>
#include <numeric>
#include <string>
#include <variant>
#include <vector>

#include "engine/plain_loop.hpp"
#include "support/backend.hpp"

namespace megatrain::test {
namespace {

/// Its first epsilon is large for the same reason as `test_adamw`'s.
constexpr Adafactor test_adafactor{.epsilon1 = 1e-3, .epsilon2 = 0.05, .weight_decay = 0.1};

std::vector<AnyOptimizer> lean_optimizers(AdamW adamw = test_adamw, Adafactor adafactor = test_adafactor) {
  return {AdamWBf16{adamw}, adafactor};
}

/// Another for each element and step, and of another size in each row.
MEGATRAIN_HOST_DEVICE inline float noisy_gradient(Index step, Index i, Index cols, float size) {
  return size * (Random(7).fork(step).uniform(i) - 0.5F) * static_cast<float>(1 + i / cols % 5);
}

struct AddGradient {
  Matrix<float> grads;
  Index step;
  float mean, noise;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const {
    grads.data[i] += mean + noisy_gradient(step, i, grads.cols, noise);
  }
};

/// Tiles of one tensor each, named by their numbers, whose gradients the test dictates.
template <Scalar T>
struct LeanPasses {
  std::unique_ptr<TestBackend> backend = make_test_backend();
  std::vector<Param> params;
  TestPasses<T> passes;

  LeanPasses(const AnyOptimizer& optimizer, const std::vector<std::vector<Index>>& shapes, Init init,
             double clip, Placement placement, int threads = 2, std::uint64_t seed = 0)
      : passes(*backend, layouts(shapes, init), {optimizer},
               {.clip = clip,
                .placements = std::vector(shapes.size(), placement),
                .threads = threads,
                .seed = seed}) {}

  std::vector<Layout> layouts(const std::vector<std::vector<Index>>& shapes, Init init) {
    std::vector<Layout> all;
    for (const auto& shape : shapes) {
      params.push_back({std::to_string(all.size()), shape, init});
      all.emplace_back(std::vector{params.back()});
    }
    return all;
  }

  StepOutcome step(Index number, double rate, float mean, float noise, Index bad_tile = -1) {
    passes.begin_step(rate);
    passes.backward(0, detail::count(params), [&](const BoundTile<T>& tile) {
      const float own = tile.index == bad_tile ? std::numeric_limits<float>::quiet_NaN() : mean;
      passes.stream().for_each(tile.grads[0].flat().size, AddGradient{tile.grads[0], number, own, noise});
    });
    return passes.end_step();
  }

  Tensors weights() { return weights_of(passes.parameters()); }
};

constexpr Placement lean_placements[] = {
    {Tier::host, UpdateSite::host}, {Tier::host, UpdateSite::device}, {Tier::device, UpdateSite::host}};

}  // namespace

TEST_CASE("before rounding, the lean rules give the plain loop's weights under every random placement") {
  const auto batches = random_batches(4, 7);
  std::uint64_t seed = 100;
  for (const AnyOptimizer& optimizer : lean_optimizers()) {
    const bool per_tensor = std::holds_alternative<Adafactor>(optimizer);
    for (const bool tied : {false, true}) {
      for (const double clip : {0.0, 0.5}) {
        const LanguageModel model = mixed_model(tied);
        const Run expected = plain_run(model, clip, batches, optimizer);
        for (int trial = 0; trial < trials(per_tensor ? 4 : 2); ++trial, ++seed) {
          CAPTURE(seed);
          Plan plan = random_plan(Random(seed), 4);
          if (per_tensor) plan.tiles[0].tier = Tier::device;
          if (trial % 2 == 0) plan.waves = 1;
          const TrainerOptions options{
              .clip = clip, .plan = plan, .overlap_updates = trial != 3, .trace = trial == 2};
          check_same_run(streamed_run(model, options, batches, optimizer), expected);
        }
      }
    }
  }
}

TEST_CASE("Adafactor is right across blocks, at both epsilons, and where its rate is capped") {
  for (const float noise : {1.F, 1e-4F, 1e-8F}) {
    CAPTURE(noise);
    const Adafactor rule{.threshold = noise == 1 ? 1.1 : 1, .weight_decay = 0.01};
    const double rate = noise == 1 ? 0.7 : 0.1;
    LeanPasses<float> run(rule, {{131, 523}, {128, 512}, {777}, {1, 5}, {70, 1}},
                          Init::normal(noise == 1 ? 1 : 1e-4F), 0, {});
    Run actual{.losses = {}, .norms = {}, .before = run.weights(), .after = {}};
    Run expected = actual;
    expected.after = expected.before;
    for (Index step = 1; step <= 3; ++step) run.step(step, rate, 0, noise);
    actual.after = run.weights();
    for (const Param& param : run.params) {
      PlainRule plain;
      for (Index step = 1; step <= 3; ++step) {
        std::vector<double> gradient;
        for (Index i = 0; i < param.size(); ++i)
          gradient.push_back(noisy_gradient(step, i, param.shape.back(), noise));
        plain.update(rule, param, expected.after[param.name], gradient, rate);
      }
    }
    check_same_run(actual, expected, 1e-6);
  }
}

TEST_CASE("in bf16 the lean rules stay near fp32, and evaluation sees their pending updates") {
  const auto batches = random_batches(3, 8);
  for (const AnyOptimizer& optimizer : lean_optimizers()) {
    const Run exact = plain_run(mixed_model(false), 0.5, batches, optimizer);
    const auto backend = make_test_backend();
    const TrainerOptions options{
        .batch_size = 3, .seq_len = 8, .clip = 0.5, .threads = 2, .choices = {.resident_tiles = 3}};
    MixedTrainer<bf16> trainer(*backend, mixed_model(false), optimizer, options);
    std::vector<double> losses;
    for (const Batch& batch : batches) {
      const Evaluation before = trainer.evaluate(batch);
      losses.push_back(trainer.step(batch, test_rate).loss);
      CHECK(losses.back() ==
            doctest::Approx(before.loss_sum / static_cast<double>(before.targets)).epsilon(1e-6));
    }
    CHECK(relative_error(losses, exact.losses) <= 0x1p-8);
    for (const auto& entry : weights_of(trainer.parameters())) {
      CAPTURE(entry.first);
      CHECK(relative_error(entry.second, exact.after.at(entry.first)) <=
            relative_error(exact.before.at(entry.first), exact.after.at(entry.first)) / 4 + 0x1p-7);
    }
    if (!backend->info().is_gpu) CHECK(backend->memory().used == trainer.forecast().gpu_bytes);
  }
}

TEST_CASE("the seed alone decides the rounding, not placement or threads") {
  // With these, the rule gives the same fp32 result everywhere, so only the random numbers could differ.
  const AdamW adamw{.beta1 = 0.5, .beta2 = 0, .epsilon = 0x1p-30, .weight_decay = 0};
  for (const AnyOptimizer& optimizer : lean_optimizers(adamw)) {
    const auto train = [&](Placement placement, int threads, std::uint64_t seed) {
      LeanPasses<bf16> run(optimizer, {{9, 401}, {9, 401}}, Init::ones(), 0, placement, threads, seed);
      run.step(1, 0x1p-9, 1, 0);
      return run.weights();
    };
    const Tensors first = train({}, 1, 0);
    CHECK(first.at("0") != first.at("1"));
    CHECK(train({}, 1, 1) != first);
    for (const Placement placement : lean_placements) CHECK(train(placement, 3, 0) == first);
  }
}

TEST_CASE("a gradient that is not finite changes no lean state") {
  for (const AnyOptimizer& optimizer : lean_optimizers()) {
    for (const Placement placement : lean_placements) {
      for (const double clip : {0.0, 1.0}) {
        const std::vector<std::vector<Index>> shapes{{5, 9}, {37}, {5, 9}, {37}};
        LeanPasses<bf16> run(optimizer, shapes, Init::ones(), clip, placement);
        LeanPasses<bf16> clean(optimizer, shapes, Init::ones(), clip, placement);
        run.step(1, 0.1, 0, 1);
        CHECK(run.step(2, 0.1, 0, 1, 2).updated_tiles == (clip == 0 ? 1 : 0));
        CHECK_FALSE(run.step(3, 0.1, 0, 1).skipped());
        clean.step(1, 0.1, 0, 1);
        clean.step(3, 0.1, 0, 1);
        for (const char* name : {"0", "1", "2"}) CHECK(run.weights().at(name) == clean.weights().at(name));
        CHECK((run.weights().at("3") == clean.weights().at("3")) == (clip > 0));
      }
    }
  }
}

TEST_CASE("1,000 steps at 1e-6 move rounded weights of 1.0 as far as fp32 ones, on average") {
  constexpr Index size = 4096;
  for (const AnyOptimizer& optimizer : lean_optimizers({.weight_decay = 0}, {})) {
    LeanPasses<bf16> run(optimizer, {{size}}, Init::ones(), 0, {Tier::device});
    for (Index step = 1; step <= 1000; ++step) run.step(step, 1e-6, 0.3F, 0);
    const std::vector<float> weights = run.weights().at("0");
    // Some 1,050 weights drop by a place of 2^-8, give or take 3%. Rounding to nearest would move none.
    CHECK(1 - std::accumulate(weights.begin(), weights.end(), 0.0) / size ==
          doctest::Approx(1e-3).epsilon(0.1).scale(0));
  }
}

TEST_CASE("without a master, the store rounds weights and moments to the nearest bf16") {
  for (const Placement placement : lean_placements) {
    LeanPasses<bf16> run(AdamWBf16{}, {{3}}, Init::ones(), 0, placement);
    ParameterStore& store = run.passes.parameters();
    std::vector<float> values{1.001F, -3.01F};
    store.write("0", 1, view_of(values));
    store.write_moment("0", 1, 1, view_of(values));
    CHECK(store.read("0") == std::vector{1.F, 1.F, -3.015625F});
    store.read_moment("0", 1, 1, view_of(values));
    CHECK(values == std::vector{1.F, -3.015625F});
    store.read_moment("0", 0, 1, view_of(values));
    CHECK(values == std::vector{0.F, 0.F});
    CHECK_THROWS_AS(store.read_moment("0", 2, 0, view_of(values)), InvalidArgument);
  }
}

TEST_CASE("Adafactor refuses bad settings, shapes and placements") {
  CHECK_THROWS_AS(LeanPasses<bf16>(Adafactor{.threshold = 0}, {{3}}, {}, 0, {}), InvalidArgument);
  CHECK_THROWS_AS(LeanPasses<bf16>(Adafactor{}, {{2, 3, 4}}, {}, 0, {}), InvalidArgument);
  const auto train = [](const TrainerOptions& options) {
    streamed_run(mixed_model(true), options, random_batches(2, 4), test_adafactor);
  };
  CHECK_THROWS_AS(train({.choices = {.pure_streaming = true}}), InvalidArgument);
  CHECK_THROWS_AS(train({.choices = {.update = UpdateSite::host}}), InvalidArgument);
  CHECK_THROWS_AS(train({.plan = Plan{.tiles = std::vector<TilePlan>(mixed_tiles)}}), InvalidArgument);
}

}  // namespace megatrain::test
