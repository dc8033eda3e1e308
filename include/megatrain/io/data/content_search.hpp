// Finds the same tokens in two places: by a hash of a whole sample, or as a passage within a stream.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "megatrain/core/random.hpp"
#include "megatrain/io/data/joined_files.hpp"

namespace megatrain::detail {

/// Hashes and compares spans of any size, a chunk at a time. The results depend on the tokens and the
/// pictures alone, and not on the format of their files.
class TokenReader {
 public:
  explicit TokenReader(Index vocabulary) : vocabulary_(vocabulary) {}

  std::uint64_t hash(const JoinedFiles& files, TokenSpan span) {
    auto hash = static_cast<std::uint64_t>(span.size());
    for (Index at = span.first; at < span.end; at += chunk) {
      for (const Token token : read(files, at, std::min(chunk, span.end - at), one_)) {
        hash = (hash ^ static_cast<std::uint64_t>(token)) * 0x9E3779B97F4A7C15ULL;
        hash ^= hash >> 32U;
      }
    }
    return add_pictures(hash, files, span);
  }

  /// Stops at the first chunk that differs.
  bool equal(const JoinedFiles& one, Index one_first, const JoinedFiles& other, Index other_first,
             Index size) {
    for (Index done = 0; done < size; done += chunk) {
      const Index piece = std::min(chunk, size - done);
      if (read(one, one_first + done, piece, one_) != read(other, other_first + done, piece, other_))
        return false;
    }
    return add_pictures(0, one, {one_first, one_first + size}) ==
           add_pictures(0, other, {other_first, other_first + size});
  }

 private:
  static constexpr Index chunk = 256;

  /// Leaves `hash` as it is if the span has no picture.
  static std::uint64_t add_pictures(std::uint64_t hash, const JoinedFiles& files, TokenSpan span) {
    for (const Picture& picture : files.pictures_in(span))
      hash = Random(hash).fork(static_cast<Index>(picture.digest)).bits(0);
    return hash;
  }

  const std::vector<Token>& read(const JoinedFiles& files, Index first, Index size,
                                 std::vector<Token>& buffer) {
    buffer.resize(static_cast<std::size_t>(size));
    files.read(first, view_of(buffer), vocabulary_, used_);
    return buffer;
  }

  Index vocabulary_;
  FilesInUse used_;
  std::vector<Token> one_;
  std::vector<Token> other_;
};

/// A set of hashes in one open-addressed table. It takes 11 to 22 bytes for each, where `std::unordered_set`
/// takes 40.
class HashSet {
 public:
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] bool contains(std::uint64_t hash) const { return slots_[slot_of(stored(hash))] != 0; }

  /// Returns whether `hash` is new.
  bool insert(std::uint64_t hash) {
    if (contains(hash)) return false;
    ++size_;
    if (4 * size_ > 3 * slots_.size()) grow();
    slots_[slot_of(stored(hash))] = stored(hash);
    return true;
  }

 private:
  /// 0 marks a free slot.
  static std::uint64_t stored(std::uint64_t hash) { return std::max<std::uint64_t>(hash, 1); }

  /// The slot that has `value`, or else the free one that it would get.
  [[nodiscard]] std::size_t slot_of(std::uint64_t value) const {
    const std::size_t mask = slots_.size() - 1;
    std::size_t slot = Random(value).bits(0) & mask;
    while (slots_[slot] != 0 && slots_[slot] != value) slot = (slot + 1) & mask;
    return slot;
  }

  void grow() {
    const auto old = std::exchange(slots_, std::vector<std::uint64_t>(2 * slots_.size()));
    for (const std::uint64_t value : old) {
      if (value != 0) slots_[slot_of(value)] = value;
    }
  }

  std::vector<std::uint64_t> slots_ = std::vector<std::uint64_t>(16);
  std::size_t size_ = 0;
};

/// Finds the long documents of one stream wherever they stand whole in another, also in the middle of a
/// document. That is the case of a held-out text that was copied out of the training text.
///
/// A document is indexed by its anchors: the 16 tokens from each of 64 consecutive positions. The search
/// hashes the other stream at every 64th position only, since one of those must meet an anchor of any
/// occurrence, and then compares the whole document. The index takes 1.5 KiB for each document.
class PassageSearch {
 public:
  /// `documents` must outlive the search.
  PassageSearch(const JoinedFiles& documents, Index vocabulary)
      : documents_(&documents), reader_(vocabulary) {
    documents.for_each_document([&, this](TokenSpan document) {
      if (document.size() >= shortest) add(document);
    });
    std::ranges::sort(anchors_, {},
                      [](const Anchor& anchor) { return std::pair(anchor.hash, anchor.position); });
  }

  /// The spans of `stream` that hold one of the documents. They may overlap.
  std::vector<TokenSpan> find_in(const JoinedFiles& stream) {
    std::vector<TokenSpan> found;
    if (anchors_.empty()) return found;
    for (Index at = 0; at + anchor_size <= stream.tokens(); at += stride) {
      const auto matches =
          std::ranges::equal_range(anchors_, reader_.hash(stream, {at, at + anchor_size}), {}, &Anchor::hash);
      // Many documents share an anchor only in boilerplate, where comparing them all would take long.
      if (count(matches) > most_candidates) continue;
      for (const Anchor& anchor : matches) {
        if (const auto span = occurrence(anchor, stream, at)) found.push_back(*span);
      }
    }
    return found;
  }

 private:
  /// A shorter text may recur by chance, as a phrase or a licence notice does.
  static constexpr Index shortest = 256;
  /// So many tokens at each end need not agree: a document has its BOS and EOS there, and words that are cut.
  static constexpr Index edge = 8;
  static constexpr Index stride = 64;
  static constexpr Index anchor_size = 16;
  static constexpr Index most_candidates = 8;

  struct Anchor {
    std::uint64_t hash;
    Index position;
    std::size_t document;  ///< Its number in `indexed_`.
  };

  /// Takes the first place from the document's middle on whose anchors all differ. A text that keeps
  /// repeating one line has none, and is not searched for: it would match everywhere in others of its kind.
  void add(TokenSpan document) {
    for (Index first = document.first + document.size() / 2;
         first + stride + anchor_size <= document.end - edge; first += stride) {
      std::vector<Anchor> anchors;
      HashSet seen;
      for (Index at = first; at < first + stride; ++at) {
        const std::uint64_t hash = reader_.hash(*documents_, {at, at + anchor_size});
        if (!seen.insert(hash)) break;
        anchors.push_back({.hash = hash, .position = at, .document = indexed_.size()});
      }
      if (count(anchors) < stride) continue;
      anchors_.insert(anchors_.end(), anchors.begin(), anchors.end());
      indexed_.push_back(document);
      return;
    }
  }

  /// Where the anchor's document stands in `stream`, if it does so with that anchor at `at`.
  std::optional<TokenSpan> occurrence(const Anchor& anchor, const JoinedFiles& stream, Index at) {
    const TokenSpan document = indexed_[anchor.document];
    const Index first = at - (anchor.position - document.first);
    const Index end = first + document.size();
    if (first + edge < 0 || end - edge > stream.tokens()) return std::nullopt;
    if (!reader_.equal(*documents_, document.first + edge, stream, first + edge, document.size() - 2 * edge))
      return std::nullopt;
    return TokenSpan{std::max<Index>(first, 0), std::min(end, stream.tokens())};
  }

  const JoinedFiles* documents_;
  TokenReader reader_;
  std::vector<TokenSpan> indexed_;
  std::vector<Anchor> anchors_;
};

}  // namespace megatrain::detail
