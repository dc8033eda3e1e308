// The order in which generation spends device memory on weights.
//
// Every streamed byte costs a step the same time, so the order matters only for the rings and for keeping the
// link busy. It has six stages:
//
//   1. The head, and a table that would cross the link whole. They are often the largest tiles, and the slots
//      of the ring shrink without them.
//   2. Segment 0 of each layer that has experts, after which that ring is not needed at all.
//   3. All other segments. Any number of them is spread evenly over the pass, so that the link always has a
//      segment to upload while one that stays is computed.
//   4. A table that the host could look tokens up in. It saves the link nothing, but it allows graphs.
//   5. Encoded segments are expanded for good. That gains nothing while a step still waits for the link.
//   6. The tower, if the prompts have images. No decoding step needs it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "megatrain/engine/step/generation_buffers.hpp"

namespace megatrain::detail {

/// A number of moves stands for so many from the start of the order. A move makes one segment stay, or
/// expands one that stays.
class StayingOrder {
 public:
  /// `routes` are those of the plan for training.
  StayingOrder(const Workload& workload, const PerGroup<Route>& routes, bool takes_images) {
    const auto segments = segments_in_order(workload.groups);
    const bool table_by_rows =
        routes[workload.groups.table()].by_rows && workload.groups.ranks() == 1 && !workload.tied;

    std::vector<std::vector<Move>> stages(6);
    for (std::size_t number = 0; number < segments.size(); ++number) {
      const Group& first = segments[number].front();
      const bool is_resident = std::ranges::none_of(
          segments[number], [&](const Group& group) { return routes[group].binds_copy; });
      start_.push_back(is_resident ? Stay::stored : Stay::streamed);
      if (workload.tower.contains(first.tile)) {
        if (takes_images && !is_resident) stages[5].push_back({number, Stay::stored});
        continue;
      }
      if (segments[number].back().encoded()) stages[4].push_back({number, Stay::expanded});
      if (is_resident) continue;

      std::size_t stage = 2;
      if (first.segment() == 0 && first.segments > 1) stage = 1;
      if (first.tile == workload.tiles() - 1) stage = 0;
      if (first.tile == 0) stage = table_by_rows ? 3 : 0;
      stages[stage].push_back({number, Stay::stored});
    }
    stages[2] = spread_evenly(stages[2]);

    for (const std::vector<Move>& stage : stages) {
      moves_.insert(moves_.end(), stage.begin(), stage.end());
      if (!stage.empty()) stage_ends_.push_back(count(moves_));
    }
  }

  /// Returns `GenerationPlan::segments` after so many moves.
  [[nodiscard]] std::vector<Stay> after(Index moves) const {
    std::vector<Stay> segments = start_;
    for (const Move& move : view_of(moves_).first(moves)) segments[move.segment] = move.stay;
    return segments;
  }

  /// Returns the most moves for which `fits(moves)` holds, or -1 if it holds for none that were tried. The
  /// memory grows with each move, but falls where the end of a stage shrinks a ring.
  template <class Fits>
  [[nodiscard]] Index most_that_fit(Fits fits) const {
    Index too_many = count(moves_) + 1;
    for (auto end = stage_ends_.rbegin(); end != stage_ends_.rend(); ++end) {
      if (!fits(*end)) {
        too_many = *end;
        continue;
      }
      Index enough = *end;
      while (too_many - enough > 1) {
        const Index middle = (enough + too_many) / 2;
        if (fits(middle)) {
          enough = middle;
        } else {
          too_many = middle;
        }
      }
      return enough;
    }
    return -1;
  }

  /// The numbers of moves at which a stage ends, and 0. The least memory is needed at one of these.
  [[nodiscard]] const std::vector<Index>& stage_ends() const { return stage_ends_; }

 private:
  struct Move {
    std::size_t segment = 0;
    Stay stay = Stay::stored;
  };

  /// Sorts the moves by the fractional part of their place times the golden ratio. The places in any prefix
  /// then have gaps of at most three lengths, which are close to each other.
  static std::vector<Move> spread_evenly(const std::vector<Move>& moves) {
    constexpr Index whole = Index{1} << 32;
    constexpr Index golden_share = 2654435769;  // This is 0.618 of the whole.
    std::vector<std::pair<Index, Index>> keys;
    for (Index place = 0; place < count(moves); ++place)
      keys.emplace_back(place * golden_share % whole, place);
    std::ranges::sort(keys);
    std::vector<Move> spread;
    spread.reserve(moves.size());
    for (const auto& key : keys) spread.push_back(view_of(moves)[key.second]);
    return spread;
  }

  std::vector<Stay> start_;
  std::vector<Move> moves_;
  std::vector<Index> stage_ends_{0};
};

}  // namespace megatrain::detail
