// One file of tokens, in any of the formats of token_format.hpp.
#pragma once

#include <bit>
#include <charconv>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "megatrain/core/error.hpp"
#include "megatrain/core/view.hpp"
#include "megatrain/io/data/picture_table.hpp"
#include "megatrain/io/data/token_format.hpp"
#include "megatrain/io/mapped_file.hpp"

namespace megatrain {

/// A data file was rewritten in place while it was in use.
struct FileChanged : IoError {
  explicit FileChanged(const std::filesystem::path& file, const std::string& sign = "")
      : IoError(file.string() + " was changed while it was in use" + sign +
                "; put it back as it was, and write new data under another name") {}
};

/// Either a stream of tokens that are all trained on, or samples with a loss mask. Opening checks the header,
/// the size, the sample boundaries and the table of pictures; `read` checks the tokens. Any number of threads
/// may read at once.
class TokenFile {
 public:
  explicit TokenFile(std::filesystem::path path)
      : file_(std::move(path)),
        format_(detail::format_of(file_)),
        layout_(detail::layout_of(file_, format_)),
        pictures_(file_, layout_) {
    if (samples() > 0) check_boundaries();
    check_pictures();
  }

  [[nodiscard]] const std::filesystem::path& path() const { return file_.path(); }
  [[nodiscard]] DataFormat format() const { return format_; }
  [[nodiscard]] Index tokens() const { return layout_.tokens; }
  /// A stream has no samples.
  [[nodiscard]] Index samples() const { return layout_.samples; }
  /// The size of the vocabulary that the file was written with, or 0 where its format does not say.
  [[nodiscard]] Index vocabulary() const { return layout_.vocabulary; }
  /// How the file was made, as the JSON of docs/formats.md. It is empty where the format or version does not
  /// say.
  [[nodiscard]] std::string_view notes() const {
    return file_.text().substr(file_.size() - layout_.notes_bytes);
  }

  /// Whether the notes give `key` the value true. It is found as in `document_lengths`.
  [[nodiscard]] bool has_note(const std::string& key) const {
    return notes().find('"' + key + "\": true") != std::string_view::npos;
  }

  [[nodiscard]] FileChange change() const { return file_.change(); }

  /// The position of a sample's first token. `sample_start(samples())` is `tokens()`.
  [[nodiscard]] Index sample_start(Index sample) const {
    detail::require(samples() > 0 && sample >= 0 && sample <= samples(), "TokenFile: no sample ", sample);
    return file_.load<Index>(layout_.bounds_at + 8 * sample);
  }

  /// Calls `visit(first, size)` with each document of a stream, in order. A stream whose notes do not list
  /// the lengths of its documents is one document.
  template <class Visit>
  void for_each_document(Visit visit) const {
    std::string_view lengths = document_lengths();
    if (lengths.empty()) {
      visit(Index{0}, tokens());
      return;
    }
    for (Index first = 0; first < tokens();) {
      Index size = 0;
      const char* end = std::from_chars(lengths.data(), lengths.data() + lengths.size(), size).ptr;
      detail::require(size > 0 && size <= tokens() - first, path().native(),
                      " is damaged: its documents do not cover its ", tokens(), " tokens");
      lengths.remove_prefix(static_cast<std::size_t>(end - lengths.data()));
      if (lengths.starts_with(' ')) lengths.remove_prefix(1);
      visit(first, size);
      first += size;
    }
  }

  [[nodiscard]] bool has_pictures() const { return !pictures_.empty(); }

  /// The pictures of a sample. Their tokens are counted from the start of the file.
  [[nodiscard]] Pictures pictures_of(Index sample) const {
    return pictures_.between(sample_start(sample), sample_start(sample + 1));
  }

  [[nodiscard]] const detail::PictureTable& picture_table() const { return pictures_; }

  /// The stored bytes of the tokens, the mask and the boundaries: all that decides a batch, but for pictures.
  [[nodiscard]] std::string_view content() const {
    const Index end = has_pictures() ? layout_.views_at : file_.size() - layout_.notes_bytes;
    return file_.text().substr(layout_.tokens_at, end - layout_.tokens_at);
  }

  /// Whether the model learns to predict the token at `position`.
  [[nodiscard]] bool supervised(Index position) const { return count_supervised(position, 1) == 1; }

  /// How many of the `length` tokens from position `first` on are supervised.
  [[nodiscard]] Index count_supervised(Index first, Index length) const {
    require_range(first, length);
    if (samples() == 0) return length;
    Index total = 0;
    for (const Index end = first + length; first < end;) {
      const Index bits = detail::lesser(64 - first % 64, end - first);
      const auto word = file_.load<std::uint64_t>(layout_.mask_at + first / 64 * 8);
      const std::uint64_t from_first_on = word >> (first % 64);
      total += std::popcount(from_first_on << (64 - bits));  // This shift drops the bits behind the range.
      first += bits;
    }
    return total;
  }

  /// Fills `out` with the tokens from position `first` on. Throws if one is not below `model_vocabulary`.
  void read(Index first, HostView<Token> out, Index model_vocabulary) const {
    require_range(first, out.size);
    const Index limit = detail::lesser(model_vocabulary, Index{1} << 31);
    if (layout_.token_bytes == 1) {
      widen<std::uint8_t>(first, out, limit);
    } else if (layout_.token_bytes == 2) {
      widen<std::uint16_t>(first, out, limit);
    } else {
      widen<std::uint32_t>(first, out, limit);
    }
  }

 private:
  /// The value of that key of the notes. A search finds it, since JSON escapes the quotes within its strings,
  /// and so a program that only reads data needs no JSON library.
  [[nodiscard]] std::string_view document_lengths() const {
    constexpr std::string_view key = R"("document_lengths": ")";
    const std::size_t at = notes().find(key);
    if (at == std::string_view::npos) return {};
    const std::string_view rest = notes().substr(at + key.size());
    return rest.substr(0, rest.find('"'));
  }

  void require_range(Index first, Index length) const {
    detail::require(first >= 0 && length >= 0 && length <= tokens() - first, "TokenFile: cannot read ",
                    length, " tokens at position ", first, " of ", path().native(), ", which has ", tokens());
  }

  template <class Stored>
  void widen(Index first, HostView<Token> out, Index limit) const {
    // Mappings start on a page, and every header is a multiple of the token size.
    const Stored* stored = reinterpret_cast<const Stored*>(file_.bytes().data + layout_.tokens_at) + first;
    for (Index i = 0; i < out.size; ++i) {
      if (stored[i] >= limit) refuse(stored[i], first + i, limit);
      out.data[i] = static_cast<Token>(stored[i]);
    }
  }

  [[noreturn]] void refuse(Index token, Index position, Index limit) const {
    const std::string fault = detail::concat(file_.name(), ": token ", token, " at position ", position,
                                             " is outside the model's vocabulary of ", limit);
    if (change() != FileChange::none) throw FileChanged(path(), " (" + fault + ')');
    throw InvalidArgument(fault + (format_ == DataFormat::text
                                       ? "; text read as bytes needs a vocabulary of 256"
                                       : "; tokenize the data with this model's tokenizer"));
  }

  void check_boundaries() const {
    for (Index sample = 0; sample < samples(); ++sample) {
      if (sample_start(sample) < sample_start(sample + 1)) continue;
      throw InvalidArgument(detail::concat(file_.name(), " is damaged: sample ", sample, " runs from token ",
                                           sample_start(sample), " to ", sample_start(sample + 1)));
    }
    detail::require(sample_start(0) == 0 && sample_start(samples()) == tokens(), file_.name(),
                    " is damaged: its samples do not cover its ", tokens(), " tokens");
  }

  void check_pictures() const {
    Index next_sample = 1;
    pictures_.check(file_.name(), tokens(), [&, this](Index position) {
      while (sample_start(next_sample) <= position) ++next_sample;
      return sample_start(next_sample);
    });
  }

  MappedFile file_;
  DataFormat format_;
  detail::TokenLayout layout_;
  detail::PictureTable pictures_;
};

}  // namespace megatrain
