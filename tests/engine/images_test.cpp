// A tower's tiles go through the trainer's own passes, and no way of cutting up or placing a step changes
// what they give. tests/reference compares the towers themselves with transformers.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "engine/tower_fixtures.hpp"
#include "support/backend.hpp"

namespace megatrain::test {
namespace {

double mean_loss(TestTrainer<float>& trainer, const Batch& batch) {
  const Evaluation evaluation = trainer.evaluate(batch);
  return evaluation.loss_sum / static_cast<double>(evaluation.targets);
}

TEST_CASE("the gradients of a tower and of the table are the slopes of the loss") {
  // Without moments, and with so large an epsilon, AdamW moves each weight by minus its gradient.
  constexpr double epsilon = 1e6;
  const AdamW descent{.beta1 = 0, .beta2 = 0, .epsilon = epsilon, .weight_decay = 0};
  const auto backend = make_test_backend();
  const Batch batch = batch_with_images(1);
  MixedTrainer<float> trainer(
      *backend, with_tuning(with_tower(mixed_model(false)), {.unfreeze = {"tower"}}), descent,
      {.batch_size = 4, .seq_len = image_row_length, .clip = 0, .choices = {.micro_batch = 2}});
  const Tensors before = weights_of(trainer.parameters());
  trainer.step(batch, epsilon);
  const Tensors after = weights_of(trainer.parameters());
  for (const auto& [name, values] : before) trainer.parameters().write(name, 0, view_of(values));

  for (const std::string name :
       {"model.embed_tokens.weight", "tower.patches.proj.weight", "tower.0.mlp.up_proj.weight",
        "tower.inner.out.weight", "tower.last.out.weight"}) {
    CAPTURE(name);
    const std::vector<float>& start = before.at(name);
    std::vector<float> gradient = start;
    double squared_norm = 0;
    for (std::size_t i = 0; i < start.size(); ++i) {
      gradient[i] -= after.at(name)[i];
      squared_norm += gradient[i] * gradient[i];
    }
    const auto loss_along_gradient = [&](double distance) {
      std::vector<float> moved = start;
      for (std::size_t i = 0; i < moved.size(); ++i)
        moved[i] += static_cast<float>(distance * gradient[i] / std::sqrt(squared_norm));
      trainer.parameters().write(name, 0, view_of(moved));
      return mean_loss(trainer, batch);
    };
    constexpr double distance = 0.005;
    const double slope = (loss_along_gradient(distance) - loss_along_gradient(-distance)) / (2 * distance);
    CHECK(slope / std::sqrt(squared_norm) == doctest::Approx(1).epsilon(0.005));
    trainer.parameters().write(name, 0, view_of(start));
  }
}

TEST_CASE("every random placement of a model with a tower gives one result") {
  const std::vector<Batch> batches = batches_with_images();
  std::uint64_t seed = 0;
  bool has_experts = false;
  for (const Tuning& tuning : tower_tunings()) {
    const LanguageModel model =
        with_tuning(with_tower(has_experts ? mixture_model(true) : mixed_model(false)), tuning);
    const double clip = has_experts ? 0 : 0.5;
    const Run expected =
        streamed_run(model, {.clip = clip, .choices = {.micro_batch = 1, .waves = 1}}, batches);
    for (int trial = 0; trial < trials(2); ++trial, ++seed) {
      CAPTURE(seed);
      const TrainerOptions options{.clip = clip,
                                   .plan = random_plan_with_tower(Random(seed), 4),
                                   .images = {.tokens_per_sequence = 15 + trial, .tokens_per_image = 15}};
      check_same_run(streamed_run(model, options, batches), expected);
    }
    has_experts = !has_experts;
  }
}

TEST_CASE("a tower is frozen unless a tuning names it, and changes nothing in a batch without images") {
  const LanguageModel model = with_tower(mixed_model(false));
  const Run with_images = streamed_run(model, {}, batches_with_images());
  for (const auto& [name, values] : with_images.before)
    CHECK_MESSAGE((values == with_images.after.at(name)) == name.starts_with("tower."), name);

  LanguageModel text_alone = model;
  text_alone.input.tower = {};
  const std::vector<Batch> text = random_batches(3, 9);
  const TrainerOptions options{
      .choices = {.micro_batch = 2, .waves = 1, .save_level = 1, .pure_streaming = true}};
  CHECK(streamed_run(model, options, text).losses == streamed_run(text_alone, options, text).losses);
}

TEST_CASE("the ids of an image's tokens do not matter, and its pixels do") {
  const auto backend = make_test_backend();
  MixedTrainer<float> trainer(*backend, with_tower(mixed_model(true)), test_adamw,
                              {.batch_size = 4, .seq_len = image_row_length});
  Batch batch = batch_with_images(1);
  const double loss = mean_loss(trainer, batch);
  batch.tokens[2] = batch.tokens[2] == 0 ? 1 : 0;
  CHECK(mean_loss(trainer, batch) == loss);
  batch.images[0].pixels.back() ^= 0x80;
  CHECK(mean_loss(trainer, batch) != loss);
}

TEST_CASE("an image takes as many grid positions as its longer side has tokens") {
  const Image wide = random_image(0, 2, 3, 1);
  const Image tall = random_image(0, 2, 1, 1);
  const std::vector<detail::PlacedImage> images{{&wide, 1}, {&tall, 8}};
  const std::vector<Token> positions{0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2};
  std::vector<Token> grid(3 * positions.size());
  detail::write_grid_positions(view_of(grid), view_of(positions), images, test_grid);
  const std::vector<std::vector<Token>> expected{{0, 0, 0}, {1, 1, 1}, {1, 1, 2}, {1, 1, 3},
                                                 {1, 2, 1}, {1, 2, 2}, {1, 2, 3}, {4, 4, 4},
                                                 {0, 0, 0}, {0, 1, 0}, {2, 2, 2}};
  for (Index token = 0; token < detail::count(positions); ++token)
    CHECK(std::vector(grid.begin() + 3 * token, grid.begin() + 3 * token + 3) == view_of(expected)[token]);
}

TEST_CASE("an image that does not suit the tower or its place is refused, and changes nothing") {
  const auto backend = make_test_backend();
  const TrainerOptions options{.batch_size = 4, .seq_len = image_row_length, .images = {16, 15}};
  MixedTrainer<float> trainer(*backend, with_tower(mixed_model(true)), test_adamw, options);
  const Batch good = batch_with_images(1);
  const double loss = mean_loss(trainer, good);
  const auto check_refused = [&](std::size_t number, const Image& image, const char* message) {
    Batch batch = good;
    batch.images.at(number) = image;
    CHECK_THROWS_WITH_AS(trainer.step(batch, test_rate), doctest::Contains(message), InvalidArgument);
  };
  check_refused(0, {.height = 4, .width = 6}, "both sides must be positive multiples of 4");
  check_refused(0, {.height = 4, .width = 4}, "it has 0 bytes");
  check_refused(1, random_image(3, 2, 2, 1), "behind the image before it");
  check_refused(5, random_image(79, 1, 2, 1), "must lie within the batch");
  check_refused(1, random_image(9, 2, 2, 1), "do not lie in one sample");
  check_refused(2, random_image(19, 1, 2, 1), "do not lie in one sample");
  check_refused(3, random_image(42, 4, 4, 1), "has room for 15 and 16");
  check_refused(4, random_image(57, 1, 2, 1), "its sequence at least 17");
  CHECK(mean_loss(trainer, good) == loss);

  MixedTrainer<float> without_tower(*backend, mixed_model(true), test_adamw, options);
  CHECK_THROWS_WITH(without_tower.evaluate(good), "the model has no tower, so it takes no images");
}

TEST_CASE("a plan sizes the memory by the limits on images, and the tower's time by their share") {
  const Machine machine = describe_machine(*make_test_backend());
  TrainerOptions options{.batch_size = 8, .seq_len = 128, .choices = {.micro_batch = 8, .save_level = 0}};
  const auto plan = [&](const Tuning& tuning = {}) {
    return plan_training(with_tuning(with_tower(mixed_model(true)), tuning), AdamW{}, DType::fp32, options,
                         machine);
  };
  const Forecast full = plan();
  CHECK(full.tower_parameters == full.parameters - mixed_model(true).parameters());
  CHECK(plan({.unfreeze = {"tower"}}).tower_seconds > 2 * full.tower_seconds);

  options.makeup.image_share = 0.25;
  const Forecast sparse = plan();
  CHECK(sparse.gpu_bytes == full.gpu_bytes);
  CHECK(sparse.flops_per_token < full.flops_per_token);
  CHECK(sparse.tower_seconds <= full.tower_seconds);

  options.images.tokens_per_sequence = 32;
  CHECK(plan().gpu_bytes < full.gpu_bytes);
}

}  // namespace
}  // namespace megatrain::test
