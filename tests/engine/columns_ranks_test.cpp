// Columns and objectives on tokens, with the batch sharded over ranks.
#include <string>
#include <vector>

#include "engine/token_objectives.hpp"
#include "support/thread_ranks.hpp"

namespace megatrain::test::with_columns {
namespace {

TEST_CASE("ranks give the plain loss and gradient of columns and of objectives on tokens") {
  // Five sequences leave the last of 2 ranks some filler. Two sequences leave the last of 3 nothing else.
  struct Case {
    int ranks;
    Index sequences;
    PlanChoices choices;
  };
  for (const Case& each :
       {Case{2, 5, {.micro_batch = 2, .waves = 1}}, Case{2, 5, {.micro_batch = 1, .waves = 3}},
        Case{3, 5, {.micro_batch = 1, .waves = 2}}, Case{3, 2, {.micro_batch = 1, .waves = 2}}}) {
    CAPTURE(each.ranks);
    CAPTURE(each.sequences);
    CAPTURE(*each.choices.waves);
    const Batch batch = rewarded_batch(each.sequences, 40);
    const auto check_objective = [&](const AnyObjective& objective, const PlainLoss& plain_loss) {
      const std::vector<TakenStep> steps = on_ranks(each.ranks, [&](ThreadRanks& ranks) {
        const auto backend = make_test_backend();
        ColumnTrainer trainer(*backend, column_model(), plain_descent, options_with(each.choices), ranks);
        return take_step(trainer, batch, objective);
      });
      check_step(steps[0], batch, plain_loss);
      for (const TakenStep& step : steps) CHECK(step.result.loss == steps[0].result.loss);
    };
    check_objective({}, plain_cross_entropy);
    check_objective(RatioObjective{}, plain_ratio_loss);
    check_objective(NormObjective{}, plain_norm_loss);
  }
}

TEST_CASE("all ranks refuse a batch whose columns differ between them, and then go on") {
  const Batch good = rewarded_batch(batch_size, 50);
  std::vector<Batch> others(3, good);
  others[0].columns.at("teacher").bytes.back() ^= std::byte{1};
  others[1].columns.at("old").bytes.front() ^= std::byte{1};
  others[2].columns.erase("gain");

  const auto refusals = on_ranks(2, [&](ThreadRanks& ranks) {
    const auto backend = make_test_backend();
    ColumnTrainer trainer(*backend, column_model(), plain_descent, options_with({}), ranks);
    int refused = 0;
    for (const Batch& other : others) {
      try {
        trainer.step(ranks.rank() == 0 ? good : other, unit_rate);
      } catch (const InvalidArgument& error) {
        if (std::string(error.what()).starts_with("the ranks were given different batches")) ++refused;
      }
    }
    trainer.step(good, unit_rate);
    return refused;
  });
  CHECK(refusals == std::vector{3, 3});
}

}  // namespace
}  // namespace megatrain::test::with_columns
