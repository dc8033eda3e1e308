// The route that each group takes through a step: where it lies, how its weights reach the layer, which way
// its gradient goes, and who updates it.
//
// This is the only place where those questions are decided. The buffers, the passes, the updates and the
// planner all read the routes, so none of them needs a branch for freezing or for adapters.
#pragma once

#include <cstdint>
#include <vector>

#include "megatrain/engine/streaming/groups.hpp"
#include "megatrain/engine/streaming/streaming_options.hpp"

namespace megatrain::detail {

/// Whether item `i`, counted from 0, is among `picked` items that are spread evenly over `all` items.
inline bool is_picked(Index i, Index picked, Index all) {
  return ceil_div((i + 1) * picked, all) > ceil_div(i * picked, all);
}

/// The way of a gradient from the fp32 sum, to which layers add on the device, to its update.
enum class GradientPath : std::uint8_t {
  /// The group is frozen, and has no gradient.
  none,
  /// The gradient never leaves the sum: a tensor optimizer reads it there, straight after the layer.
  from_sum,
  /// The gradient passes through slots that all groups share, to an update that starts at once.
  transient,
  /// The gradient goes to memory of its own, in the group's tier. It waits there until the step's last
  /// wave is over and the global norm is known.
  retained,
};

/// One group's route. It is cheap to make, and follows from the group and the options alone.
struct Route {
  Tier tier;  ///< Where the weights, the optimizer state and a retained gradient lie.
  /// Whether a layer gets a copy of the weights, which is uploaded for it. That is so if they are streamed.
  /// It is also so with several ranks, where even a resident group is only a shard, and must be gathered.
  bool binds_copy;
  /// Whether the group is a token table on the host, of which only the selected rows cross the link.
  bool by_rows;
  /// Whether the gradient of that table has only the selected rows too. A tied head gives every row one.
  bool compact_gradient;
  /// Whether the weights are encoded, so that a kernel expands them each time that they are bound.
  bool expands;
  GradientPath gradient;
  UpdateSite update;  ///< Who updates a streamed group that has an element-wise optimizer.

  Route(const Group& group, const StreamingOptions& options) {
    const Placement placement =
        options.placements.empty() ? Placement{} : view_of(options.placements)[group.tile];
    tier = tier_of(group, placement);
    binds_copy = streamed() || group.shards.ranks() > 1;
    by_rows = group.is_table && options.table && tier == Tier::host;
    compact_gradient = by_rows && !options.table->tied_to;
    expands = group.encoded();
    // The update of a table that goes by rows waits for the next batch, so its gradient must be retained.
    gradient = gradient_path(group, options.retains_gradients() || by_rows);
    update = by_rows || tier == Tier::disk ? UpdateSite::host : placement.update;
  }

  /// Whether the group lies off the device, and so is uploaded for each use.
  [[nodiscard]] bool streamed() const { return tier != Tier::device; }

  /// The tier in which a group lies if its tile has this placement.
  static Tier tier_of(const Group& group, const Placement& placement) {
    if (group.kind.small) return placement.small_tier;
    if (in_resident_segment(group, placement.resident_segments)) return Tier::device;
    // On disk, a remainder would take the pinned slot into which the next encoded group should be read ahead.
    if (group.is_plain_remainder && placement.tier == Tier::disk) return Tier::host;
    return placement.tier;
  }

 private:
  /// Segment 0 is the first to become resident. The others are spread evenly, so that the link always has a
  /// segment to upload while a resident one is computed.
  static bool in_resident_segment(const Group& group, int resident_segments) {
    if (resident_segments <= 0) return false;
    return group.segment() == 0 || is_picked(group.segment() - 1, resident_segments - 1, group.segments - 1);
  }

  static GradientPath gradient_path(const Group& group, bool must_wait) {
    if (!group.trained()) return GradientPath::none;
    if (must_wait) return GradientPath::retained;
    return group.format.per_tensor() ? GradientPath::from_sum : GradientPath::transient;
  }
};

/// The routes of all groups, in the order of `Groups::all`.
inline std::vector<Route> routes_of(const Groups& groups, const StreamingOptions& options) {
  std::vector<Route> routes;
  routes.reserve(groups.all().size());
  for (const Group& group : groups.all()) routes.emplace_back(group, options);
  return routes;
}

}  // namespace megatrain::detail
