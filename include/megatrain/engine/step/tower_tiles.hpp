// What the engine knows of a model's tower: which tiles are its own, and how many rows they work on.
//
//   tile       0       1 ... layers        the text's layers        the last
//              table   the tower           ^    ^    ^              head
//                       \__ features _____/____/____/
//
// The table and the tower need nothing of each other, so either could go first. With the table first, it is
// tile 0 in every model.
#pragma once

#include <algorithm>
#include <optional>

#include "megatrain/layers/tower.hpp"

namespace megatrain::detail {

struct TowerTiles {
  TowerShape shape{};
  Index layers = 0;  // It is 0 if the model has no tower.

  [[nodiscard]] bool empty() const { return layers == 0; }
  [[nodiscard]] bool contains(Index tile) const { return tile >= 1 && tile <= layers; }

  /// The feature that enters the text's hidden states when they have passed this tile, if any does.
  [[nodiscard]] std::optional<Index> feature_after(Index tile) const {
    const Index feature = tile - layers;
    if (empty() || feature < 0 || feature >= shape.features) return std::nullopt;
    return feature;
  }
};

/// The room that one call of the tower's layers has for images.
struct ImageRoom {
  Index tokens = 0;  // All images have at most so many together.
  Index tokens_per_image = 0;

  /// The room of a micro-batch of so many sequences. `limits` must be `within` their length.
  static ImageRoom of(const ImageLimits& limits, Index sequences) {
    return {.tokens = sequences * limits.tokens_per_sequence, .tokens_per_image = limits.tokens_per_image};
  }

  /// Rounds a number of tokens up to one of a few sizes. Each size gives the matrix multiplications and the
  /// attention new shapes, for which kernels must be chosen.
  [[nodiscard]] Index rounded(Index used_tokens) const {
    constexpr Index sizes = 32;
    return std::min(tokens, round_up(used_tokens, ceil_div(tokens, sizes)));
  }
};

inline void check_tower(const TowerShape& shape) {
  require(shape.grid.patch_size >= 1 && shape.grid.merge >= 1 && shape.width >= 1 && shape.features >= 1,
          "a tower's patch size ", shape.grid.patch_size, ", merge ", shape.grid.merge, ", width ",
          shape.width, " and features ", shape.features, " must be positive");
}

}  // namespace megatrain::detail
