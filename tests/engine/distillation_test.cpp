// A student and its teacher as two trainers. tests/reference/test_distillation.py compares with PyTorch.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "engine/fixtures.hpp"
#include "support/backend.hpp"
#ifndef MEGATRAIN_TEST_CUDA
#include "support/thread_ranks.hpp"
#endif

namespace megatrain::test {
namespace {

template <Scalar T = float>
using TestDistiller = Distiller<TestBackend, Optimizers, T>;

constexpr std::uint64_t teacher_seed = 7;

/// It differs from `mixed_model` in its width, its norm, its cap, and the padding of its tied table.
LanguageModel wider_teacher() {
  constexpr Index width = 24;
  constexpr Index vocabulary = mixed_vocabulary + 5;
  const GptBlock block{width, 3, 30, 1e-5F, 0.3F, 0.3F};
  return {TokenEmbedding{.vocabulary = vocabulary, .width = width, .init_deviation = 0.3F},
          LossHead{.vocabulary = vocabulary,
                   .width = width,
                   .norm = {.kind = NormKind::layer},
                   .tied = true,
                   .logit_shape = {.cap = 3}},
          {},
          Stack<AnyBlock>{"h.{}.", {block.block(), block.block()}}};
}

template <Scalar T = float>
Run distilled_run(const LanguageModel& student, TrainerOptions options, const std::vector<Batch>& batches,
                  Divergence divergence, const AnyCollective<TestBackend::Stream>& collective = {}) {
  const auto backend = make_test_backend();
  options.batch_size = batches[0].sequences;
  options.seq_len = batches[0].length;
  options.threads = 2;
  TestDistiller<T> distiller(*backend, student, wider_teacher(), {test_adamw}, options, divergence,
                             collective);
  distiller.load_teacher(initial_weights(teacher_seed));
  const auto weights = [&] {
    Tensors tensors;
    const ParameterStore& store = distiller.student().parameters();
    store.on_first_rank([&] { tensors = weights_of(store); });
    return tensors;
  };
  Run run{.losses = {}, .norms = {}, .before = weights(), .after = {}};
  for (const Batch& batch : batches) {
    const StepResult result = distiller.step(batch, test_rate);
    run.losses.push_back(result.loss);
    run.norms.push_back(result.grad_norm);
  }
  run.after = weights();
  return run;
}

/// The log-probabilities of the ids that both models have.
std::vector<double> shared_log_softmax(const std::vector<float>& logits) {
  std::vector<double> values(logits.begin(), logits.begin() + mixed_vocabulary);
  double sum = 0;
  for (const double value : values) sum += std::exp(value);
  for (double& value : values) value -= std::log(sum);
  return values;
}

TEST_CASE("a distiller's loss is the KL divergence between its two models' predictions") {
  const auto backend = make_test_backend();
  LanguageModel student = mixed_model(false);
  student.head.chunk_tokens = 8;  // With a teacher, that gives chunks of 2 tokens.
  student.head.span_tokens = 3;
  const TrainerOptions options{.batch_size = 2, .seq_len = 4, .choices = {.micro_batch = 1}};
  TestDistiller<> distiller(*backend, student, wider_teacher(), {test_adamw}, options);
  // The first row has all its targets, and the second lacks one, which makes the head gather its tokens.
  const Batch batch{2, 4, random_tokens(8, mixed_vocabulary, 1), {1, 2, 3, 4, 5, no_target, 7, 8}};
  CHECK_THROWS_WITH(distiller.step(batch, 0), doctest::Contains("load_teacher"));
  distiller.load_teacher(initial_weights(teacher_seed));

  MixedTrainer<float> teacher(*backend, wider_teacher(), Frozen{},
                              {.batch_size = 1, .seq_len = 4, .seed = teacher_seed});
  MixedTrainer<float> alone(*backend, student, test_adamw, options);
  double expected = 0;
  for (const Index token : {0, 1, 2, 3, 4, 6, 7}) {
    const std::vector<Token> context(batch.tokens.begin() + token / 4 * 4, batch.tokens.begin() + token + 1);
    const std::vector<double> of_teacher = shared_log_softmax(teacher.predict(context));
    const std::vector<double> of_student = shared_log_softmax(alone.predict(context));
    for (std::size_t id = 0; id < of_teacher.size(); ++id)
      expected += std::exp(of_teacher[id]) * (of_teacher[id] - of_student[id]);
  }
  CHECK(distiller.evaluate(batch).loss_sum == doctest::Approx(expected).epsilon(1e-5));

  // The teacher's head is no part of the student, which can still be scored alone.
  CHECK(weights_of(distiller.student().parameters()) == weights_of(alone.parameters()));
  CHECK(distiller.forecast().parameters == alone.forecast().parameters);
  CHECK(distiller.forecast().flops_per_token == doctest::Approx(alone.forecast().flops_per_token));
  CHECK(relative_error(distiller.student().token_log_probabilities(batch),
                       alone.token_log_probabilities(batch)) < 1e-6);

  CHECK(distiller.step(batch, test_rate).loss == doctest::Approx(expected / 7).epsilon(1e-5));
  CHECK(distiller.evaluate(batch).loss_sum < 0.95 * expected);
  CHECK_THROWS_WITH(distiller.student().step(batch, 0), doctest::Contains("needs the column 'teacher'"));
}

TEST_CASE("distillation takes the same steps however the batch is split, and wherever the teacher lies") {
  const LanguageModel student = mixture_model(true);
  const std::vector<Batch> batches{random_batch(3, 8, 1), random_batch(3, 8, 2)};
  const Divergence mixed{.beta = 0.4F, .temperature = 2};
  const Run whole = distilled_run(student, {}, batches, mixed);

  Plan split{.micro_batch = 1, .waves = 2, .tiles = std::vector<TilePlan>(mixed_tiles)};
  split.frozen_model =
      std::make_shared<const Plan>(Plan{.micro_batch = 2,
                                        .waves = 2,
                                        .ring_depth = 1,
                                        .tiles = {{}, {Tier::disk}, {Tier::device}, {Tier::disk}}});
  check_same_run(
      distilled_run(student, {.disk = std::filesystem::temp_directory_path(), .plan = split}, batches, mixed),
      whole);
  CHECK(relative_error(distilled_run<bf16>(student, {}, batches, mixed).losses, whole.losses) < 0.03);

#ifndef MEGATRAIN_TEST_CUDA
  // Three sequences leave the second rank some filler.
  const std::vector<Run> of_ranks = on_ranks(2, [&](ThreadRanks& ranks) {
    return distilled_run(student, {.choices = {.micro_batch = 1, .waves = 2}}, batches, mixed, ranks);
  });
  check_same_run(of_ranks.front(), whole);
#endif
}

TEST_CASE("two models keep to the budgets together, and the frozen one borrows its working memory") {
  const LanguageModel teacher = wider_teacher();
  const LanguageModel student = with_teacher(mixed_model(false), teacher, DType::bf16);
  const Machine machine{.gpu_runtime_bytes = 4 * KiB, .host_runtime_bytes = 4 * KiB};
  const auto plan_in = [&](const Budgets& budgets) {
    return plan_with_frozen_model(student, Optimizers{test_adamw}, teacher, teacher_role(), DType::bf16,
                                  {.batch_size = 2, .seq_len = 16, .budgets = budgets}, machine);
  };
  const auto total = [](const std::vector<Allocation>& allocations) {
    Index bytes = 0;
    for (const Allocation& each : allocations) bytes += each.bytes;
    return bytes;
  };

  // The closest plan to budgets that nothing fits says what is enough.
  const Forecast closest = plan_in({.gpu_bytes = KiB, .host_bytes = KiB});
  CHECK_FALSE(closest.fits);
  CHECK(closest.problem.find("that includes the teacher") != std::string::npos);
  const Budgets least{.gpu_bytes = closest.gpu_bytes, .host_bytes = closest.host_bytes};
  const Forecast both = plan_in(least);
  REQUIRE(both.fits);
  CHECK(both.gpu_bytes <= least.gpu_bytes);
  CHECK(both.host_bytes <= least.host_bytes);
  CHECK(total(both.gpu_allocations) == both.gpu_bytes);
  CHECK(total(both.host_allocations) == both.host_bytes);
  CHECK(both.frozen_model->idle_bytes <= both.idle_bytes);
  CHECK(both.frozen_model->host_bytes + both.frozen_model->gpu_bytes > 2 * teacher.parameters());
}

}  // namespace
}  // namespace megatrain::test
