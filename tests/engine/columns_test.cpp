// Every kind of layer gets its own tokens' rows of the columns that it declares.
#include <algorithm>
#include <string>
#include <vector>

#include "engine/column_model.hpp"
#include "megatrain/layers/block.hpp"
#include "megatrain/layers/gradient_check.hpp"
#include "support/backend.hpp"

namespace megatrain::test::with_columns {
namespace {

TEST_CASE("a model that reads columns gives the plain loss and gradient, however the batch is divided") {
  const auto backend = make_test_backend();
  for (const PlanChoices& choices : divisions()) {
    CAPTURE(*choices.micro_batch);
    CAPTURE(*choices.waves);
    ColumnTrainer trainer(*backend, column_model(), plain_descent, options_with(choices));
    const Batch batch = column_batch(batch_size, 1);
    const double expected = plain_cross_entropy(batch, plain_log_probabilities(read_weights(trainer), batch));
    const Evaluation evaluation = trainer.evaluate(batch);
    CHECK(evaluation.loss_sum / static_cast<double>(evaluation.targets) ==
          doctest::Approx(expected).epsilon(1e-5));
    check_step(take_step(trainer, batch), batch, plain_cross_entropy);

    // The next batch is shorter, and lacks the optional column that is still on the device.
    const Batch shorter = column_batch(3, 11, /*with_marks=*/false);
    check_step(take_step(trainer, shorter), shorter, plain_cross_entropy);
  }
}

TEST_CASE("a layer may declare one of the batch's own inputs as a column") {
  const auto backend = make_test_backend();
  ColumnModel model = column_model();
  model.input.column = "weights";
  ColumnTrainer trainer(*backend, model, plain_descent, options_with({.micro_batch = 2, .waves = 2}));
  const Batch with_gain = column_batch(batch_size, 1);
  Batch batch = with_gain;
  batch.weights.assign(with_gain.column<float>("gain").begin(), with_gain.column<float>("gain").end());
  batch.columns.erase("gain");
  const std::vector<double> expected = plain_log_probabilities(read_weights(trainer), with_gain);
  CHECK(relative_error(trainer.token_log_probabilities(batch), expected) < 1e-5);
}

TEST_CASE("a prediction takes its context's columns, and needs none that only the loss reads") {
  const auto backend = make_test_backend();
  ColumnTrainer trainer(*backend, column_model(), plain_descent, options_with({}));
  const std::vector<float> features = random_values(2 * width, 2);
  Batch context{.sequences = 1, .length = 2, .tokens = {4, 5}};
  context.columns["features"] = column_of(std::vector<bf16>(features.begin(), features.end()), width);
  CHECK_THROWS_WITH(trainer.predict(context.tokens, context.columns),
                    "the column 'gain' is missing; a layer reads it as 1 x fp32 for each token");
  context.columns["gain"] = column_of<float>({0.5F, -2, 1});
  CHECK_THROWS_WITH(trainer.predict(context.tokens, context.columns),
                    "the column 'gain' has 3 elements, but needs 1 for each of 2 tokens");
  context.columns["gain"] = column_of<float>({0.5F, -2});
  const std::vector<float> logits = trainer.predict(context.tokens, context.columns);
  CHECK(relative_error(logits, plain_logits(read_weights(trainer), context, 1)) < 1e-5);
}

TEST_CASE("a column that is missing or misshapen is refused by name, and changes nothing") {
  const auto backend = make_test_backend();
  ColumnTrainer trainer(*backend, column_model(), plain_descent, options_with({}));
  const Weights start = read_weights(trainer);
  const Batch good = column_batch(batch_size, 1);
  const auto check_refused = [&](const Batch& batch, const char* message) {
    CHECK_THROWS_WITH_AS(trainer.step(batch, unit_rate), message, InvalidArgument);
    CHECK_THROWS_WITH_AS(trainer.evaluate(batch), message, InvalidArgument);
    CHECK_THROWS_WITH_AS(trainer.log_probabilities(batch), message, InvalidArgument);
  };
  const auto with = [&](const char* name, const ColumnValues& values) {
    Batch batch = good;
    batch.columns[name] = values;
    return batch;
  };

  Batch without_teacher = good;
  without_teacher.columns.erase("teacher");
  check_refused(without_teacher,
                "the column 'teacher' is missing; a layer reads it as 6 x fp32 for each token");
  check_refused(with("gain", column_of(std::vector<float>(16))),
                "the column 'gain' has 16 elements, but needs 1 for each of 15 tokens");
  check_refused(with("marks", column_of(std::vector<Token>{}, 3)),
                "the column 'marks' has 0 elements, but needs 3 for each of 15 tokens");
  check_refused(with("marks", column_of(std::vector<Token>(30), 2)),
                "the column 'marks' has 2 x int32 for each token, but a layer reads it as 3 x int32");
  check_refused(with("features", column_of(std::vector<float>(90), width)),
                "the column 'features' has 6 x fp32 for each token, but a layer reads it as 6 x bf16");
  check_refused(with("unread", column_of(std::vector<float>{}, 0)),
                "the column 'unread' cannot have width 0");
  check_refused(with("weights", column_of(std::vector<float>(15))),
                "a column cannot be named 'weights', because the batch has an input of that name");

  const TakenStep step = take_step(trainer, good);
  CHECK(step.before == start);
  check_step(step, good, plain_cross_entropy);
}

TEST_CASE("declarations that disagree with each other or with the code are refused before any step") {
  const auto backend = make_test_backend();
  const auto build_with = [&](const std::vector<Column>& declared) {
    ColumnModel model = column_model();
    std::get<0>(model.stacks).layers[1].declared = declared;
    const ColumnTrainer trainer(*backend, model, plain_descent, options_with({}));
  };
  const Column features = ModulatingLayer{}.declared[0];
  const Column marks = ModulatingLayer{}.declared[1];
  CHECK_THROWS_WITH(build_with({features}),
                    "a layer reads the column 'marks', but its columns() does not declare it");
  CHECK_THROWS_WITH(build_with({{.name = "features", .width = width}, marks}),
                    "a layer reads the column 'features' as bf16, but declares it as fp32");
  CHECK_THROWS_WITH(build_with({features, marks, {.name = "gain", .width = 2}}),
                    doctest::Contains("'gain' is declared both as 1 x fp32 and as 2 x fp32"));
}

TEST_CASE("a plan counts one wave's rows of each column, once for all layers that declare it") {
  const auto backend = make_test_backend();
  const auto column_bytes = [&](Index waves) {
    TrainerOptions options = options_with({.micro_batch = 16, .waves = waves});
    options.batch_size = 64;
    options.seq_len = 4;
    const ColumnTrainer trainer(*backend, column_model(), plain_descent, options);
    const std::vector<Allocation>& allocations = trainer.forecast().gpu_allocations;
    const auto found = std::ranges::find(allocations, "columns", &Allocation::name);
    return found != allocations.end() ? found->bytes : 0;
  };
  const Index token_bytes = 4 + 2 * width + 4 * Index{3} + 4 * width;  // Gain, features, marks and teacher.
  CHECK(column_bytes(1) == 256 * token_bytes);
  CHECK(column_bytes(4) == 64 * token_bytes);
}

TEST_CASE("check_gradients gives a layer its columns") {
  const auto backend = make_test_backend();
  GradientCheckOptions options{.width = width, .sequences = 2, .length = length};
  CHECK_THROWS_WITH(check_gradients(*backend, ModulatingLayer{}, options),
                    doctest::Contains("the column 'features' is missing"));
  for (const bool with_marks : {false, true}) {
    options.columns = column_batch(2, 1, with_marks).columns;
    const GradientReport report = check_gradients(*backend, ModulatingLayer{}, options);
    CHECK_MESSAGE(report.passed(), report);
  }
}

/// A feed-forward part: y = residual + input gain.
struct GainPart {
  static std::vector<Param> params() { return {}; }
  static std::vector<Column> columns() { return {{.name = "gain"}}; }

  template <class Stream, class T>
  Matrix<const float> start(Pass<Stream, T>& pass) const {
    return pass.columns.template get<float>("gain");
  }

  template <class Stream, class T>
  void finish(Pass<Stream, T> pass, Matrix<const float> gain, Matrix<T> y, ConstMatrix<T> residual) const {
    times_column(pass.stream, y, pass.input, gain);
    combine(pass.stream, y, 1, y, residual);
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T> pass, Matrix<const float> gain) const {
    times_column(pass.stream, pass.input_grad, pass.output_grad, gain);
  }
};

TEST_CASE("a block gives its parts their columns, one run of tokens at a time") {
  const auto backend = make_test_backend();
  using GainBlock = Block<NoPart, GainPart>;
  const GainBlock block{.long_context = {.threshold = 2, .tile_tokens = 2}};
  const std::vector<float> gain{1, 2, 3, 4, 5};
  detail::LayerRunner<TestBackend, GainBlock, float> runner(*backend, block, width, 5, {0, 1, 2, 3, 4}, {},
                                                            {{"gain", column_of(gain)}});
  std::vector<float> expected;
  for (const float each : gain) expected.insert(expected.end(), width, 1 + each);
  const std::vector<float> ones(expected.size(), 1);
  CHECK(runner.forward({.input = ones, .tile = {}}) == expected);
  CHECK(runner.backward(ones).input == expected);
}

}  // namespace
}  // namespace megatrain::test::with_columns
