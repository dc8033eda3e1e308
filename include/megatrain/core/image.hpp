// Images as a batch carries them, and how a model cuts them into patches and tokens.
#pragma once

#include <cstdint>
#include <vector>

#include "megatrain/core/types.hpp"

namespace megatrain {

/// A picture that has been resized for its model. It takes the place of consecutive tokens of one sample, so
/// the ids of those tokens do not matter.
struct Image {
  static constexpr Index colours = 3;

  Index height = 0;
  Index width = 0;
  /// The pixels go row by row. Each has a byte for red, for green and for blue.
  std::vector<std::uint8_t> pixels{};
  Index first_token = 0;  ///< The place of its first token among all tokens of the batch or the prompt.
};

/// A *patch* is a square of pixels, and is to a vision model what a token is to a language model. A square of
/// patches becomes one token of the text. An image's tokens go row by row, and so do the patches of a token:
///
///   with `merge` = 2, the patches   0  1 |  4  5     give the tokens   0 | 1
///                                   2  3 |  6  7                       --+--
///                                  ------+------                       2 | 3
///                                   8  9 | 12 13
///                                  10 11 | 14 15
struct PatchGrid {
  Index patch_size = 0;  ///< The side of a patch, in pixels.
  Index merge = 1;       ///< The side of a token, in patches.

  /// The side of a token in pixels. It must divide both sides of an image.
  [[nodiscard]] Index token_size() const { return patch_size * merge; }
  [[nodiscard]] Index patches_per_token() const { return merge * merge; }
  [[nodiscard]] Index patch_bytes() const { return patch_size * patch_size * Image::colours; }
  [[nodiscard]] Index tokens(const Image& image) const {
    return (image.height / token_size()) * (image.width / token_size());
  }
};

/// The most that batches will have of images, which sizes the memory for them. A limit of 0 means a whole
/// sequence.
struct ImageLimits {
  Index tokens_per_sequence = 0;  ///< All images of one row of a batch have at most so many tokens together.
  Index tokens_per_image = 0;

  /// The same limits, with the length of the sequences in place of each that is 0 or larger than that.
  [[nodiscard]] ImageLimits within(Index seq_len) const {
    const auto at_most = [](Index limit, Index most) { return limit > 0 && limit < most ? limit : most; };
    const Index of_sequence = at_most(tokens_per_sequence, seq_len);
    return {.tokens_per_sequence = of_sequence, .tokens_per_image = at_most(tokens_per_image, of_sequence)};
  }

  bool operator==(const ImageLimits&) const = default;
};

}  // namespace megatrain
