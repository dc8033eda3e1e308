// Several token files, read as one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <set>
#include <utility>
#include <vector>

#include "megatrain/io/data/token_file.hpp"

namespace megatrain::detail {

/// The tokens from `first` up to, but not including, `end`.
struct TokenSpan {
  Index first = 0;
  Index end = 0;

  [[nodiscard]] Index size() const { return end - first; }
};

/// A sample's prompt is all that comes before its first target. Returns the number of those tokens.
inline Index prompt_length(const TokenFile& file, Index sample) {
  const Index first = file.sample_start(sample);
  const Index size = file.sample_start(sample + 1) - first;
  Index prompt = 1;  // The first token is never a target.
  while (prompt < size && !file.supervised(first + prompt)) ++prompt;
  return prompt;
}

/// The files that one task reads. Each is checked before its first read, which could otherwise hit a missing
/// page, and after its last, which could have met new content.
class FilesInUse {
 public:
  const TokenFile& use(const TokenFile& file) {
    if (files_.insert(&file).second && file.change() == FileChange::shrunk) throw FileChanged(file.path());
    return file;
  }
  const TokenFile& use(const TokenFile&&) = delete;

  void finish() const {
    for (const TokenFile* file : files_) {
      if (file->change() != FileChange::none) throw FileChanged(file->path());
    }
  }

 private:
  std::set<const TokenFile*> files_;
};

/// Files end to end, with one numbering for all their tokens.
class JoinedFiles {
 public:
  void append(TokenFile file) {
    starts_.push_back(tokens() + file.tokens());
    has_pictures_ = has_pictures_ || file.has_pictures();
    files_.push_back(std::move(file));
  }

  [[nodiscard]] const std::vector<TokenFile>& files() const { return files_; }
  [[nodiscard]] std::vector<TokenFile> release() && { return std::move(files_); }
  [[nodiscard]] Index tokens() const { return starts_.back(); }

  /// The file that holds a token, and the token's position in that file.
  [[nodiscard]] std::pair<const TokenFile&, Index> locate(Index position) const {
    const Index file = std::ranges::upper_bound(starts_, position) - starts_.begin() - 1;
    return {files_[file], position - starts_[file]};
  }

  /// Fills `out` with the tokens from `first` on, across the ends of files. It enters those files in `used`.
  void read(Index first, HostView<Token> out, Index vocabulary, FilesInUse& used) const {
    for (Index done = 0; done < out.size;) {
      const auto [file, position] = locate(first + done);
      const Index piece = std::min(out.size - done, file.tokens() - position);
      used.use(file).read(position, out.slice(done, piece), vocabulary);
      done += piece;
    }
  }

  /// Returns the pictures that begin within `span`, which lies in one sample. Their tokens are counted as if
  /// the span began at `at`.
  [[nodiscard]] Pictures pictures_in(TokenSpan span, Index at = 0) const {
    if (!has_pictures_ || span.size() <= 0) return {};
    const auto [file, first] = locate(span.first);
    Pictures pictures = file.picture_table().between(first, first + span.size());
    for (Picture& picture : pictures) {
      for (Picture::View& view : picture.views) view.first_token += at - first;
    }
    return pictures;
  }

  /// Appends the same pictures to a batch's list.
  void add_pictures(TokenSpan span, Index at, Pictures& pictures) const {
    for (Picture& picture : pictures_in(span, at)) pictures.push_back(std::move(picture));
  }

  /// Calls `visit(file, sample, span)` with every `stride`th sample of each file: its number in that file,
  /// and its tokens in the joined numbering.
  template <class Visit>
  void for_each_sample(Index stride, Visit visit) const {
    for (std::size_t i = 0; i < files_.size(); ++i) {
      const TokenFile& file = files_[i];
      for (Index sample = 0; sample < file.samples(); sample += stride) {
        visit(file, sample,
              TokenSpan{starts_[i] + file.sample_start(sample), starts_[i] + file.sample_start(sample + 1)});
      }
    }
  }

  /// Calls `visit(span)` with each document of the files, which must be streams.
  template <class Visit>
  void for_each_document(Visit visit) const {
    for (std::size_t i = 0; i < files_.size(); ++i) {
      files_[i].for_each_document(
          [&](Index first, Index size) { visit(TokenSpan{starts_[i] + first, starts_[i] + first + size}); });
    }
  }

 private:
  std::vector<TokenFile> files_;
  std::vector<Index> starts_{0};  // The first token of each file, and then the end of the last.
  bool has_pictures_ = false;
};

/// Files sorted into the two kinds, each kind in the order given.
struct FilesByKind {
  explicit FilesByKind(const std::vector<std::filesystem::path>& paths) {
    for (const auto& path : paths) {
      TokenFile file(path);
      JoinedFiles& kind = file.samples() > 0 ? samples : stream;
      kind.append(std::move(file));
    }
  }

  JoinedFiles stream;
  JoinedFiles samples;
};

}  // namespace megatrain::detail
