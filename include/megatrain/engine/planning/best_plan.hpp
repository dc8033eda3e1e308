// Judges the plans that the search proposes, and remembers the best: the fastest that fits or, as long as
// none fits, the one that comes closest.
#pragma once

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>

#include "megatrain/engine/planning/rounded_weights.hpp"
#include "megatrain/engine/planning/saved_activations.hpp"
#include "megatrain/engine/planning/spill.hpp"

namespace megatrain::detail {

/// The search takes this for the seconds of a plan that does not fit.
inline constexpr double infinite_seconds = std::numeric_limits<double>::infinity();

/// What all plans cost that place their groups alike, whatever their layers save. Working that out takes long
/// for a model with thousands of groups, so those plans share it.
struct PlacementCosts {
  PlanSizers memory;               ///< This is the result of `size_passes`.
  std::optional<WaveTime> time{};  ///< The first of the plans that fits fills this in.
};

/// What the search learns of one plan.
struct Verdict {
  /// A step takes so long, if the plan fits. For a plan that is sure to lose, this may be a lower bound.
  double seconds = infinite_seconds;
  /// The plan, as it was proposed, leaves so many bytes of the device unused, or lacks them if negative.
  Index spare_device_bytes = 0;
};

/// The best of the plans that were considered so far. The workload and the machine must outlive this object.
class BestPlan {
 public:
  BestPlan(const Workload& workload, const Machine& machine) : workload_(&workload), machine_(&machine) {}

  /// From now on, a plan that exceeds the host's budget has tiles moved to the disk before it is judged.
  void allow_spilling() { spills_ = true; }

  [[nodiscard]] bool may_spill() const { return spills_; }
  [[nodiscard]] bool fits() const { return best_.fits; }

  [[nodiscard]] const Plan& plan() const { return best_.plan; }

  /// Completes a plan, and judges it.
  Verdict consider(const Plan& proposed, const Profile& profile, PlacementCosts& placement) {
    // 1. Count its memory, and move to the disk what the host has no room for.
    Forecast memory = forecast_memory(*workload_, *machine_, proposed, profile, placement.memory);
    Verdict verdict{.spare_device_bytes = spare_device_bytes(memory)};
    any_fits_gpu_ = any_fits_gpu_ || memory.gpu_bytes <= memory.gpu_budget;
    const bool spills = spills_ && memory.host_bytes > memory.host_budget;
    if (spills) {
      if (!is_worth_spilling(memory)) return verdict;
      if (const double least = least_disk_seconds(memory); best_.fits && least > best_.step_seconds)
        return {.seconds = least, .spare_device_bytes = verdict.spare_device_bytes};
      memory = spill_enough(*workload_, *machine_, proposed, profile, memory.host_bytes - memory.host_budget);
    }

    // 2. A plan that does not fit may still be the closest.
    if (!memory.fits) {
      remember_if_closest(std::move(memory));
      return verdict;
    }

    // 3. Spend the device memory that is left on saving more activations, and on fp8's rounded weights.
    //    Those are working memory, so they may lie in the reserve too.
    Plan plan = memory.plan;
    Index spare_bytes = spare_device_bytes(memory) + reserve_bytes(memory);
    if (const Index borrowed = workload_->options.borrowed_memory.size; borrowed > 0)
      spare_bytes = borrowed - memory.idle_bytes;
    spare_bytes = keep_rounded_for_visits(*workload_, profile, plan, spare_bytes);
    if (!workload_->options.choices.save_level && workload_->groups.training())
      spare_bytes = SavedActivations(*workload_, profile).save_more(plan, spare_bytes);
    keep_rounded_for_step(profile, plan, spare_bytes);

    // 4. Time it. A plan that has spilled is placed differently from the one that was proposed.
    if (spills) {
      verdict.seconds = predict_step_seconds(*workload_, *machine_, plan, profile);
    } else {
      if (!placement.time) placement.time = GroupTimer(*workload_, *machine_, plan).wave();
      verdict.seconds = predict_step_seconds(*workload_, *machine_, plan, profile, *placement.time);
    }

    // 5. Only a plan that wins is sized again, with what it now saves.
    if (best_.fits && verdict.seconds > clear_win * best_.step_seconds) return verdict;
    Forecast winner = spills ? forecast_memory(*workload_, *machine_, plan, profile,
                                               size_passes(*workload_, *machine_, plan))
                             : forecast_memory(*workload_, *machine_, plan, profile, placement.memory);
    winner.step_seconds = verdict.seconds;
    if (winner.fits) best_ = std::move(winner);
    return verdict;
  }

 private:
  /// The search proposes simple plans first. A later one must take at most this share of the best one's time.
  static constexpr double clear_win = 0.999;

  /// How far a plan is from fitting. The disk counts as a kind of host memory here.
  struct Shortfall {
    bool lacks_both = true;  ///< The plan exceeds the device's budget and the host's too.
    /// This is the largest ratio of a need to its budget.
    double ratio = std::numeric_limits<double>::infinity();

    /// A plan that lacks one kind of memory is closer than any plan that lacks both.
    [[nodiscard]] bool is_worse_than(const Shortfall& other) const {
      return lacks_both != other.lacks_both ? lacks_both : ratio > other.ratio;
    }
  };

  static double ratio_of(Index need, Index budget) {
    return static_cast<double>(need) / static_cast<double>(std::max<Index>(budget, 1));
  }

  /// Spilling sizes a plan several times, so it is skipped where the result could not be the best.
  [[nodiscard]] bool is_worth_spilling(const Forecast& memory) const {
    // The disk frees no device memory.
    if (memory.gpu_bytes > memory.gpu_budget && (best_.fits || any_fits_gpu_)) return false;
    // The disk must take at least what the host lacks.
    const Shortfall at_least{.lacks_both = false,
                             .ratio = ratio_of(memory.host_bytes - memory.host_budget, memory.disk_budget)};
    const bool disk_is_too_small = at_least.ratio > 1;
    return !disk_is_too_small || (!best_.fits && !at_least.is_worse_than(least_shortfall_));
  }

  /// Returns a time that a step cannot beat once the host's excess lies on disk. Training moves each of those
  /// bytes at least twice: it reads weights in both passes, and reads and writes all else.
  [[nodiscard]] double least_disk_seconds(const Forecast& memory) const {
    const auto excess = static_cast<double>(memory.host_bytes - memory.host_budget);
    const double fastest_rate = std::max(machine_->disk_read_bandwidth, machine_->disk_write_bandwidth);
    return (workload_->groups.training() ? 2 : 1) * excess / fastest_rate;
  }

  void remember_if_closest(Forecast memory) {
    const double gpu = ratio_of(memory.gpu_bytes, memory.gpu_budget);
    const double host = std::max(ratio_of(memory.host_bytes, memory.host_budget),
                                 ratio_of(memory.disk_bytes, memory.disk_budget));
    const Shortfall shortfall{.lacks_both = gpu > 1 && host > 1, .ratio = std::max(gpu, host)};
    if (best_.fits || shortfall.is_worse_than(least_shortfall_)) return;
    least_shortfall_ = shortfall;
    best_ = std::move(memory);
  }

  [[nodiscard]] Index spare_device_bytes(const Forecast& memory) const {
    const Index on_device = memory.gpu_budget - memory.gpu_bytes;
    if (machine_->has_device_memory()) return on_device;
    // The device's buffers count against the host's budget too, where they are rounded up to a whole page.
    const Index on_host = (memory.host_budget - memory.host_bytes) / machine_->gpus_per_host;
    return std::min(on_device, on_host - Ledger<Space::host>::alignment);
  }

  const Workload* workload_;
  const Machine* machine_;
  bool spills_ = false;
  bool any_fits_gpu_ = false;  // Once some plan has fitted the device, no plan that does not is the closest.
  Forecast best_;              // It has only the memory and, if it fits, the seconds of a step.
  Shortfall least_shortfall_;  // This is the shortfall of `best_`, as long as that does not fit.
};

}  // namespace megatrain::detail
