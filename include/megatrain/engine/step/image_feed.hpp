// Cuts the images of a micro-batch into patches in pinned memory, and lists where those lie. This is host
// work alone. The caller queues the uploads.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "megatrain/engine/step/image_buffers.hpp"
#include "megatrain/engine/step/staged_images.hpp"

namespace megatrain::detail {

/// An image, and the row of its first token in a micro-batch.
struct PlacedImage {
  const Image* image = nullptr;
  Index first_row = 0;
};

/// An image uses so many fewer of `Sequences::grid_positions` than it has tokens.
inline Index unused_positions(const Image& image, const PatchGrid& grid) {
  return grid.tokens(image) - std::max(image.height, image.width) / grid.token_size();
}

/// Sets `Sequences::grid_positions`, given each token's place in its sample. `grid_positions` has
/// `ImageBuffers::axes` numbers for each token, and `images` are in the order of their rows.
inline void write_grid_positions(HostView<Token> grid_positions, HostView<const Token> positions,
                                 std::span<const PlacedImage> images, const PatchGrid& grid) {
  Index token = 0;
  const auto write = [&](Index time, Index row, Index column) {
    const HostView<Token> axes = grid_positions.slice(ImageBuffers::axes * token++, ImageBuffers::axes);
    axes[PatchPlace::time] = static_cast<Token>(time);
    axes[PatchPlace::row] = static_cast<Token>(row);
    axes[PatchPlace::column] = static_cast<Token>(column);
  };

  Index shift = 0;  // This is the sum of `unused_positions` over the sample's images so far.
  while (token < positions.size) {
    if (positions[token] == 0) shift = 0;
    const Index position = positions[token] - shift;
    if (images.empty() || images.front().first_row != token) {
      write(position, position, position);
      continue;
    }
    const Index rows = images.front().image->height / grid.token_size();
    const Index columns = images.front().image->width / grid.token_size();
    for (Index i = 0; i < rows * columns; ++i)
      write(position, position + i / columns, position + i % columns);
    shift += unused_positions(*images.front().image, grid);
    images = images.subspan(1);
  }
}

/// Stages the images of each micro-batch in that micro-batch's part of the buffers.
class ImageFeed {
 public:
  /// What `stage` has made of one micro-batch.
  struct Staged {
    StagedImages images{};
    // These two are for the `Sequences` of the text.
    Matrix<const Token> grid_positions{};
    HostView<const TokenRange> ranges{};
    std::vector<Mirrored<std::byte>> uploads{};  // The caller must upload them.
  };

  /// The buffers must outlive it.
  explicit ImageFeed(const ImageBuffers& buffers)
      : buffers_(&buffers), grid_(buffers.sizes.tower.shape.grid), ranges_(buffers.micro_batches.size()) {}

  /// `images` must fit the buffers' room, and be in the order of their rows. `positions` has each token's
  /// place in its sample. The views are valid until the same `number` is staged again, which may happen only
  /// when these uploads are done.
  Staged stage(std::size_t number, std::span<const PlacedImage> images, HostView<const Token> positions) {
    if (images.empty()) return {};
    const ImageBuffers::OfMicroBatch& memory = buffers_->micro_batches.at(number);
    const ImageSizes& sizes = buffers_->sizes;

    // 1. Find each image's tokens.
    std::vector<TokenRange>& ranges = ranges_[number];
    ranges.clear();
    Index real_tokens = 0;
    for (const auto& [image, first_row] : images) {
      ranges.push_back({static_cast<Token>(first_row), static_cast<Token>(first_row + grid_.tokens(*image))});
      real_tokens += grid_.tokens(*image);
    }

    // 2. Write the images, and then filler up to the rounded size.
    Lists lists = take_lists(memory, sizes.room.rounded(real_tokens), positions.size);
    for (const PlacedImage& placed : images) write_image(lists, placed);
    while (lists.written_tokens < lists.text_rows.host.size)
      write_filler(lists,
                   std::min(lists.text_rows.host.size - lists.written_tokens, sizes.room.tokens_per_image));
    const Index patches = lists.positions.host.size;
    lists.starts.host[lists.samples] = static_cast<Token>(patches);
    const Mirrored<Token> starts = lists.starts.first(lists.samples + 1);
    write_grid_positions(lists.grid_positions.host, positions, images, grid_);

    // 3. Describe it all as it will lie on the device.
    const Matrix<const Token> places(lists.places.device.data, patches, PatchPlace::size);
    Staged staged;
    staged.images.patches = {.count = 1,
                             .length = patches,
                             .positions = lists.positions.device,
                             .starts = starts.host,
                             .device_starts = starts.device,
                             .grid_positions = places.slice_cols(0, ImageBuffers::axes),
                             .longest_sample = sizes.room.tokens_per_image * grid_.patches_per_token()};
    staged.images.pixels = {lists.pixels.device.data, patches, grid_.patch_bytes()};
    staged.images.places = places;
    staged.images.text_rows = lists.text_rows.device;
    staged.images.features = memory.features;
    staged.images.feature_count = sizes.tower.shape.features;
    staged.images.feature_width = sizes.text_width;
    staged.grid_positions = {lists.grid_positions.device.data, positions.size, ImageBuffers::axes};
    staged.ranges = view_of(ranges);
    const Index used_indices = starts.host.end() - memory.indices.host.begin();
    staged.uploads = {lists.pixels.as<std::byte>(), memory.indices.first(used_indices).as<std::byte>()};
    return staged;
  }

 private:
  /// One micro-batch's lists while they are being written.
  struct Lists {
    Mirrored<std::uint8_t> pixels{};
    // These lie end to end, so that one copy uploads them all.
    Mirrored<Token> places{};
    Mirrored<Token> positions{};  // Each patch's number in its image.
    Mirrored<Token> text_rows{};
    Mirrored<Token> grid_positions{};
    Mirrored<Token> starts{};  // Each image's first patch. It has all the room that is left.

    Index written_tokens = 0;
    Index samples = 0;
  };

  [[nodiscard]] Lists take_lists(const ImageBuffers::OfMicroBatch& memory, Index tokens,
                                 Index text_tokens) const {
    const Index patches = tokens * grid_.patches_per_token();
    Index taken = 0;
    const auto take = [&](Index size) {
      taken += size;
      return memory.indices.slice(taken - size, size);
    };
    Lists lists{.pixels = memory.pixels.first(patches * grid_.patch_bytes())};
    lists.places = take(patches * PatchPlace::size);
    lists.positions = take(patches);
    lists.text_rows = take(tokens);
    lists.grid_positions = take(text_tokens * ImageBuffers::axes);
    lists.starts = take(memory.indices.host.size - taken);
    return lists;
  }

  /// Adds a sample of so many tokens to the lists of starts and positions, and returns its first patch.
  Index begin_sample(Lists& lists, Index tokens) const {
    const Index first_patch = lists.written_tokens * grid_.patches_per_token();
    lists.starts.host[lists.samples++] = static_cast<Token>(first_patch);
    for (Index i = 0; i < tokens * grid_.patches_per_token(); ++i)
      lists.positions.host[first_patch + i] = static_cast<Token>(i);
    return first_patch;
  }

  void write_place(const Lists& lists, Index patch, Index row, Index column, Index height,
                   Index width) const {
    const HostView<Token> place = lists.places.host.slice(patch * PatchPlace::size, PatchPlace::size);
    place[PatchPlace::time] = 0;
    place[PatchPlace::row] = static_cast<Token>(row);
    place[PatchPlace::column] = static_cast<Token>(column);
    place[PatchPlace::image_rows] = static_cast<Token>(height / grid_.patch_size);
    place[PatchPlace::image_columns] = static_cast<Token>(width / grid_.patch_size);
  }

  void write_image(Lists& lists, const PlacedImage& placed) const {
    const Image& image = *placed.image;
    const Index token_columns = image.width / grid_.token_size();
    Index patch = begin_sample(lists, grid_.tokens(image));
    for (Index token = 0; token < grid_.tokens(image); ++token) {
      lists.text_rows.host[lists.written_tokens++] = static_cast<Token>(placed.first_row + token);
      for (Index i = 0; i < grid_.patches_per_token(); ++i, ++patch) {
        const Index row = token / token_columns * grid_.merge + i / grid_.merge;
        const Index column = token % token_columns * grid_.merge + i % grid_.merge;
        write_place(lists, patch, row, column, image.height, image.width);
        copy_patch(&lists.pixels.host[patch * grid_.patch_bytes()], image, row, column);
      }
    }
  }

  void copy_patch(std::uint8_t* to, const Image& image, Index row, Index column) const {
    const Index side = grid_.patch_size;
    const Index line_bytes = side * Image::colours;
    for (Index line = 0; line < side; ++line) {
      const Index first_pixel = (row * side + line) * image.width + column * side;
      std::memcpy(to + line * line_bytes, &view_of(image.pixels)[first_pixel * Image::colours],
                  static_cast<std::size_t>(line_bytes));
    }
  }

  /// Each patch of the filler is black, and is the corner of the smallest image that the tower takes.
  void write_filler(Lists& lists, Index tokens) const {
    const Index side = std::max(buffers_->sizes.tower.shape.fixed_side, grid_.token_size());
    const Index first_patch = begin_sample(lists, tokens);
    const Index patches = tokens * grid_.patches_per_token();
    for (Index i = 0; i < patches; ++i) write_place(lists, first_patch + i, 0, 0, side, side);
    std::ranges::fill(
        lists.pixels.host.slice(first_patch * grid_.patch_bytes(), patches * grid_.patch_bytes()), 0);
    std::ranges::fill(lists.text_rows.host.slice(lists.written_tokens, tokens), -1);
    lists.written_tokens += tokens;
  }

  const ImageBuffers* buffers_;
  PatchGrid grid_;
  std::vector<std::vector<TokenRange>> ranges_;  // For each micro-batch.
};

}  // namespace megatrain::detail
