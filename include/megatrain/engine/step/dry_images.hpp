// The images of a dry run. There are as many as the limits allow, and they are as large as those allow. All
// their memory on the device is phantom.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "megatrain/engine/step/image_buffers.hpp"
#include "megatrain/engine/step/staged_images.hpp"

namespace megatrain::detail {

/// The views that it gives are valid as long as it lives.
class DryImages {
 public:
  /// The text has so many `sequences` of that `length`, and `limits` must be `within` that.
  DryImages(const TowerTiles& tower, const ImageLimits& limits, Index sequences, Index length,
            Index text_width)
      : tower_(tower), room_(ImageRoom::of(limits, sequences)), text_width_(text_width) {
    if (tower.empty()) return;
    for (Index row = 0; row < sequences; ++row) {
      for (Index first = 0; first < limits.tokens_per_sequence; first += limits.tokens_per_image) {
        const Index end = std::min(first + limits.tokens_per_image, limits.tokens_per_sequence);
        ranges_.push_back({static_cast<Token>(row * length + first), static_cast<Token>(row * length + end)});
        starts_.push_back(static_cast<Token>(starts_.back() + patches(end - first)));
      }
    }
  }

  /// Adds the images to the sequences of the text, if the model has a tower.
  [[nodiscard]] Sequences in_text(Sequences text) const {
    if (tower_.empty()) return text;
    text.grid_positions = {indices(0).data, text.tokens(), ImageBuffers::axes};
    text.images = view_of(ranges_);
    return text;
  }

  [[nodiscard]] StagedImages staged() const {
    const Index rows = patches(room_.tokens);
    const Matrix<const Token> places(indices(0).data, rows, PatchPlace::size);
    const DeviceView<std::byte> memory = phantom_memory<Space::device>();
    const Sequences of_patches{.count = 1,
                               .length = rows,
                               .positions = indices(rows),
                               .starts = view_of(starts_),
                               .device_starts = indices(count(starts_)),
                               .grid_positions = places.slice_cols(0, ImageBuffers::axes),
                               .longest_sample = patches(room_.tokens_per_image)};
    return {.patches = of_patches,
            .pixels = {memory.as<const std::uint8_t>().data, rows, tower_.shape.grid.patch_bytes()},
            .places = places,
            .text_rows = indices(room_.tokens),
            .features = memory,
            .feature_count = tower_.shape.features,
            .feature_width = text_width_};
  }

 private:
  static DeviceView<const Token> indices(Index size) {
    return phantom_memory<Space::device>().as<const Token>().first(size);
  }

  [[nodiscard]] Index patches(Index tokens) const { return tokens * tower_.shape.grid.patches_per_token(); }

  TowerTiles tower_;
  ImageRoom room_;
  Index text_width_;
  std::vector<TokenRange> ranges_;
  std::vector<Token> starts_{0};  // Each image's first patch, and then the number of patches.
};

}  // namespace megatrain::detail
