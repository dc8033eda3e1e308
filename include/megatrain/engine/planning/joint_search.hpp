// Plans training and generation together, for a trainer that is given `TrainerOptions::generation`.
//
// Generation gets the trainer's working memory, and whatever the budget has to spare, which the plan then
// reserves. It cannot have the memory of resident optimizer state. So where that makes generation slow, plans
// for training are also tried that must leave more memory idle.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "megatrain/engine/planning/fastest_plan.hpp"
#include "megatrain/engine/planning/generation_search.hpp"

namespace megatrain::detail {

/// Returns the room for generation if it takes `idle_bytes` that a forecast has already, and all that the
/// forecast leaves of its budgets. `host_bytes` are those that the forecast has for generation.
inline GenerationRoom room_within_budgets(const Forecast& forecast, const Machine& machine, Index idle_bytes,
                                          Index host_bytes) {
  const Index spare_host = (forecast.host_budget - forecast.host_bytes) / machine.gpus_per_host;
  GenerationRoom room{.device = idle_bytes + forecast.gpu_budget - forecast.gpu_bytes,
                      .host = host_bytes + spare_host};
  // The device's buffers are rounded up to a whole page where they count against the host's budget.
  if (!machine.has_device_memory()) room.both = idle_bytes + room.host - Ledger<Space::host>::alignment;
  return room;
}

/// One search. It costs up to five searches of a plan for training. The machine must outlive it.
class JointSearch {
 public:
  JointSearch(const Workload& workload, const Machine& machine)
      : workload_(workload),
        machine_(&machine),
        asked_(workload.options),
        generation_(workload.options.generation.value_or(GenerationOptions{})) {}

  /// Returns the plan that fits and is fastest. If none does, it returns the one that comes closest, which
  /// has no `generation` if there is no room even for training alone.
  Forecast run() {
    // 1. See what generation would do with all the device's memory, and what it needs at the least.
    const Plan streamed = streamed_plan();
    const GenerationSearch unhindered(workload_, *machine_, streamed, generation_);
    const GenerationForecast ideal = unhindered.run(whole_device(streamed));
    const GenerationForecast least = unhindered.leanest();

    // 2. If nothing is trained, the weights that stay may as well be resident, and need no room on the host.
    if (only_generates() && ideal.fits) {
      if (const std::optional<Forecast> resident = with_resident(streamed, ideal)) return *resident;
    }

    // 3. Plan training as if nothing were generated.
    const Forecast alone = train_leaving({});
    if (!alone.fits && workload_.groups.training()) return alone;
    std::optional<Forecast> best = add_generation(alone);

    // 4. Let training leave ever less of what generation would like, unless generation loses little anyway.
    const bool speed_matters = generation_.rounds_per_step > 0 || !workload_.groups.training();
    const bool may_gain = !best || seconds_lost(*best, ideal) > worthwhile_share * cost(*best);
    if (speed_matters && may_gain && ideal.fits && !asked_.plan) {
      for (const Index thirds : {3, 2, 1}) {
        GenerationForecast wish = ideal;
        wish.gpu_bytes = ideal.gpu_bytes / 3 * thirds;
        if (best && wish.gpu_bytes <= best->idle_bytes) continue;
        const std::optional<Forecast> tried = add_generation(train_leaving(wish));
        if (tried && (!best || cost(*tried) < cost(*best))) best = tried;
      }
    }
    if (best) return *best;

    // 5. As a last resort, training leaves only the least.
    Forecast closest = train_leaving(least);
    if (const std::optional<Forecast> lean = add_generation(closest)) return *lean;
    closest.fits = false;
    closest.generation = least;
    return closest;
  }

 private:
  /// Further searches are made only if they could save this share of the time.
  static constexpr double worthwhile_share = 0.03;

  /// Whether the planner is free to place the weights for generation alone. With several ranks a resident
  /// group is only a shard, which generation would have to gather into a second copy.
  [[nodiscard]] bool only_generates() const {
    const PlanChoices& choices = asked_.choices;
    return !workload_.groups.training() && workload_.groups.ranks() == 1 && !asked_.plan &&
           !choices.resident_tiles && !choices.disk_tiles && !choices.pure_streaming;
  }

  /// The seconds of a step and of the generation that goes with it.
  [[nodiscard]] double cost(const Forecast& forecast) const {
    const double generating = forecast.generation ? forecast.generation->seconds : 0;
    if (!workload_.groups.training()) return generating;
    return forecast.step_seconds + generation_.rounds_per_step * generating;
  }

  [[nodiscard]] double seconds_lost(Forecast forecast, const GenerationForecast& ideal) const {
    const double seconds = cost(forecast);
    forecast.generation = ideal;
    return seconds - cost(forecast);
  }

  /// The plan that needs the least of the device: it streams every tile, one sequence at a time.
  [[nodiscard]] Plan streamed_plan() const {
    Plan plan{.waves = workload_.needs_one_wave ? 1 : workload_.options.batch_size, .ring_depth = 1};
    plan.tiles.resize(workload_.layouts.size());
    if (workload_.groups.table_must_be_resident()) plan.tiles.front().tier = Tier::device;
    return plan;
  }

  [[nodiscard]] Forecast memory_of(const Plan& plan) const {
    return forecast_memory(workload_, *machine_, plan, workload_.profile(plan),
                           size_passes(workload_, *machine_, plan));
  }

  /// The host is left out here, since the plan for training has yet to make room there.
  [[nodiscard]] GenerationRoom whole_device(const Plan& streamed) const {
    const Forecast memory = memory_of(streamed);
    GenerationRoom room{.device = memory.idle_bytes + memory.gpu_budget - memory.gpu_bytes};
    if (!machine_->has_device_memory())
      room.both = memory.host_budget / machine_->gpus_per_host - machine_->host_runtime_bytes;
    return room;
  }

  /// From now on, every plan for training leaves the memory that this forecast needs.
  void reserve(const GenerationForecast& generation) {
    workload_.options.idle_bytes = std::max(asked_.idle_bytes, generation.gpu_bytes);
    workload_.generation_host_bytes = generation.host_bytes;
  }

  Forecast train_leaving(const GenerationForecast& generation) {
    reserve(generation);
    workload_.options.plan = asked_.plan;
    return fastest_plan(workload_, *machine_);
  }

  /// Completes a forecast that was made with the present reserve. It returns nothing unless both parts fit.
  std::optional<Forecast> add_generation(const Forecast& training) {
    if (!training.fits) return std::nullopt;
    const GenerationRoom room =
        room_within_budgets(training, *machine_, training.idle_bytes, workload_.generation_host_bytes);
    const GenerationForecast generation =
        GenerationSearch(workload_, *machine_, training.plan, generation_).run(room);
    if (!generation.fits) return std::nullopt;

    reserve(generation);
    workload_.options.plan = training.plan;
    Forecast both = fastest_plan(workload_, *machine_);
    both.generation = generation;
    if (!both.fits) return std::nullopt;
    return both;
  }

  /// Makes resident what stays in `ideal`, and moves to the disk what the host then has no room for.
  std::optional<Forecast> with_resident(Plan plan, GenerationForecast ideal) {
    const auto segments = segments_in_order(workload_.groups);
    for (std::size_t number = 0; number < segments.size(); ++number) {
      // An encoded segment that stays expanded needs its stored form only once.
      const Stay stay = ideal.plan.segments[number];
      const bool is_expanded = stay == Stay::expanded && segments[number].back().encoded();
      if (stay == Stay::streamed || (is_expanded && machine_->has_device_memory())) continue;
      const Group& first = segments[number].front();
      TilePlan& tile = view_of(plan.tiles)[first.tile];
      if (++tile.resident_segments == first.segments) tile = {.tier = Tier::device};
    }
    // Groups on disk pass through as many pinned slots as the ring is deep.
    plan.ring_depth = ideal.plan.ring_depth;

    // The resident weights no longer count as generation's memory.
    reserve({});
    const Forecast resident = memory_of(plan);
    Index resident_bytes = 0;
    for (const Group& group : workload_.groups.all()) {
      const Placement placement = placement_of(view_of(plan.tiles)[group.tile]);
      if (Route::tier_of(group, placement) == Tier::device) resident_bytes += copy_bytes(group);
    }
    const Index room = resident.idle_bytes + resident.gpu_budget - resident.gpu_bytes;
    ideal.gpu_bytes = std::min(ideal.gpu_bytes - resident_bytes, room);
    reserve(ideal);

    Forecast memory = memory_of(plan);
    if (const Index excess = memory.host_bytes - memory.host_budget; excess > 0 && memory.disk_budget > 0)
      memory = spill_enough(workload_, *machine_, plan, workload_.profile(plan), excess);
    return add_generation(memory);
  }

  Workload workload_;  // Its plan and its reserve change from try to try.
  const Machine* machine_;
  TrainerOptions asked_;
  GenerationOptions generation_;
};

}  // namespace megatrain::detail
