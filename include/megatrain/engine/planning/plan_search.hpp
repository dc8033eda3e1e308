// Searches for the fastest plan that fits.
//
// The choices of a plan compete for the same memory, so they cannot be made one by one. The search is a nest
// of loops over a grid (search_space.hpp), with one function for each loop. From the outside in, they try:
//
//   run                 no disk, and then the disk; two slots a ring, and then one
//   try_small_tiers     adapters on the device, and then on the host
//   try_micro_batches   ever smaller micro-batches; waves that stream the weights, and waves that cache them
//   try_waves           ever more waves
//   try_residents       ever more resident weights (residents.hpp and resident_segments.hpp)
//   try_activations     ever more layers that save to the host, at ever higher levels (saved_activations.hpp)
//
// The first two loops go on to their slower alternative only if nothing has fitted. The next two end once
// their plans stop getting faster. Each plan of the innermost loop goes to best_plan.hpp, which completes and
// judges it.
//
// Last, the two inner loops are repeated for the winner: by `try_segment_slots` with deeper rings of
// segments, and by `try_ample_scratch` with more scratch for the experts.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "megatrain/engine/planning/best_plan.hpp"
#include "megatrain/engine/planning/resident_segments.hpp"
#include "megatrain/engine/planning/residents.hpp"
#include "megatrain/engine/planning/search_space.hpp"

namespace megatrain::detail {

/// One search, which is used for one call of `run` or of `finds_any`. It allocates no model, and takes from
/// milliseconds to a few seconds. The workload and the machine must outlive it.
class PlanSearch {
 public:
  /// Throws InvalidArgument if the workload's `PlanChoices` are impossible.
  PlanSearch(const Workload& workload, const Machine& machine)
      : workload_(&workload), machine_(&machine), space_(workload, machine), best_(workload, machine) {
    // A user's choices count whole tiles.
    if (workload.has_stages && !choices().resident_tiles && !choices().disk_tiles)
      segments_.emplace(workload);
  }

  /// Returns the fastest plan that fits or, if none does, the one that comes closest.
  Forecast run() {
    Budgets without_spilling = space_.budgets();
    if (!choices().disk_tiles) without_spilling.disk_bytes = 0;
    try_ring_depths(without_spilling);

    if (!best_.fits() && space_.may_spill()) {
      best_.allow_spilling();
      try_ring_depths(space_.budgets());
    }

    if (best_.fits()) {
      try_segment_slots();
      try_ample_scratch();
    }
    return forecast_plan(*workload_, *machine_, best_.plan(), workload_->profile(best_.plan()));
  }

  /// Returns whether any plan fits. It answers "no" many times sooner than `run` does.
  bool finds_any() {
    if (!state_fits(*workload_, *machine_, space_.budgets())) return false;
    if (space_.may_spill()) best_.allow_spilling();
    patience_ = 0;
    try_leanest();
    return best_.fits();
  }

 private:
  using PassesKey = std::tuple<Index, bool, bool, int, int, Tier>;

  /// Follows the times of a series of tries, and says when to end it.
  class Series {
   public:
    /// The series ends once some try has fitted, and `patience` tries in a row have been no faster than one
    /// before them.
    explicit Series(int patience) : patience_(patience) {}

    void add(double seconds) {
      tries_without_gain_ = seconds < fastest_ ? 0 : tries_without_gain_ + 1;
      fastest_ = std::min(fastest_, seconds);
    }

    [[nodiscard]] bool has_ended() const {
      return fastest_ < infinite_seconds && tries_without_gain_ >= patience_;
    }
    [[nodiscard]] double fastest() const { return fastest_; }

   private:
    int patience_;
    int tries_without_gain_ = 0;
    double fastest_ = infinite_seconds;
  };

  [[nodiscard]] const PlanChoices& choices() const { return space_.choices(); }

  /// With a single slot a ring, no transfer overlaps the computing, so that is a last resort.
  void try_ring_depths(const Budgets& budgets) {
    if (!state_fits(*workload_, *machine_, budgets)) {
      try_leanest();  // No plan can fit, and the closest is among these.
      return;
    }
    try_small_tiers(choices().ring_depth.value_or(2), space_.micro_batches());
    if (!best_.fits() && !choices().ring_depth) try_small_tiers(1, space_.micro_batches());
  }

  /// Tries only the plans that need the least memory, with the smallest micro-batch and one slot a ring.
  void try_leanest() { try_small_tiers(choices().ring_depth.value_or(1), {space_.micro_batches().back()}); }

  void try_small_tiers(int ring_depth, const std::vector<Index>& micro_batches) {
    const bool has_small_groups =
        std::ranges::any_of(workload_->groups.all(), [](const Group& group) { return group.kind.small; });
    if (!has_small_groups || !choices().pure_streaming)
      try_micro_batches(ring_depth, Tier::device, micro_batches);
    if (has_small_groups && !best_.fits()) try_micro_batches(ring_depth, Tier::host, micro_batches);
  }

  void try_micro_batches(int ring_depth, Tier small_tier, const std::vector<Index>& micro_batches) {
    Series series(patience_);
    for (const Index micro_batch : micro_batches) {
      Plan plan = space_.starting_plan(micro_batch, ring_depth, small_tier);
      // Without a second stage, a layer sees one micro-batch at a time, so one profile serves all waves.
      if (!workload_->has_stages) profile_ = &workload_->profile(plan);
      double seconds = try_waves(plan);
      if (space_.may_cache()) {
        plan.holds = true;
        seconds = std::min(seconds, try_waves(plan));
      }
      series.add(seconds);
      if (series.has_ended()) return;
    }
  }

  /// Returns the seconds of the fastest plan that fits among those that it tries, or `infinite_seconds`. So
  /// do the two functions that try residents.
  double try_waves(Plan plan) {
    const Index micro_batches = workload_->micro_batches(plan);
    Series series(patience_);
    Index waves = plan.waves;
    while (true) {
      // Waves have one size, so fewer of them may cover the batch. No wave is left empty.
      const Index wave_size = ceil_div(micro_batches, std::min(waves, micro_batches));
      plan.waves = ceil_div(micro_batches, wave_size);
      if (workload_->has_stages) profile_ = &workload_->profile(plan);

      const bool caches_in_vain = plan.holds && plan.waves == 1 && !choices().holds;
      series.add(caches_in_vain ? infinite_seconds : try_residents(plan));

      if (choices().waves || waves >= micro_batches) return series.fastest();
      if (!series.has_ended()) {
        waves *= space_.grid().ratio;
      } else if (plan.holds) {
        // More cached waves may lose at first, and still win once they are small enough to save everything.
        waves = micro_batches;
      } else {
        return series.fastest();
      }
    }
  }

  /// A deeper ring of segments takes memory from the resident weights, and lets the link work for longer
  /// while a layer's first stage computes. That hardly bears on the micro-batch and the waves, so those stay.
  void try_segment_slots() {
    Plan plan = winner_without_placements();
    if (choices().ring_depth || plan.ring_depth == 1 || plan.holds) return;
    profile_ = &workload_->profile(plan);
    Series series(patience_);
    for (const int slots :
         space_.deeper_segment_rings(workload_->streaming_options(plan).segment_ring_depth())) {
      plan.segment_slots = slots;
      series.add(try_residents(plan));
      if (series.has_ended() || series.fastest() == infinite_seconds) return;
    }
  }

  /// Ample scratch spares the experts launches and passes over their rows. It takes its memory from the
  /// resident weights and the saved activations.
  void try_ample_scratch() {
    if (!workload_->has_stages) return;
    Plan plan = winner_without_placements();
    plan.ample_scratch = true;
    profile_ = &workload_->profile(plan);
    try_residents(plan);
  }

  /// Returns the best plan so far, with its tiles as they are when a search starts.
  [[nodiscard]] Plan winner_without_placements() const {
    Plan plan = best_.plan();
    plan.tiles = space_.starting_plan(plan.micro_batch, plan.ring_depth, plan.tiles.front().small_tier).tiles;
    return plan;
  }

  double try_residents(const Plan& plan) {
    if (segments_) return try_resident_segments(plan, *segments_);
    const Residents residents(*workload_, space_.budgets().gpu_bytes, space_.grid().residencies,
                              choices().resident_tiles);
    double fastest = infinite_seconds;
    for (Plan& placed : residents.by_tiles(plan)) {
      if (const auto& disk_tiles = choices().disk_tiles) {
        if (std::ranges::count(placed.tiles, Tier::host, &TilePlan::tier) < *disk_tiles) continue;
        placed = spill(*workload_, std::move(placed), *disk_tiles);
      }
      fastest =
          std::min(fastest, fastest_of(try_activations(placed, size_passes(*workload_, *machine_, placed))));
    }
    return fastest;
  }

  /// Tries a grid of sizes, and then for each way to save activations the size that just fills the device. A
  /// model that needs nearly all of both memories may fit with no other.
  double try_resident_segments(const Plan& plan, const ResidentSegments& segments) {
    const std::vector<Index> grid = segments.grid(space_.budgets().gpu_bytes, space_.grid().residencies);
    std::set<Index> fullest;
    double fastest = infinite_seconds;
    for (const Index resident : in_order_of_trial(grid)) {
      const auto next = std::ranges::upper_bound(grid, resident);
      const std::vector<Verdict> verdicts = try_placed(plan, segments, resident);
      fastest = std::min(fastest, fastest_of(verdicts));
      for (const Verdict& verdict : verdicts) {
        const Index filling = segments.most_within(segments.bytes(resident) + verdict.spare_device_bytes);
        if (filling > resident && next != grid.end() && filling < *next) fullest.insert(filling);
      }
    }
    for (const Index resident : in_order_of_trial(std::vector<Index>(fullest.begin(), fullest.end())))
      fastest = std::min(fastest, fastest_of(try_placed(plan, segments, resident)));
    return fastest;
  }

  /// Fewer resident segments come first, and so win a tie. But with a disk, more of them come first: those
  /// plans mostly win, and the others can then be dismissed without being spilled.
  [[nodiscard]] std::vector<Index> in_order_of_trial(std::vector<Index> rising) const {
    if (best_.may_spill()) std::ranges::reverse(rising);
    return rising;
  }

  /// Sizing thousands of groups is most of the search's work. The result depends on neither the micro-batch
  /// nor on how many waves there are beyond the first, so it is remembered.
  std::vector<Verdict> try_placed(const Plan& plan, const ResidentSegments& segments, Index resident) {
    const Plan placed = segments.place(plan, resident);
    const PassesKey key(resident, plan.waves > 1, plan.holds, plan.ring_depth, plan.segment_slots,
                        plan.tiles.front().small_tier);
    if (!sized_passes_.contains(key)) sized_passes_.emplace(key, size_passes(*workload_, *machine_, placed));
    return try_activations(placed, sized_passes_.at(key));
  }

  /// `passes` is the result of `size_passes` for the plan.
  std::vector<Verdict> try_activations(Plan plan, const PlanSizers& passes) {
    PlacementCosts placement{.memory = passes};
    const SavedActivations saved(*workload_, *profile_);
    std::vector<Verdict> verdicts;
    for (const Index host_layers : space_.layers_saving_to_host()) {
      const bool level_is_open = host_layers > 0 && !choices().save_level;
      const int highest_level = level_is_open ? saved.highest_level() : 0;
      for (int level = 0; level <= highest_level; level += space_.grid().level_step) {
        saved.send_to_host(plan, host_layers, level);
        verdicts.push_back(best_.consider(plan, *profile_, placement));
        if (verdicts.back().seconds == infinite_seconds) break;  // A higher level needs still more memory.
      }
    }
    return verdicts;
  }

  static double fastest_of(const std::vector<Verdict>& verdicts) {
    return std::ranges::min(verdicts, {}, &Verdict::seconds).seconds;
  }

  const Workload* workload_;
  const Machine* machine_;
  SearchSpace space_;
  BestPlan best_;
  std::optional<ResidentSegments> segments_;  // Without it, tiles are resident or streamed as wholes.
  std::map<PassesKey, PlanSizers> sized_passes_;
  int patience_ = 2;  // See `Series`. With 0, the search takes the first micro-batch and waves that fit.
  // This is the workload's profile for the micro-batch, the waves and the scratch that are being tried.
  const Profile* profile_ = nullptr;
};

}  // namespace megatrain::detail
