// A small tower for the models of fixtures.hpp, and images for it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>
#include <vector>

#include "engine/fixtures.hpp"

namespace megatrain::test {

inline constexpr PatchGrid test_grid{.patch_size = 2, .merge = 2};
inline constexpr Index test_tower_tiles = 5;

/// Gives a `mixed_model` or a `mixture_model` a tower with two features. Its last three blocks get M-RoPE. In
/// the last two, the tokens of an image see each other, once within a window.
inline LanguageModel with_tower(LanguageModel model) {
  constexpr Index width = 10;
  const Init init = Init::normal(0.2F);
  AnyBlock block =
      LlamaBlock{.width = width,
                 .attention = {.heads = 2, .kv_heads = 2, .head_size = 8, .mask = AttentionMask::none},
                 .mlp_width = 7,
                 .init_deviation = 0.2F,
                 .output_init_deviation = 0.2F}
          .block();
  std::get<Attention>(block.mixer).rope->grid.axes = RopeAxes::rows_then_columns;
  const PatchEmbedding patches{.projection = Linear{test_grid.patch_bytes(), {{"proj", width}}, true, init},
                               .positions = {PositionLookup::bilinear, 3},
                               .position_init = init};
  const auto projector = [&](Index feature) {
    const Linear out{test_grid.patches_per_token() * width, {{"out", model.width()}}, true, init};
    return Projector{.width = width, .feature = feature, .out = out};
  };
  model.input.tower = {.shape = {.grid = test_grid, .width = width, .features = 2},
                       .layers = {{"tower.patches.", patches},
                                  {"tower.0.", block},
                                  {"tower.inner.", projector(1)},
                                  {"tower.1.", block},
                                  {"tower.last.", projector(0)}}};

  const auto attention = [&](std::size_t number) -> Attention& {
    return std::get<Attention>(blocks_of(model).at(number).mixer);
  };
  for (const std::size_t number : {1U, 2U, 3U})
    attention(number).rope->grid = {.axes = RopeAxes::alternating, .row_pairs = 1, .column_pairs = 1};
  for (const std::size_t number : {2U, 3U}) attention(number).shape.mask = AttentionMask::whole_images;
  attention(3).shape.window = 5;
  return model;
}

/// It has so many `rows` and `columns` of tokens.
inline Image random_image(Index first_token, Index rows, Index columns, std::uint64_t seed) {
  Image image{.height = rows * test_grid.token_size(),
              .width = columns * test_grid.token_size(),
              .first_token = first_token};
  for (const Token value : random_tokens(image.height * image.width * Image::colours, 256, seed))
    image.pixels.push_back(static_cast<std::uint8_t>(value));
  return image;
}

inline constexpr Index image_row_length = 20;

/// Its rows have two samples with three images; none; one large image; and an image at either end.
inline Batch batch_with_images(std::uint64_t seed) {
  Batch batch = random_batch(4, image_row_length, seed);
  for (Index i = 0; i < detail::count(batch.positions); ++i)
    view_of(batch.positions)[i] = static_cast<Token>(i < image_row_length ? i % 12 : i % image_row_length);
  batch.images = {random_image(1, 1, 3, seed),      random_image(5, 2, 2, seed + 1),
                  random_image(13, 3, 1, seed + 2), random_image(42, 3, 5, seed + 3),
                  random_image(60, 1, 1, seed + 4), random_image(78, 1, 2, seed + 5)};
  return batch;
}

/// The second has no images, and the last has few.
inline std::vector<Batch> batches_with_images() {
  std::vector<Batch> batches{batch_with_images(1), random_batch(3, image_row_length, 2),
                             batch_with_images(3)};
  batches.back().images.resize(1);
  return batches;
}

inline LanguageModel with_tuning(LanguageModel model, const Tuning& tuning) {
  model.tuning = tuning;
  return model;
}

/// The tower is frozen below a trained table; trained with it; trained in part; and trained alone.
inline std::vector<Tuning> tower_tunings() {
  return {{},
          {.unfreeze = {"tower"}},
          {.lora = Lora{2, 4, {"q_proj"}}, .unfreeze = {"tower.1.*"}},
          {.freeze = {"*"}, .unfreeze = {"tower"}}};
}

/// A `random_plan` for a model `with_tower`.
inline Plan random_plan_with_tower(const Random& random, Index batch_size) {
  Plan plan = random_plan(random, batch_size);
  std::vector<TilePlan> tower = random_plan(random.fork("tower"), batch_size).tiles;
  tower.resize(test_tower_tiles);
  for (TilePlan& tile : tower) tile.resident_segments = 0;
  plan.tiles.insert(plan.tiles.begin() + 1, tower.begin(), tower.end());
  return plan;
}

}  // namespace megatrain::test
