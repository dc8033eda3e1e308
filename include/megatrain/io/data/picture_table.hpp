// The section of a token file that lists its pictures. See docs/formats.md.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "megatrain/io/data/picture.hpp"
#include "megatrain/io/data/token_format.hpp"

namespace megatrain::detail {

/// Reads the table in place, so its size costs no memory. The file's mapping must outlive it. Positions are
/// those of the file's tokens.
class PictureTable {
 public:
  PictureTable(const MappedFile& file, const TokenLayout& layout)
      // Mappings start on a page, and the table at a multiple of 8 bytes.
      : views_(reinterpret_cast<const StoredView*>(file.bytes().data + layout.views_at), layout.views),
        references_(file.text().substr(layout.references_at, layout.reference_bytes)) {}

  [[nodiscard]] bool empty() const { return views_.empty(); }

  /// Throws unless every view is sound and lies within one sample. `sample_end` gives the end of the sample
  /// that has a position, and is called with ascending positions.
  template <class SampleEnd>
  void check(const std::string& file_name, Index tokens, SampleEnd sample_end) const {
    constexpr Index longest_side = Index{1} << 24;  // Keeps the size of an image from overflowing.
    const auto is_between = [](Index least, Index value, Index most) {
      return least <= value && value <= most;
    };
    StoredView before{.piece = -1};
    Index end = 0;  // The end of the sample in which the picture has begun.
    for (const StoredView& view : views_) {
      bool is_sound = is_between(before.end(), view.first_token, tokens - 1);
      if (is_sound && view.piece == 0) end = sample_end(view.first_token);
      is_sound = is_sound && is_between(1, view.tokens, end - view.first_token) &&
                 is_between(1, view.height, longest_side) && is_between(1, view.width, longest_side) &&
                 (view.piece == 0 || view.piece == before.piece + 1) &&
                 is_between(before.reference_end, view.reference_end, count(references_));
      require(is_sound, file_name, " is damaged: view ", &view - views_.data(),
              " of its pictures is out of order or out of bounds");
      before = view;
    }
  }

  /// Returns the pictures that begin at a position from `first` up to, but not including, `end`.
  [[nodiscard]] Pictures between(Index first, Index end) const {
    Pictures pictures;
    for (std::size_t i = first_view_from(first); i < views_.size(); ++i) {
      const StoredView& view = views_[i];
      if (view.piece == 0 && view.first_token >= end) break;
      if (view.piece == 0) pictures.push_back(source_of(i));
      if (pictures.empty()) continue;  // This view belongs to a picture that begins before `first`.
      pictures.back().views.push_back({.first_token = view.first_token,
                                       .tokens = view.tokens,
                                       .height = view.height,
                                       .width = view.width});
    }
    return pictures;
  }

  /// Returns `position`, or the start of the picture that a cut before that token would divide.
  [[nodiscard]] Index cut_at(Index position) const {
    const std::size_t next = first_view_from(position);
    if (next == 0) return position;
    const StoredView& last = views_[next - 1];
    const bool goes_on = last.end() > position || (next < views_.size() && views_[next].piece > 0);
    return goes_on ? views_[next - 1 - last.piece].first_token : position;
  }

  /// Adds to `digest` all that decides the images, which neither their paths nor their files' times do.
  [[nodiscard]] Random add_to(Random digest) const {
    for (const StoredView& view : views_) {
      for (const Index value : {view.first_token, view.tokens, view.height, view.width, view.piece})
        digest = digest.fork(value);
      digest = digest.fork(static_cast<Index>(view.digest));
    }
    return digest;
  }

 private:
  struct StoredView {
    Index first_token = 0;
    Index tokens = 0;
    Index height = 0;
    Index width = 0;
    Index piece = 0;  ///< The view's number within its picture.
    std::uint64_t digest = 0;
    Index file_bytes = 0;
    Index file_nanoseconds = 0;
    Index reference_end = 0;

    [[nodiscard]] Index end() const { return first_token + tokens; }
  };
  static_assert(sizeof(StoredView) == stored_view_bytes);

  [[nodiscard]] std::size_t first_view_from(Index position) const {
    return std::ranges::lower_bound(views_, position, {}, &StoredView::first_token) - views_.begin();
  }

  /// Returns the picture that begins with view `number`, as yet without its views.
  [[nodiscard]] Picture source_of(std::size_t number) const {
    const StoredView& view = views_[number];
    const Index start = number == 0 ? 0 : views_[number - 1].reference_end;
    const std::string_view whole = references_.substr(start, view.reference_end - start);
    const std::string_view path = whole.substr(0, whole.find('\0'));
    return {.digest = view.digest,
            .file = path,
            .reference = std::string(whole.substr(std::min(path.size() + 1, whole.size()))),
            .file_bytes = view.file_bytes,
            .file_nanoseconds = view.file_nanoseconds};
  }

  std::span<const StoredView> views_;
  std::string_view references_;
};

}  // namespace megatrain::detail
