// Finds the fastest plan that fits. It tries a grid of the choices that interact (micro-batch, waves,
// resident tiles, layers whose activations go to the host), and spends the GPU memory left on saving results.
#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "megatrain/engine/planning/residents.hpp"
#include "megatrain/engine/planning/spill.hpp"

namespace megatrain::detail {

class PlanSearch {
 public:
  /// With no `patience`, it takes the first micro-batch and waves that fit.
  PlanSearch(const Workload& w, const Machine& m, int patience)
      : w_(&w),
        m_(&m),
        choices_(w.options.choices),
        grid_(w.tiles() > 256                ? coarse
              : w.groups.all().size() > 1200 ? medium
                                             : fine),
        patience_(patience) {
    if (w.needs_one_wave) choices_.waves = 1;
    if (w.groups.has_tensor_optimizer()) {
      require(!choices_.pure_streaming && choices_.update.value_or(UpdateSite::device) == UpdateSite::device,
              "this optimizer updates every tile on the device, so it allows no pure streaming and no other "
              "update site");
      require(choices_.resident_tiles != 0 || !w.groups.table_must_be_resident(),
              "this optimizer keeps the token table on the device, so it needs at least 1 resident tile");
      choices_.update = UpdateSite::device;
    }
    if (choices_.pure_streaming) {
      require(choices_.resident_tiles.value_or(0) == 0, "pure streaming keeps no tile on the device");
      choices_.resident_tiles = 0;
      choices_.update = choices_.update.value_or(UpdateSite::host);
    }
    const Index resident = choices_.resident_tiles.value_or(w.groups.table_must_be_resident() ? 1 : 0);
    require(resident >= 0 && resident <= w.tiles(), "the model has ", w.tiles(), " tiles, so ", resident,
            " cannot be resident");
    const Index on_disk = choices_.disk_tiles.value_or(0);
    require(on_disk >= 0 && on_disk <= w.tiles() - resident, "the model has ", w.tiles() - resident,
            " tiles that can be streamed, so ", on_disk, " cannot lie on disk");
    require(on_disk == 0 || has_disk(), "tiles can lie on disk only if there is a folder for them");
    require(choices_.activations != Tier::disk, "activations cannot lie on disk; use more waves instead");
  }

  /// The fastest plan that fits; or, if none does, the one that comes closest. A single buffer a ring is
  /// slow, and the disk slower, so they are last resorts. Small groups leave the device before either.
  Forecast run() {
    for (const bool spills : {false, true}) {
      spills_ = spills;
      if (state_fits(*w_, *m_, spills || choices_.disk_tiles ? disk_budget() : 0)) {
        search_small_tiers(choices_.ring_depth.value_or(2), micro_batch_candidates());
        if (!best_.fits && !choices_.ring_depth) search_small_tiers(1, micro_batch_candidates());
      } else {
        search_leanest();  // Nothing fits, and the closest plan is among these.
      }
      if (best_.fits || choices_.disk_tiles || !has_disk()) break;
    }
    return best_.fits ? best_ : forecast(*w_, *m_, best_.plan, w_->profile(best_.plan));
  }

  /// Whether any plan fits. A "no" comes many times sooner than from `run`.
  bool finds_any() {
    if (!state_fits(*w_, *m_, disk_budget())) return false;
    spills_ = !choices_.disk_tiles && has_disk();
    search_leanest();
    return best_.fits;
  }

 private:
  /// The time to size a plan grows with the model's tiles and groups, so the largest models get fewer tries.
  struct Grid {
    Index ratio;  // Between one micro-batch and the next, and between numbers of waves.
    Index residents, host_activations;
    int level_step;
  };
  static constexpr Grid fine{2, 60, 8, 1}, medium{2, 12, 2, 2}, coarse{8, 4, 2, 2};

  /// Ends a series of tries once so many in a row have been no faster than one before them that fits.
  struct Patience {
    int tries;
    double fastest = never;
    int slower = 0;

    bool goes_on(double seconds) {
      slower = seconds < fastest ? 0 : slower + 1;
      fastest = std::min(fastest, seconds);
      return fastest == never || slower < tries;
    }
  };
  static constexpr double never = std::numeric_limits<double>::infinity();

  [[nodiscard]] Index disk_budget() const { return budget(w_->options.budgets.disk_bytes, m_->disk_bytes); }
  [[nodiscard]] bool has_disk() const { return disk_budget() > 0; }
  [[nodiscard]] Index gpu_budget() const { return budget(w_->options.budgets.gpu_bytes, m_->gpu_bytes); }

  /// Tries only the plans that need the least memory: the smallest micro-batch, and a single buffer a ring.
  void search_leanest() {
    search_small_tiers(choices_.ring_depth.value_or(1), {micro_batch_candidates().back()});
  }

  void search_small_tiers(int ring_depth, const std::vector<Index>& micro_batches) {
    const bool any =
        std::ranges::any_of(w_->groups.all(), [](const Group& group) { return group.kind.small; });
    if (!any || !choices_.pure_streaming) search(ring_depth, Tier::device, micro_batches);
    if (any && !best_.fits) search(ring_depth, Tier::host, micro_batches);
  }

  void search(int ring_depth, Tier small_tier, const std::vector<Index>& micro_batches) {
    Patience patience{patience_};
    for (const Index micro_batch : micro_batches) {
      Plan plan{micro_batch, choices_.waves.value_or(1), ring_depth,
                std::vector<TilePlan>(w_->layouts.size(), {.save_level = choices_.save_level.value_or(0),
                                                           .small_tier = small_tier}),
                choices_.holds.value_or(false)};
      for (Index i = 0; i < w_->tiles(); ++i) view_of(plan.tiles)[i].update = update_site(i);
      check_plan(*w_, plan);
      if (!w_->has_stages) profile_ = w_->profile(plan);
      double seconds = try_waves(plan);
      plan.holds = true;
      if (may_hold()) seconds = std::min(seconds, try_waves(plan));
      if (!patience.goes_on(seconds)) return;
    }
  }

  /// Returns the least time of those that fit, as do the tries below.
  double try_waves(Plan plan) {
    const Residents residents(*w_, gpu_budget(), grid_.residents, choices_.resident_tiles);
    const bool by_segments = w_->has_stages && !choices_.resident_tiles && !choices_.disk_tiles;
    const Index count = w_->micro_batches(plan);
    Patience patience{patience_};
    for (Index waves = plan.waves;; waves *= grid_.ratio) {
      plan.waves = ceil_div(count, ceil_div(count, std::min(waves, count)));  // No wave is left empty.
      if (w_->has_stages) profile_ = w_->profile(plan);
      double seconds = never;
      if (!plan.holds || plan.waves > 1 || choices_.holds) {
        residents.for_each(plan, by_segments,
                           [&](const Plan& placed) { seconds = std::min(seconds, try_activations(placed)); });
      }
      const bool goes_on = patience.goes_on(seconds);
      if (choices_.waves || waves >= count || !(goes_on || plan.holds)) return patience.fastest;
      // More held waves may lose at first, and still win once they are small enough to save everything.
      if (!goes_on) waves = count;
    }
  }

  /// The stand-in device has no link to spare. Whoever places the tiles means the others to be streamed.
  [[nodiscard]] bool may_hold() const {
    if (choices_.holds || !m_->has_device_memory() || choices_.resident_tiles) return false;
    Index bytes = 0;
    for (const Group& group : w_->groups.all())
      bytes += group.size() * (size_of(w_->groups.type()) + (group.trained() ? 4 : 0));
    return bytes < gpu_budget();
  }

  [[nodiscard]] std::vector<Index> micro_batch_candidates() const {
    if (choices_.micro_batch) return {std::min(*choices_.micro_batch, w_->options.batch_size)};
    const Index batch = w_->options.batch_size;
    const Index waves = std::max<Index>(choices_.waves.value_or(1), 1);
    const Index most_tokens = m_->is_gpu ? 16384 : 2048;  // Beyond these, products get no faster.
    std::vector<Index> sizes;
    for (Index size = std::max<Index>(std::min(most_tokens / w_->options.seq_len, batch / waves), 1);;
         size = std::max<Index>(size / grid_.ratio, 1)) {
      const Index even = ceil_div(batch, ceil_div(batch, size));
      if (sizes.empty() || sizes.back() != even) sizes.push_back(even);
      if (size == 1) return sizes;
    }
  }

  /// Sharing decides by timing. Where that is ruled out, two tiles in five go through the GPU.
  [[nodiscard]] UpdateSite update_site(Index tile) const {
    const UpdateSite site = choices_.update.value_or(m_->is_gpu ? UpdateSite::shared : UpdateSite::host);
    if (site != UpdateSite::shared || !m_->kernels.deterministic) return site;
    return tile % 5 == 2 || tile % 5 == 4 ? UpdateSite::device : UpdateSite::host;
  }

  double try_activations(Plan plan) {
    const Index steps = grid_.host_activations;
    const Index layers = w_->tiles() - 2;
    if (choices_.disk_tiles) {
      const auto on_host = [](const TilePlan& tile) { return tile.tier == Tier::host; };
      if (std::ranges::count_if(plan.tiles, on_host) < *choices_.disk_tiles) return never;
      plan = spill(*w_, std::move(plan), *choices_.disk_tiles);
    }
    const Sizers passes = size_passes(*w_, *m_, plan);
    int highest = 0;
    for (Index i = 1; i <= layers; ++i) highest = std::max(highest, profile_.highest_level(i));
    double fastest = never;
    for (Index step = 0, tried = -1; step <= steps; ++step) {
      const Index on_host = !w_->groups.training() ? 0
                            : choices_.activations ? (choices_.activations == Tier::host ? layers : 0)
                                                   : ceil_div(layers * step, steps);
      if (std::exchange(tried, on_host) == on_host) continue;
      for (int level = 0; level <= (on_host == 0 || choices_.save_level ? 0 : highest);
           level += grid_.level_step) {
        send_to_host(plan, on_host, level);
        const double seconds = consider(plan, passes);
        if (seconds == never) break;
        fastest = std::min(fastest, seconds);
      }
    }
    return fastest;
  }

  /// Spread evenly, so that the link has time between them. Those that fit in their gradient's memory stay.
  void send_to_host(Plan& plan, Index how_many, int level) const {
    for (Index i = 1, layers = w_->tiles() - 2; i <= layers; ++i) {
      const auto settled = [&](int own) {
        return std::min(choices_.save_level.value_or(own), profile_.highest_level(i));
      };
      const bool gains = profile_.cost(i, settled(level)).wave_saved_bytes(w_->wave_size(plan)) >
                         w_->shared_gradient_bytes(plan, i);
      const bool host = is_picked(i - 1, how_many, layers) && (gains || choices_.activations);
      TilePlan& tile = plan.tiles[static_cast<std::size_t>(i)];
      tile.activations = host ? Tier::host : Tier::device;
      tile.save_level = settled(host ? level : 0);
    }
  }

  static double share(Index need, Index limit) {
    return static_cast<double>(need) / static_cast<double>(std::max<Index>(limit, 1));
  }

  double consider(Plan plan, const Sizers& passes) {
    Forecast base = forecast_memory(*w_, *m_, plan, profile_, passes);
    fits_gpu_ = fits_gpu_ || base.gpu_bytes <= base.gpu_budget;
    if (spills_ && base.host_bytes > base.host_budget) {
      if (base.gpu_bytes > base.gpu_budget && (best_.fits || fits_gpu_)) return never;
      const Index over = base.host_bytes - base.host_budget;
      // The disk must take at least that much, which may rule the plan out before the work of spilling it.
      const double least_disk_share = share(over, base.disk_budget);
      if (least_disk_share > 1 && (best_.fits || std::pair(false, least_disk_share) > least_excess_))
        return never;
      base = spill_enough(*w_, *m_, plan, profile_, over);
      plan = base.plan;
    }
    if (!base.fits) {
      const double gpu = share(base.gpu_bytes, base.gpu_budget);
      const double host =
          std::max(share(base.host_bytes, base.host_budget), share(base.disk_bytes, base.disk_budget));
      // A plan that lacks one kind of memory is closer than any that lacks both.
      const std::pair excess(std::min(gpu, host) > 1, std::max(gpu, host));
      if (!best_.fits && excess <= least_excess_) {
        least_excess_ = excess;
        best_ = std::move(base);
      }
      return never;
    }
    Index spare = base.gpu_budget - base.gpu_bytes;
    if (!m_->has_device_memory())
      spare = std::min(spare, (base.host_budget - base.host_bytes) / m_->gpus_per_host - 4 * KiB);
    if (!choices_.save_level && w_->groups.training()) save_more(plan, spare);
    // Plans come simplest first, and a later one must be clearly better.
    const double seconds = StepTime(*w_, *m_, plan, profile_)();
    if (best_.fits && seconds > 0.999 * best_.step_seconds) return seconds;
    if (Forecast better = forecast(*w_, *m_, plan, profile_); better.fits) best_ = std::move(better);
    return seconds;
  }

  /// Raises the levels of the layers whose activations stay on the device, all by one before any by two.
  void save_more(Plan& plan, Index spare) const {
    for (bool raised = true; raised;) {
      raised = false;
      for (Index i = w_->tiles() - 2; i >= 1; --i) {
        TilePlan& tile = plan.tiles[static_cast<std::size_t>(i)];
        if (tile.activations == Tier::host || tile.save_level == profile_.highest_level(i)) continue;
        const auto bytes = [&](int level) {
          return std::max(profile_.cost(i, level).wave_saved_bytes(w_->wave_size(plan)),
                          w_->shared_gradient_bytes(plan, i));
        };
        const Index more = bytes(tile.save_level + 1) - bytes(tile.save_level);
        if (more > spare) continue;
        spare -= more;
        ++tile.save_level;
        raised = true;
      }
    }
  }

  const Workload* w_;
  const Machine* m_;
  PlanChoices choices_;
  Grid grid_;
  int patience_;
  bool spills_ = false;
  bool fits_gpu_ = false;  // Some plan has, so that one that does not is never the closest.
  Profile profile_;
  Forecast best_;
  std::pair<bool, double> least_excess_{true, never};
};

}  // namespace megatrain::detail
