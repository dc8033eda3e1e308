// Spills tiles: moves to the disk those for which a plan has no room on the host.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "megatrain/engine/planning/forecast.hpp"

namespace megatrain::detail {

/// Returns the numbers of the layers that lie on the host, from the last to the first. The token table and
/// the head do not count as layers.
inline std::vector<Index> layers_on_host(const Plan& plan) {
  std::vector<Index> layers;
  for (Index tile = count(plan.tiles) - 2; tile >= 1; --tile) {
    if (view_of(plan.tiles)[tile].tier == Tier::host) layers.push_back(tile);
  }
  return layers;
}

/// Returns the plan with `how_many` of its host tiles on disk, or with all of them if it has fewer.
inline Plan spill(const Workload& workload, Plan plan, Index how_many) {
  const auto move_to_disk = [&](TilePlan& tile) {
    tile.tier = Tier::disk;
    // Users read the plan, so it names the side that will really update the tile.
    if (!workload.groups.has_tensor_optimizer()) tile.update = UpdateSite::host;
  };

  // 1. Layers go first. They are spread evenly, so that the disk reads one while those between them compute.
  const std::vector<Index> layers = layers_on_host(plan);
  const Index spilled_layers = std::min(how_many, count(layers));
  for (Index i = 0; i < count(layers); ++i) {
    if (is_picked(i, spilled_layers, count(layers))) move_to_disk(view_of(plan.tiles)[view_of(layers)[i]]);
  }

  // 2. The head and the token table go last. They would enlarge the pinned slots through which the disk is
  // read, and a table on disk crosses the link whole, where one on the host sends only the batch's rows.
  Index remaining = how_many - spilled_layers;
  for (TilePlan* tile : {&plan.tiles.back(), &plan.tiles.front()}) {
    if (remaining == 0 || tile->tier != Tier::host) continue;
    move_to_disk(*tile);
    --remaining;
  }
  return plan;
}

/// Returns the memory forecast of the plan with the fewest tiles on disk that fits the host. If none fits, it
/// returns the one that needs the least of the host. `excess` is the bytes by which `plan` itself, with no
/// tile on disk, exceeds the host's budget.
inline Forecast spill_enough(const Workload& workload, const Machine& machine, const Plan& plan,
                             const Profile& profile, Index excess) {
  const auto with_on_disk = [&](Index tiles) {
    const Plan spilled = spill(workload, plan, tiles);
    return forecast_memory(workload, machine, spilled, profile, size_passes(workload, machine, spilled));
  };
  const auto fits_host = [](const Forecast& forecast) { return forecast.host_bytes <= forecast.host_budget; };

  // 1. Spill all layers. If that is not enough, try the head too, and then the table. Either may need more
  // for its pinned slots than it frees.
  const Index layers = count(layers_on_host(plan));
  Forecast best = with_on_disk(layers);
  if (!fits_host(best)) {
    for (const Index tiles : {layers + 1, layers + 2}) {
      Forecast tried = with_on_disk(tiles);
      if (tried.host_bytes < best.host_bytes) best = std::move(tried);
      if (fits_host(best)) break;
    }
    return best;
  }

  // 2. Narrow down the number of layers. Layers are much alike, so the host's bytes fall nearly on a straight
  // line between `too_few` and `enough`. Where that line meets the budget is mostly the answer or next to it.
  Index too_few = 0;
  Index enough = layers;
  while (enough - too_few > 1) {
    const Index spare = best.host_budget - best.host_bytes;
    const double fraction = static_cast<double>(excess) / static_cast<double>(excess + spare);
    const Index estimate = too_few + static_cast<Index>(fraction * static_cast<double>(enough - too_few));
    const Index tiles = std::clamp(estimate, too_few + 1, enough - 1);
    Forecast tried = with_on_disk(tiles);
    if (fits_host(tried)) {
      enough = tiles;
      best = std::move(tried);
    } else {
      too_few = tiles;
      excess = tried.host_bytes - tried.host_budget;
    }
  }
  return best;
}

}  // namespace megatrain::detail
