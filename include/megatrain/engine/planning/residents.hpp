// The ways to spend GPU memory on weights: which tiles, or segments, stay on the device as more of them do.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "megatrain/engine/step/workload.hpp"

namespace megatrain::detail {

class Residents {
 public:
  /// Up to `room` bytes of state may stay, and about `tries` amounts are tried; or just `tiles`, if given.
  Residents(const Workload& w, Index room, Index tries, std::optional<Index> tiles)
      : w_(&w), room_(room), given_(tiles) {
    for (Index tile = 0; tile < w.tiles(); ++tile) all_ += state_bytes(tile);
    stride_ = std::min(room, all_) / tries;
  }

  /// Calls `f(plan)` for each way. `plan` has all tiles on the host.
  template <class F>
  void for_each(const Plan& plan, bool by_segments, F f) const {
    if (by_segments) return fill(plan, segment_order(), true, f);
    if (w_->groups.has_tensor_optimizer()) return interleave(plan, f);
    fill(plan, tile_order(false), false, f);
    if (!given_ && !w_->tied) fill(plan, tile_order(true), false, f);
  }

 private:
  /// Adapters have a tier of their own.
  [[nodiscard]] static Index state_bytes(std::span<const Group> groups) {
    Index bytes = 0;
    for (const Group& group : groups) bytes += group.kind.small ? 0 : group.state_bytes();
    return bytes;
  }
  [[nodiscard]] Index state_bytes(Index tile) const { return state_bytes(w_->groups.of(tile)); }

  /// What the forward pass needs first is ready last, so it gains most, and a table that is only looked up
  /// gains least. But a streamed head enlarges the rings.
  [[nodiscard]] std::vector<Index> tile_order(bool head_first) const {
    const Index head = w_->tiles() - 1;
    std::vector<Index> order;
    if (w_->tied) order.push_back(0);
    if (head_first) order.push_back(head);
    for (Index tile = 1; tile < head; ++tile) order.push_back(tile);
    if (!head_first) order.push_back(head);
    if (!w_->tied) order.push_back(0);
    return order;
  }

  /// A tile for each of its segments. The layers take turns, so that the link has the same work beside each.
  [[nodiscard]] std::vector<Index> segment_order() const {
    const bool table_first = w_->tied || w_->groups.table_must_be_resident();
    std::vector<Index> order(table_first ? 1 : 0, 0);
    order.push_back(w_->tiles() - 1);
    for (Index segment = 0, before = -1; std::exchange(before, count(order)) < count(order); ++segment) {
      for (Index tile = 1; tile + 1 < w_->tiles(); ++tile) {
        if (segment < w_->groups.segments(tile)) order.push_back(tile);
      }
    }
    if (!table_first) order.push_back(0);
    return order;
  }

  template <class F>
  void fill(Plan plan, const std::vector<Index>& order, bool by_segments, F& f) const {
    if (given_.value_or(0) == 0 && !w_->groups.table_must_be_resident()) f(plan);
    Index placed = 0, state = 0, tried = 0;
    for (const Index number : order) {
      TilePlan& tile = view_of(plan.tiles)[number];
      state += by_segments ? state_bytes(w_->groups.of(number, tile.resident_segments)) : state_bytes(number);
      if (!by_segments || ++tile.resident_segments == w_->groups.segments(number))
        tile.tier = Tier::device, tile.resident_segments = 0;
      if (given_ ? ++placed != given_ : tried > 0 && state < all_ && state - tried < stride_) continue;
      tried = state;
      f(plan);
      if (state > room_) return;
    }
  }

  /// A tensor optimizer leaves no update for a forward pass to wait for, so only the link can hold it up.
  /// Resident tiles are then spread evenly, and uploads go on while they compute. The table and small tiles
  /// are the first to stay, but a table that is only looked up, under another rule, is the last.
  template <class F>
  void interleave(Plan plan, F& f) const {
    Index largest = 0;
    for (const Layout& layout : w_->layouts) largest = std::max(largest, layout.size());
    std::vector<Index> first;
    std::vector<Index> spread;
    const bool table_last = !w_->tied && !w_->groups.table_must_be_resident();
    for (Index i = table_last ? 1 : 0; i < w_->tiles(); ++i)
      (i == 0 || 64 * view_of(w_->layouts)[i].size() < largest ? first : spread).push_back(i);
    const Index step = std::max<Index>(stride_ / std::max<Index>(all_ / w_->tiles(), 1), 1);
    for (Index resident = given_.value_or(w_->groups.table_must_be_resident() ? 1 : 0);;
         resident = std::min(resident + step, w_->tiles())) {
      Index state = 0;
      const auto place = [&](Index tile, bool stays) {
        view_of(plan.tiles)[tile].tier = stays ? Tier::device : Tier::host;
        if (stays) state += state_bytes(tile);
      };
      for (Index i = 0; i < count(first); ++i) place(view_of(first)[i], i < resident);
      const Index more = std::clamp<Index>(resident - count(first), 0, count(spread));
      if (table_last) place(0, resident == w_->tiles());
      for (Index i = 0; i < count(spread); ++i) place(view_of(spread)[i], is_picked(i, more, count(spread)));
      f(plan);
      if (given_ || state > room_ || resident == w_->tiles()) return;
    }
  }

  const Workload* w_;
  Index room_;
  std::optional<Index> given_;
  Index all_ = 0, stride_ = 0;  // Bytes of state: in all, and between two tries.
};

}  // namespace megatrain::detail
