// Refuses images that a model cannot take, or for which a trainer has no room.
#pragma once

#include <algorithm>
#include <string>

#include "megatrain/core/batch.hpp"
#include "megatrain/engine/step/tower_tiles.hpp"

namespace megatrain::detail {

/// Checks an image's sides. `name` is that of the image in messages, here and below.
inline void check_image_size(const Image& image, const std::string& name, const TowerTiles& tower) {
  require(!tower.empty(), "the model has no tower, so it takes no images");
  const TowerShape& shape = tower.shape;
  const auto require_size = [&](bool is_right, const auto&... rule) {
    require(is_right, name, " is ", image.width, " pixels wide and ", image.height, " high, but ", rule...);
  };
  const Index unit = shape.grid.token_size();
  require_size(image.height > 0 && image.width > 0 && image.height % unit == 0 && image.width % unit == 0,
               "both sides must be positive multiples of ", unit);
  require_size(shape.fixed_side == 0 || (image.height == shape.fixed_side && image.width == shape.fixed_side),
               "the tower takes only squares of ", shape.fixed_side);
  // The second bound keeps the number of an image's bytes from overflowing.
  const Index longest_side = shape.longest_side > 0 ? shape.longest_side : Index{1} << 30;
  require_size(std::max(image.height, image.width) <= longest_side, "the tower takes no side above ",
               longest_side);
}

/// The image must have passed `check_image_size`.
inline void check_pixels(const Image& image, const std::string& name) {
  require(count(image.pixels) == image.height * image.width * Image::colours, name, " is ", image.width,
          " pixels wide and ", image.height, " high, but it has ", image.pixels.size(),
          " bytes, and each pixel needs ", Image::colours);
}

/// The batch's shape and positions must have been checked. `limits` must be `within` its length.
inline void check_batch_images(const Batch& batch, const TowerTiles& tower, const ImageLimits& limits) {
  Index previous_end = 0;
  Index tokens_in_row = 0;
  for (Index number = 0; number < count(batch.images); ++number) {
    const Image& image = view_of(batch.images)[number];
    const std::string name = concat("image ", number);
    check_image_size(image, name, tower);
    check_pixels(image, name);
    const Index first = image.first_token;
    const Index tokens = tower.shape.grid.tokens(image);
    require(first >= previous_end && first <= count(batch.tokens) - tokens, "image ", number, " has ", tokens,
            " tokens from index ", first,
            " on, but must lie within the batch and behind the image before it");

    const Index last = first + tokens - 1;
    const HostView<const Token> positions = view_of(batch.positions);
    const bool is_in_one_sample = first / batch.length == last / batch.length &&
                                  (positions.empty() || positions[last] - positions[first] == tokens - 1);
    require(is_in_one_sample, "the ", tokens, " tokens of image ", number, " do not lie in one sample");

    const bool starts_row = previous_end <= first / batch.length * batch.length;
    tokens_in_row = (starts_row ? 0 : tokens_in_row) + tokens;
    require(tokens <= limits.tokens_per_image && tokens_in_row <= limits.tokens_per_sequence, "image ",
            number, " has ", tokens, " tokens, and its sequence at least ", tokens_in_row,
            " of images, but TrainerOptions::images has room for ", limits.tokens_per_image, " and ",
            limits.tokens_per_sequence);
    previous_end = last + 1;
  }
}

}  // namespace megatrain::detail
