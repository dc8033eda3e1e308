// Which group a pass should read from the disk next. The disk is slower than the link, so it is read further
// ahead than weights are uploaded: while one group on disk is computed, the next one is read, however many
// other tiles lie between the two.
#pragma once

#include <algorithm>

#include "megatrain/engine/streaming/routes.hpp"

namespace megatrain::detail {

/// How far a pass has got.
struct PassPosition {
  Index tile = 0;
  int segment = 0;  ///< The last segment of that tile that the pass has bound.
  bool backward = false;
};

/// The first group on disk that a pass has yet to bind, in its current tile or in a later one, or else null.
inline const Group* next_group_on_disk(const Groups& groups, const PerGroup<Route>& routes,
                                       const StreamingOptions& options, PassPosition position) {
  for (const Group& group : groups.of(position.tile)) {
    if (group.segment() > position.segment && routes[group].tier == Tier::disk) return &group;
  }

  // A backward pass binds no weights of a table, and ends with the lowest trained tile.
  const Index first_layer = options.table ? 1 : 0;
  const Index lowest = position.backward ? std::max(first_layer, groups.lowest_trained_tile()) : 0;
  const Index step = position.backward ? -1 : 1;
  for (Index tile = position.tile + step; tile >= lowest && tile < groups.tiles(); tile += step) {
    if (position.backward && !groups.backward_tiles().contains(tile)) continue;
    for (const Group& group : groups.of(tile)) {
      if (routes[group].tier == Tier::disk) return &group;
    }
  }
  return nullptr;
}

}  // namespace megatrain::detail
