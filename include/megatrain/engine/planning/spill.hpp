// Moves to disk what a plan has no room for on the host.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "megatrain/engine/planning/forecast.hpp"

namespace megatrain::detail {

/// Layers go first, spread evenly, so that the disk reads one while those between them compute. The head and
/// the table go last: they would enlarge the pinned slots, and a table on disk crosses the link whole.
inline Plan spill(const Workload& w, Plan plan, Index tiles) {
  const auto to_disk = [&](TilePlan& tile) {
    tile.tier = Tier::disk;
    if (!w.groups.has_tensor_optimizer()) tile.update = UpdateSite::host;
  };
  std::vector<TilePlan*> layers;
  for (std::size_t i = plan.tiles.size() - 2; i >= 1; --i) {
    if (plan.tiles[i].tier == Tier::host) layers.push_back(&plan.tiles[i]);
  }
  const Index picked = std::min(tiles, count(layers));
  for (Index i = 0; i < count(layers); ++i) {
    if (is_picked(i, picked, count(layers))) to_disk(*view_of(layers)[i]);
  }
  tiles -= picked;
  for (TilePlan* tile : {&plan.tiles.back(), &plan.tiles.front()}) {
    if (tile->tier == Tier::host && tiles-- > 0) to_disk(*tile);
  }
  return plan;
}

/// The plan with the fewest tiles on disk that fits the host; or, if none does, with the least on the host.
/// With none on disk, it is `over` by so many bytes.
inline Forecast spill_enough(const Workload& w, const Machine& m, const Plan& plan, const Profile& profile,
                             Index over) {
  const auto with = [&](Index tiles) {
    const Plan spilled = spill(w, plan, tiles);
    return forecast_memory(w, m, spilled, profile, size_passes(w, m, spilled));
  };
  const auto fits = [](const Forecast& f) { return f.host_bytes <= f.host_budget; };
  const auto on_host = [](const TilePlan& tile) { return tile.tier == Tier::host; };
  const Index layers = std::count_if(plan.tiles.begin() + 1, plan.tiles.end() - 1, on_host);
  Forecast best = with(layers);
  for (Index more = 1; more <= 2 && !fits(best); ++more) {
    if (Forecast f = with(layers + more); f.host_bytes < best.host_bytes) best = f;
    if (fits(best) || more == 2) return best;
  }
  for (Index too_few = 0, enough = layers; enough - too_few > 1;) {
    // Layers are much alike, so the line through the two ends mostly finds the answer or its neighbour.
    const double share =
        static_cast<double>(over) / static_cast<double>(over + best.host_budget - best.host_bytes);
    const Index middle = std::clamp(
        too_few + static_cast<Index>(share * static_cast<double>(enough - too_few)), too_few + 1, enough - 1);
    const Forecast f = with(middle);
    (fits(f) ? enough : too_few) = middle;
    if (fits(f)) best = f;
    if (!fits(f)) over = f.host_bytes - f.host_budget;
  }
  return best;
}

}  // namespace megatrain::detail
