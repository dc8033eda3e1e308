// The memory for the images of the micro-batches that go through a tower together. A model without a tower
// has none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "megatrain/engine/step/mirrored.hpp"
#include "megatrain/engine/step/tower_tiles.hpp"
#include "megatrain/memory/ledger.hpp"

namespace megatrain::detail {

/// All that sizes `ImageBuffers`.
struct ImageSizes {
  TowerTiles tower{};
  ImageRoom room{};  // That of one micro-batch.
  Index micro_batches = 1;
  Index text_tokens = 0;  // One micro-batch has so many tokens, those of its images included.
  Index text_width = 0;
  DType type = DType::bf16;

  [[nodiscard]] Index patches() const { return room.tokens * tower.shape.grid.patches_per_token(); }
};

/// Views of that memory. The arenas own it.
struct ImageBuffers {
  static constexpr Index axes = 3;  // See `Sequences::grid_positions`.

  struct OfMicroBatch {
    Mirrored<std::uint8_t> pixels;
    Mirrored<Token> indices;  // The lists of `ImageFeed`.
    DeviceView<std::byte> features;
  };

  ImageSizes sizes;
  std::vector<OfMicroBatch> micro_batches;
  DeviceView<std::byte> patch_states;  // It has a slot for each micro-batch, and one spare slot.
  Index patch_slot_bytes = 0;

  template <class Arenas>
  ImageBuffers(Arenas& arenas, const ImageSizes& image_sizes) : sizes(image_sizes) {
    if (sizes.tower.empty()) return;
    const TowerShape& shape = sizes.tower.shape;
    const Index tokens = sizes.room.tokens;
    // Each patch has a place and a position. Each image token has a row in the text, and may start an image.
    const Index indices =
        (PatchPlace::size + 1) * sizes.patches() + 2 * tokens + 1 + axes * sizes.text_tokens;
    const Index feature_bytes = shape.features * tokens * sizes.text_width * size_of(sizes.type);
    for (Index i = 0; i < sizes.micro_batches; ++i) {
      OfMicroBatch& own = micro_batches.emplace_back();
      own.pixels =
          allocate_mirrored<std::uint8_t>(arenas, "images", sizes.patches() * shape.grid.patch_bytes());
      own.indices = allocate_mirrored<Token>(arenas, "images", indices);
      own.features = arenas.device.template allocate<std::byte>("images", feature_bytes);
    }
    patch_slot_bytes =
        round_up(sizes.patches() * shape.width * size_of(sizes.type), Ledger<Space::device>::alignment);
    patch_states =
        arenas.device.template allocate<std::byte>("images", (sizes.micro_batches + 1) * patch_slot_bytes);
  }
};

}  // namespace megatrain::detail
