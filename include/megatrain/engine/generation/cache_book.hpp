// The bookkeeping of a paged cache: which slots and pages are free, and how many sequences share each page.
// It is host code, and knows nothing of what the layers store there.
#pragma once

#include <cstddef>
#include <numeric>
#include <vector>

#include "megatrain/core/error.hpp"
#include "megatrain/core/view.hpp"

namespace megatrain::detail {

/// One sequence's place in the cache.
struct CachePlace {
  Token slot = 0;
  std::vector<Token> pages{};  ///< They are in the order of its tokens.
};

/// Hands out places. What is released may be handed out again at once, because all work on the cache runs in
/// the order in which it was scheduled.
class CacheBook {
 public:
  CacheBook(Index slots, Index pages)
      : free_slots_(falling(slots)), free_pages_(falling(pages)), users_(static_cast<std::size_t>(pages)) {}

  [[nodiscard]] Index free_slots() const { return count(free_slots_); }
  [[nodiscard]] Index free_pages() const { return count(free_pages_); }

  /// Takes a slot, with no pages yet.
  CachePlace open() { return {.slot = take_last(free_slots_)}; }

  /// Takes a slot that shares the first `shared_pages` of another place. Nobody may write to those any more.
  CachePlace fork(const CachePlace& source, Index shared_pages) {
    CachePlace place = open();
    place.pages.assign(source.pages.begin(), source.pages.begin() + shared_pages);
    for (const Token page : place.pages) ++view_of(users_)[page];
    return place;
  }

  /// Adds pages of its own to a place, until it has `pages`.
  void grow(CachePlace& place, Index pages) {
    while (count(place.pages) < pages) {
      place.pages.push_back(take_last(free_pages_));
      view_of(users_)[place.pages.back()] = 1;
    }
  }

  /// Frees the slot, and those of its pages that no other place shares.
  void release(const CachePlace& place) {
    free_slots_.push_back(place.slot);
    for (const Token page : place.pages) {
      if (--view_of(users_)[page] == 0) free_pages_.push_back(page);
    }
  }

 private:
  /// The free lists are taken from their ends, so the lowest numbers go first.
  static std::vector<Token> falling(Index size) {
    std::vector<Token> numbers(static_cast<std::size_t>(size));
    std::iota(numbers.rbegin(), numbers.rend(), 0);
    return numbers;
  }

  static Token take_last(std::vector<Token>& free_list) {
    require<OutOfMemory>(!free_list.empty(), "the cache has no room left");
    const Token taken = free_list.back();
    free_list.pop_back();
    return taken;
  }

  std::vector<Token> free_slots_;
  std::vector<Token> free_pages_;
  std::vector<Token> users_;  // For each page, how many places have it.
};

}  // namespace megatrain::detail
