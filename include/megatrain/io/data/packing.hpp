// Decides which samples share a row. It sees their lengths alone.
#pragma once

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>
#include <vector>

#include "megatrain/core/random.hpp"

namespace megatrain::detail {

/// Row `r` holds the items `items[starts[r]]` up to, but not including, `items[starts[r + 1]]`.
struct Packing {
  std::vector<Index> items{};
  std::vector<Index> starts{0};

  [[nodiscard]] Index rows() const { return count(starts) - 1; }
};

/// Keeps the order, and starts a new row whenever an item does not fit. Lengths are from 1 to `capacity`.
inline Packing pack_in_order(const std::vector<Index>& lengths, Index capacity) {
  Packing packing;
  Index gap = capacity;
  for (Index item = 0; item < count(lengths); ++item) {
    if (lengths[item] > gap) {
      packing.starts.push_back(item);
      gap = capacity;
    }
    packing.items.push_back(item);
    gap -= lengths[item];
  }
  if (!lengths.empty()) packing.starts.push_back(count(lengths));
  return packing;
}

/// Fills one row after the other: first the longest item left, then random ones until one or two more close
/// the gap exactly. Best-fit decreasing would use up one length after the other, and so leave wide gaps
/// wherever no item is short; drawing at random keeps the choice wide until the end.
class TightPacker {
 public:
  /// `lengths` ascend, are from 1 to `capacity`, and outlive the packer.
  TightPacker(const std::vector<Index>& lengths, Index capacity) : lengths_(&lengths), capacity_(capacity) {
    for (Index item = 0; item < count(lengths); ++item) {
      Run& run = left_.try_emplace(lengths[item], Run{.begin = item, .end = item}).first->second;
      run.end = item + 1;
    }
  }

  Packing pack() && {
    packing_.items.reserve(lengths_->size());
    while (!left_.empty()) {
      gap_ = capacity_;
      take(longest());
      while (!left_.empty() && gap_ >= shortest()) {
        if (!close_gap()) take(filler());
      }
      packing_.starts.push_back(count(packing_.items));
    }
    return std::move(packing_);
  }

 private:
  /// The items of one length that no row holds yet.
  struct Run {
    Index begin;
    Index end;
  };

  /// Bounds the work per item, whatever the number of different lengths.
  static constexpr Index most_probes = 64;

  [[nodiscard]] Index shortest() const { return left_.begin()->first; }
  [[nodiscard]] Index longest() const { return left_.rbegin()->first; }
  [[nodiscard]] Index longest_within(Index limit) const { return std::prev(left_.upper_bound(limit))->first; }
  [[nodiscard]] Index available(Index length) const {
    const auto run = left_.find(length);
    return run == left_.end() ? 0 : run->second.end - run->second.begin;
  }

  /// Puts the next item of that length into the row.
  void take(Index length) {
    const auto run = left_.find(length);
    packing_.items.push_back(run->second.begin++);
    if (run->second.begin == run->second.end) left_.erase(run);
    gap_ -= length;
  }

  /// Fills the row exactly with one item or two, if it finds any that do. Returns whether it did.
  bool close_gap() {
    if (available(gap_) > 0) {
      take(gap_);
      return true;
    }
    auto run = left_.lower_bound(ceil_div(gap_, 2));
    for (Index probe = 0; probe < most_probes && run != left_.end() && run->first < gap_; ++probe, ++run) {
      const Index first = run->first;
      const Index second = gap_ - first;
      if (available(second) < (first == second ? 2 : 1)) continue;
      take(first);
      take(second);
      return true;
    }
    return false;
  }

  /// Returns a length that fits and, where possible, leaves a gap that others can fill.
  Index filler() {
    const Index limit = gap_ - 2 * shortest();
    if (limit < shortest()) return longest_within(gap_);
    const Index drawn = (*lengths_)[Random(0).below(count(packing_.items), count(*lengths_))];
    return longest_within(std::clamp(drawn, shortest(), limit));
  }

  const std::vector<Index>* lengths_;
  Index capacity_;
  Index gap_ = 0;              // What is still free in the row that is being filled.
  std::map<Index, Run> left_;  // The items that are left, by their length.
  Packing packing_;
};

inline Packing pack_tightly(const std::vector<Index>& ascending_lengths, Index capacity) {
  return TightPacker(ascending_lengths, capacity).pack();
}

}  // namespace megatrain::detail
