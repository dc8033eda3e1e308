// What a trainer computes outside a step: token accuracy and predictions.
#include <algorithm>
#include <span>
#include <vector>

#include "engine/fixtures.hpp"
#include "support/backend.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("an evaluation counts the targets that a prediction ranks first") {
  LanguageModel model = mixed_model(true);
  model.head.chunk_tokens = 3;
  model.head.span_tokens = 4;
  const Plan plan{.micro_batch = 1, .waves = 2, .tiles = std::vector<TilePlan>(mixed_tiles)};
  const auto backend = make_test_backend();
  MixedTrainer<float> trainer(*backend, model, test_adamw, {.batch_size = 3, .seq_len = 6, .plan = plan});

  // Every second target is right. The first row has all its targets, and the others lack a third of them.
  Batch batch{3, 6, random_tokens(18, mixed_vocabulary, 1)};
  Index right = 0;
  for (Index i = 0; i < 18; ++i) {
    const auto logits = trainer.predict({batch.tokens.begin() + i / 6 * 6, batch.tokens.begin() + i + 1});
    const auto best = static_cast<Token>(std::ranges::max_element(logits) - logits.begin());
    const auto worst = static_cast<Token>(std::ranges::min_element(logits) - logits.begin());
    batch.targets.push_back(i >= 6 && i % 3 == 0 ? no_target : i % 2 == 0 ? best : worst);
    right += batch.targets.back() == best ? 1 : 0;
  }
  REQUIRE(right == 7);
  const Evaluation evaluation = trainer.evaluate(batch);
  CHECK(evaluation.targets == 14);
  CHECK(evaluation.correct == right);
  CHECK(trainer.step(batch, 0).loss == doctest::Approx(evaluation.loss_sum / 14).epsilon(1e-6));
  CHECK(trainer.evaluate(batch).correct == right);
}

TEST_CASE("a prediction takes LongRoPE's factors by the prompt's length, and not by the trainer's") {
  LanguageModel model = mixed_model(false);
  for (AnyBlock& block : std::span(blocks_of(model)).subspan(1)) {
    std::get<Attention>(block.mixer).rope = Rope{.scaling = RopeScaling::longrope,
                                                 .original_length = 4,
                                                 .short_factors = {{1, 1, 1}},
                                                 .long_factors = {{8, 8, 8}}};
  }
  const auto predicted = [&](const std::vector<Token>& prompt, Index seq_len) {
    const auto backend = make_test_backend();
    return MixedTrainer<float>(*backend, model, test_adamw, {.batch_size = 1, .seq_len = seq_len})
        .predict(prompt);
  };
  for (const std::vector<Token>& prompt : {std::vector<Token>{3, 9, 4, 1}, std::vector<Token>{3, 9, 4, 1, 7}})
    CHECK(relative_error(predicted(prompt, 12), predicted(prompt, detail::count(prompt))) < 1e-5);
}

}  // namespace
}  // namespace megatrain::test
