// A step on an objective on tokens follows the gradient of that objective's loss.
#include <cstddef>
#include <vector>

#include "engine/token_objectives.hpp"
#include "megatrain/objectives/dpo.hpp"
#include "support/backend.hpp"

namespace megatrain::test::with_columns {
namespace {

TEST_CASE("an objective on tokens gives its plain loss and gradient, however the batch is divided") {
  const auto backend = make_test_backend();
  const Batch batch = rewarded_batch(batch_size, 10);
  for (const PlanChoices& choices : divisions()) {
    const Index waves = *choices.waves;
    CAPTURE(*choices.micro_batch);
    CAPTURE(waves);
    const auto step_on = [&](const AnyObjective& objective) {
      ColumnTrainer trainer(*backend, column_model(), plain_descent, options_with(choices));
      return take_step(trainer, batch, objective);
    };

    // After one trial call, an objective whose samples stand alone is called between each wave's passes.
    int calls = 0;
    const TakenStep step = step_on(RatioObjective{&calls});
    check_step(step, batch, plain_ratio_loss);
    CHECK(calls == 1 + waves);
    CHECK(relative_error(step.result.token_log_probabilities, plain_log_probabilities(step.before, batch)) <
          1e-5);

    // One that couples all samples is called once, when all their log-probabilities are known.
    calls = 0;
    check_step(step_on(NormObjective{&calls}), batch, plain_norm_loss);
    CHECK(calls == 2);
  }
}

TEST_CASE("an objective on samples takes, bit for bit, the step of its statement on tokens") {
  const auto backend = make_test_backend();
  const Batch batch = column_batch(batch_size, 20);
  const Dpo dpo{.beta = 0.3, .pairs = {{0, 2, -1, -2}, {6, 4, 0, 0}}};
  const std::vector<Index> samples{0, 0, 0, 1, 1, 2, 3, 3, 3, 4, 4, 5, 6, 6, 6};
  CHECK(batch.sample_numbers() == samples);
  const auto sum_up = [&](const std::vector<float>& p) {
    std::vector<double> sums(7);
    for (std::size_t t = 0; t < p.size(); ++t) view_of(sums)[samples[t]] += p[t];
    return sums;
  };
  const auto on_tokens = [&](const Batch& /*batch*/, const std::vector<float>& p) {
    const ObjectiveValue on_samples = dpo(sum_up(p));
    ObjectiveValue value{.loss = on_samples.loss};
    for (const Index sample : samples) value.slopes.push_back(view_of(on_samples.slopes)[sample]);
    return value;
  };

  const TrainerOptions options = options_with({.micro_batch = 1, .waves = 2});
  ColumnTrainer one(*backend, column_model(), plain_descent, options);
  ColumnTrainer other(*backend, column_model(), plain_descent, options);
  const std::vector<float> before = one.token_log_probabilities(batch);
  CHECK(one.log_probabilities(batch) == sum_up(before));

  const StepResult result = one.step(batch, unit_rate, dpo);
  CHECK(result.loss == other.step(batch, unit_rate, on_tokens).loss);
  CHECK(result.grad_norm > 0);
  CHECK(result.token_log_probabilities == before);
  CHECK(result.log_probabilities == sum_up(before));
  CHECK(read_weights(one) == read_weights(other));
}

TEST_CASE("an objective that does not suit its batch is refused, and changes nothing") {
  const auto backend = make_test_backend();
  ColumnTrainer trainer(*backend, column_model(), plain_descent,
                        options_with({.micro_batch = 1, .waves = 2}));
  const Weights start = read_weights(trainer);
  const Batch good = rewarded_batch(batch_size, 30);

  Batch batch = good;
  batch.columns.erase("old");
  CHECK_THROWS_WITH_AS(trainer.step(batch, unit_rate, RatioObjective{}),
                       "the column 'old' is missing from the batch", InvalidArgument);
  batch.columns["old"] = column_of(std::vector<Token>(15));
  CHECK_THROWS_WITH(trainer.step(batch, unit_rate, RatioObjective{}),
                    "the column 'old' has 1 x int32 for each token, but is read as 1 x fp32");
  batch.columns["old"] = column_of(std::vector<float>(14));
  CHECK_THROWS_WITH(trainer.step(batch, unit_rate, RatioObjective{}),
                    "the column 'old' has 14 elements, but needs 1 for each of 15 tokens");
  const auto too_few = [](const Batch&, const std::vector<float>&) { return ObjectiveValue{0, {1, 2}}; };
  CHECK_THROWS_WITH(trainer.step(good, unit_rate, too_few), "the objective gave 2 slopes for 15 tokens");

  const TakenStep step = take_step(trainer, good, RatioObjective{});
  CHECK(step.before == start);
  check_step(step, good, plain_ratio_loss);
}

}  // namespace
}  // namespace megatrain::test::with_columns
