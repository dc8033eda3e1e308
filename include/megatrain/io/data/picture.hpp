// Where the images of some data come from. Data files hold no pixels, and only refer to their pictures.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "megatrain/core/image.hpp"
#include "megatrain/core/random.hpp"

namespace megatrain {

/// A *picture* is an image as the user has it, before it is resized. It gives one *view*, or several if the
/// model's processor splits it. Each view becomes one `Image` of a batch. The library decodes no picture:
/// that is left to the program, which then fills `Image::pixels`.
struct Picture {
  struct View {
    Index first_token = 0;  ///< It is counted in whatever lists the picture: a file, a batch or a prompt.
    Index tokens = 0;
    Index height = 0;
    Index width = 0;
  };

  std::vector<View> views{};     ///< There is at least one, and their tokens ascend.
  std::uint64_t digest = 0;      ///< A hash of the picture's own bytes.
  std::filesystem::path file{};  ///< The picture's file, or the data file that embeds it.
  std::string reference{};       ///< What else the decoder needs to find it, such as the number of a row.
  /// The size of that file and its time of modification, when the data was prepared.
  Index file_bytes = 0;
  Index file_nanoseconds = 0;

  /// A hash of the source and of the views' sizes. Pictures with the same key have the same pixels.
  [[nodiscard]] std::uint64_t key() const {
    Random hash(digest);
    for (const View& view : views) hash = hash.fork(view.height).fork(view.width);
    return hash.bits(0);
  }
};

using Pictures = std::vector<Picture>;

/// Returns an image for each view of the pictures, without its pixels.
inline std::vector<Image> images_of(const Pictures& pictures) {
  std::vector<Image> images;
  for (const Picture& picture : pictures) {
    for (const Picture::View& view : picture.views)
      images.push_back({.height = view.height, .width = view.width, .first_token = view.first_token});
  }
  return images;
}

/// What some samples have of images.
struct ImageSummary {
  Index pictures = 0;
  Index views = 0;
  Index tokens = 0;
  /// No row exceeds these, however the samples are packed. They are 0 if there are no pictures.
  ImageLimits limits{};

  /// Counts the pictures of a sample that takes `length` places in rows of `seq_len`.
  void add(const Pictures& of_sample, Index length, Index seq_len) {
    if (of_sample.empty()) return;
    const Index tokens_before = tokens;
    for (const Picture& picture : of_sample) {
      ++pictures;
      for (const Picture::View& view : picture.views) {
        ++views;
        tokens += view.tokens;
        limits.tokens_per_image = std::max(limits.tokens_per_image, view.tokens);
      }
    }
    // A row has no larger share of image tokens than the sample with the largest.
    const Index in_full_row = (tokens - tokens_before) * seq_len / length;
    limits.tokens_per_sequence = std::max(limits.tokens_per_sequence, in_full_row);
  }
};

}  // namespace megatrain
