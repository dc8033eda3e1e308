// What travels in a pass beside the hidden states, what a head's `predict` may do, and how a user's own
// layers take part in generation.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <vector>

#include "engine/generation_fixtures.hpp"
#include "engine/running_mean.hpp"
#include "support/backend.hpp"

namespace megatrain::test {
namespace {

struct CountTokens {
  DeviceView<float> sums;
  float tokens;

  MEGATRAIN_HOST_DEVICE void operator()(Index /*i*/) const { sums[1] += tokens; }
};

struct AddOwnGradient {
  Matrix<float> grad;
  DeviceView<const float> sums;
  float scale;

  MEGATRAIN_HOST_DEVICE void operator()(Index /*i*/) const { grad(0, 0) += scale * sums[1]; }
};

/// Passes its input on and counts it. Each backward call adds that count, scaled, to its weight's gradient.
struct CountingLayer {
  const bool* fails;

  static std::vector<Param> params() { return {{"count", {1}}}; }
  static Index auxiliary_size() { return 2; }

  template <class Stream, class T>
  void forward(ForwardPass<Stream, T>& pass) const {
    detail::require(!*fails, "the layer fails");
    copy(pass.stream, pass.output.flat(), pass.input.flat());
    if (!pass.auxiliary.empty())
      pass.stream.for_each(1, CountTokens{pass.auxiliary, static_cast<float>(pass.input.rows)});
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T>& pass) const {
    copy(pass.stream, pass.input_grad.flat(), pass.output_grad.flat());
    pass.stream.for_each(1, AddOwnGradient{pass.grads[0], pass.auxiliary, pass.grad_scale});
  }
};

/// Its `predict` takes far more scratch than its loss does, or refuses.
struct GreedyHead : LossHead {
  static constexpr bool weighs_tokens = false;
  bool predicts = true;

  template <class Stream, class T>
  void predict(PredictPass<Stream, T>& pass, Matrix<float> logits) const {
    detail::require(predicts, "this head cannot predict");
    pass.scratch.template vector<std::byte>(MiB);
    LossHead::predict(pass, logits);
  }
};

struct CountingRun {
  using MeanBlock = Block<RunningMean, NoPart>;
  using CountingModel = Model<TokenEmbedding, GreedyHead, MeanBlock, CountingLayer>;
  using CountingTrainer = Trainer<TestBackend, CountingModel, Optimizers, float>;

  explicit CountingRun(bool predicts = true)
      : trainer(*backend, model(predicts), {test_adamw},
                {.batch_size = 3, .seq_len = 5, .threads = 1, .choices = {.micro_batch = 1, .waves = 1}}) {}

  [[nodiscard]] CountingModel model(bool predicts) const {
    CountingModel result(TokenEmbedding{mixed_vocabulary, 8}, GreedyHead{{mixed_vocabulary, 8}, predicts}, {},
                         repeat("{}.", CountingLayer{&fails}, 2));
    result.tuning = {.freeze = {"*"}, .unfreeze = {"1.count"}};
    return result;
  }

  bool fails = false;
  decltype(make_test_backend()) backend = make_test_backend();
  CountingTrainer trainer;
};

TEST_CASE("a layer's auxiliary sums cover each token of a step once, and reach its backward pass") {
  CountingRun run;
  const Batch batch = random_batch(3, 5, 1);
  for (int step = 0; step < 2; ++step) {
    run.trainer.evaluate(batch);
    const StepResult result = run.trainer.step(batch, test_rate);
    CHECK(result.auxiliary == std::vector<float>{0, 15, 0, 15});
    CHECK(result.grad_norm == doctest::Approx(3 * 15.0 / static_cast<double>(result.targets)));
  }
}

TEST_CASE("predict gets the scratch that it needs, and a failure outside a step locks nothing") {
  const Batch batch = random_batch(3, 5, 1);
  CountingRun run;
  const std::vector<float> logits = run.trainer.predict({1, 2});
  run.fails = true;
  CHECK_THROWS_WITH(run.trainer.predict({1, 2}), "the layer fails");
  CHECK_THROWS_WITH(run.trainer.evaluate(batch), "the layer fails");
  run.fails = false;
  CHECK(run.trainer.parameters().read("1.count") == std::vector<float>{0});
  CHECK(run.trainer.predict({1, 2}) == logits);

  CountingRun mute(false);
  CHECK_THROWS_WITH(mute.trainer.predict({1}), "this head cannot predict");
  CHECK_FALSE(mute.trainer.step(batch, test_rate).skipped());
  CHECK(mute.trainer.parameters().read("1.count")[0] < 0);
}

TEST_CASE("a user's own mixer generates, and a layer that does not say that it decodes is refused") {
  CountingRun run;
  const std::vector<Prompt> prompts = random_prompts({3, 1, 6}, 5, 2);
  CHECK_THROWS_WITH(run.trainer.generate(prompts),
                    doctest::Contains("'0.count', does not say that it decodes"));
  CHECK_FALSE(run.trainer.step(random_batch(3, 5, 1), test_rate).skipped());

  const CountingRun::CountingModel model(
      TokenEmbedding{mixed_vocabulary, 8},
      GreedyHead{{.vocabulary = mixed_vocabulary, .width = 8, .init_deviation = 1}},
      repeat("{}.", CountingRun::MeanBlock{.before_mixer = {"norm", 8}}, 2), {});
  const GenerationOptions generation{.sequences = 3, .longest = 11};
  CountingRun::CountingTrainer trainer(*run.backend, model, {Frozen{}},
                                       {.batch_size = 1, .seq_len = 11, .generation = generation});
  check_against_whole_pass(trainer, 11, prompts, trainer.generate(prompts));
}

TEST_CASE("a head that does not weigh tokens is given no weighted batch") {
  Batch batch = random_batch(3, 5, 1);
  batch.weights.assign(15, 2);
  CHECK_THROWS_WITH(CountingRun().trainer.step(batch, test_rate), doctest::Contains("weighs_tokens"));
}

TEST_CASE("a token of weight 0 counts as one without a target") {
  auto weighted = random_batches(4, 7);
  auto masked = weighted;
  for (std::size_t n = 0; n < masked.size(); ++n) {
    for (std::size_t i = 1; i < 28; i += 3) masked[n].targets[i] = no_target;
    const auto more = static_cast<float>(weighted[n].supervised_tokens()) /
                      static_cast<float>(masked[n].supervised_tokens());
    for (std::size_t i = 0; i < 28; ++i) weighted[n].weights.push_back(i % 3 == 1 ? 0 : more);
  }
  check_same_run(streamed_run(mixed_model(false), {.plan = random_plan(Random(5), 4)}, weighted),
                 streamed_run(mixed_model(false), {}, masked));
}

TEST_CASE("an objective's step follows the gradient of its loss, however the batch is divided") {
  const Batch batch = random_batch(4, 7, 1);
  const Objective auto objective = [](const std::vector<double>& p) {  // The first sample against the last.
    const double margin = 0.1 * (p.front() - p.back());
    ObjectiveValue value{std::log1p(std::exp(-margin)), std::vector<double>(p.size())};
    value.slopes.back() = 0.1 / (1 + std::exp(margin));
    value.slopes.front() = -value.slopes.back();
    return value;
  };
  const auto backend = make_test_backend();
  // With no memory and a vast epsilon, AdamW steps along the gradient, by its rate over that epsilon.
  const AdamW descent{.beta1 = 0, .beta2 = 0, .epsilon = 1e4, .weight_decay = 0};
  MixedTrainer<float> trainer(
      *backend, mixed_model(true), descent,
      {.batch_size = 4, .seq_len = 7, .clip = 0, .threads = 2, .choices = {.micro_batch = 1, .waves = 2}});
  const std::vector<double> before = trainer.log_probabilities(batch);
  CHECK(detail::count(before) == std::ranges::count(batch.positions, 0));
  CHECK(std::accumulate(before.begin(), before.end(), 0.0) ==
        doctest::Approx(-trainer.evaluate(batch).loss_sum));

  const StepResult result = trainer.step(batch, 1, objective);
  CHECK(result.loss == objective(before).loss);
  const double fall = result.loss - objective(trainer.log_probabilities(batch)).loss;
  CHECK(fall / (1e-4 * result.grad_norm * result.grad_norm) == doctest::Approx(1).epsilon(0.02));
}

TEST_CASE(
    "DPO starts at ln 2, and takes the same steps in one wave, in several, and with pairs across them") {
  const Batch batch = random_batch(4, 7, 1);
  const Index samples = std::ranges::count(batch.positions, 0);
  const auto run = [&](const Plan& plan) {
    const auto backend = make_test_backend();
    MixedTrainer<float> trainer(*backend, mixed_model(true), test_adamw,
                                {.batch_size = 4,
                                 .seq_len = 7,
                                 .threads = 2,
                                 .disk = std::filesystem::temp_directory_path(),
                                 .plan = plan});
    const std::vector<double> reference = trainer.log_probabilities(batch);
    const Index second_row = std::count(batch.positions.begin(), batch.positions.begin() + 7, 0);
    const Index third_row = std::count(batch.positions.begin(), batch.positions.begin() + 14, 0);
    Dpo dpo{.beta = 0.3};
    for (const auto& [chosen, rejected] : Couples{{0, second_row}, {samples - 1, third_row}})
      dpo.pairs.push_back({chosen, rejected, view_of(reference)[chosen], view_of(reference)[rejected]});
    CHECK_THROWS_WITH(trainer.step(batch, 1, Dpo{.pairs = {{0, samples}}}),
                      doctest::Contains("couples samples"));

    Run result{.losses = {}, .norms = {}, .before = weights_of(trainer.parameters()), .after = {}};
    for (int step = 0; step < 3; ++step) {
      const StepResult taken = trainer.step(batch, test_rate, dpo);
      result.losses.push_back(taken.loss);
      result.norms.push_back(taken.grad_norm);
    }
    result.after = weights_of(trainer.parameters());
    CHECK(result.losses[0] == doctest::Approx(std::log(2)).epsilon(1e-6));
    CHECK(result.losses[2] < 0.5 * result.losses[0]);
    return result;
  };
  Plan plan = random_plan(Random(7), 1);
  const Run expected = run(plan);
  for (plan.waves = 2; plan.waves <= 4; plan.waves += 2) check_same_run(run(plan), expected, 1e-4);
}

}  // namespace
}  // namespace megatrain::test
