// Plans for two models that take turns on one device: one that is trained, and a frozen one that it consults,
// such as a teacher. Both together keep to the budgets.
//
// The frozen model works in the memory that the trained one leaves idle between its calls. So what it takes
// for itself is only the storage of its weights, and some pinned buffers.
//
//   device   | trained: weights and state | working memory, used by each in turn | frozen: resident weights |
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/engine/planning/plan_workload.hpp"

namespace megatrain {

/// What a frozen model does for the one that is trained. A step makes one forward pass through it.
struct FrozenRole {
  std::string name = "frozen model";  ///< Its allocations and the planner's messages call it this.
  /// It gives `Trainer::hidden_states`, for which the host needs room.
  bool gives_hidden_states = false;
};

namespace detail {

/// Returns what is left of a budget. That is never 0, which would mean all that is free, unless it was 0.
inline Index budget_left(Index budget, Index taken) {
  return budget == 0 ? 0 : std::max<Index>(budget - taken, 1);
}

inline Budgets budgets_left(const Budgets& all, const Forecast& taken) {
  return {.gpu_bytes = budget_left(all.gpu_bytes, taken.gpu_bytes),
          .host_bytes = budget_left(all.host_bytes, taken.host_bytes),
          .disk_bytes = budget_left(all.disk_bytes, taken.disk_bytes)};
}

/// Returns those of the trained model's options that apply to the frozen one too.
inline TrainerOptions options_for_frozen_model(const TrainerOptions& trained) {
  return {.batch_size = trained.batch_size,
          .seq_len = trained.seq_len,
          .seed = trained.seed,
          .initialize = trained.initialize,
          .threads = trained.threads,
          .disk = trained.disk,
          .choices = {.micro_batch = trained.choices.micro_batch,
                      .ring_depth = trained.choices.ring_depth,
                      .pure_streaming = trained.choices.pure_streaming},
          .progress = trained.progress,
          .makeup = trained.makeup,
          .images = trained.images};
}

/// Each model's best plan depends on what the other leaves. So the search first sets something aside for the
/// frozen model, then plans the trained one in the rest, and last plans the frozen one again in all that has
/// remained. It tries that for a few amounts to set aside. The machine must outlive this object.
class TwoModelSearch {
 public:
  /// The budgets, and a fixed plan if there is one, are those in the options of `trained`.
  TwoModelSearch(Workload trained, Workload frozen, FrozenRole role, const Machine& machine)
      : trained_(std::move(trained)), frozen_(std::move(frozen)), role_(std::move(role)), machine_(&machine) {
    check_plannable(trained_, machine);
    check_plannable(frozen_, machine);
  }

  /// Returns the fastest pair of plans that fits or, if none does, the one that comes closest.
  [[nodiscard]] Forecast fastest() const {
    if (const std::optional<Plan>& fixed = trained_.options.plan; fixed && fixed->frozen_model)
      return join(*fixed->frozen_model, /*may_change=*/false);

    // 1. Set aside what the frozen model needs to stream at full speed. Mostly, that costs the other nothing.
    const Index gpu_bytes = budgets().gpu_bytes;
    Forecast best = join(streaming_plan(gpu_bytes));
    const bool has_own_use_for_reserve = reserve_bytes(best) == 0 || best.generation;
    if (best.fits && has_own_use_for_reserve && best.disk_bytes == 0) return best;

    // 2. Memory is short, so set less aside. The last tries come closest to fitting.
    std::vector<Plan> leaner{streaming_plan(std::max<Index>(gpu_bytes / 2, 1)), leanest_plan(Tier::host)};
    if (budgets().disk_bytes > 0) leaner.push_back(leanest_plan(Tier::disk));
    for (const Plan& plan : leaner) {
      Forecast other = join(plan);
      if (!best.fits || (other.fits && other.step_seconds < best.step_seconds)) best = std::move(other);
    }
    return best;
  }

  /// Does the same, and explains the problem if nothing fits.
  [[nodiscard]] Forecast explained() const {
    Forecast both = fastest();
    if (both.fits) return both;
    both.problem =
        concat(Remedies(trained_, *machine_, both).shortage(), "; that includes the ", role_.name,
               ", which takes ", format_bytes(both.frozen_model->host_bytes), " on the host",
               ".\nIt would fit with any one of these, at the speed predicted for it:", more_memory(both),
               disk(both), planners_choices());
    return both;
  }

  /// Returns the tokens a second of the fastest pair of plans, or nothing if none fits.
  [[nodiscard]] std::optional<double> speed() const {
    const Forecast both = fastest();
    if (!both.fits) return std::nullopt;
    return tokens_per_second(trained_, both);
  }

 private:
  [[nodiscard]] Budgets budgets() const { return budgets_on(*machine_, trained_); }

  [[nodiscard]] Index hidden_state_bytes() const {
    if (!role_.gives_hidden_states) return 0;
    return machine_->gpus_per_host * frozen_.tokens() * frozen_.width() * size_of(frozen_.groups.type());
  }

  /// Returns the frozen model's fastest plan without resident weights, if it had that much of the device.
  [[nodiscard]] Plan streaming_plan(Index gpu_bytes) const {
    Workload alone = frozen_;
    alone.options.budgets = budgets();
    alone.options.budgets.gpu_bytes = gpu_bytes;
    alone.options.choices.resident_tiles = 0;
    return fastest_plan(alone, *machine_).plan;
  }

  /// Returns the frozen model's plan that needs the least of the device, with all its weights in one tier.
  [[nodiscard]] Plan leanest_plan(Tier tier) const {
    const PlanChoices& choices = frozen_.options.choices;
    Plan plan{.micro_batch = std::min(choices.micro_batch.value_or(1), frozen_.options.batch_size),
              .ring_depth = choices.ring_depth.value_or(1)};
    plan.waves = frozen_.micro_batches(plan);
    plan.tiles.assign(frozen_.layouts.size(), TilePlan{.small_tier = Tier::host});
    // The table stays on the host, from where only the rows of a batch are uploaded.
    for (std::size_t tile = 1; tile < plan.tiles.size(); ++tile) plan.tiles[tile].tier = tier;
    return plan;
  }

  /// Returns what the frozen model takes for itself, if it may borrow so many bytes of working memory.
  [[nodiscard]] Forecast borrowing(std::optional<Plan> plan, Index idle_bytes, Budgets own) const {
    Workload borrower = frozen_;
    borrower.options.plan = std::move(plan);
    borrower.options.borrowed_memory = phantom_memory<Space::device>().first(idle_bytes);
    own.host_bytes = budget_left(own.host_bytes, hidden_state_bytes());
    borrower.options.budgets = own;
    Forecast forecast = fastest_plan(borrower, *machine_);
    forecast.host_bytes += hidden_state_bytes();
    if (role_.gives_hidden_states)
      forecast.host_allocations.push_back({"last hidden states", hidden_state_bytes()});
    return forecast;
  }

  /// Plans both models, with at least so much set aside for the frozen one as `least` needs.
  [[nodiscard]] Forecast join(const Plan& least, bool may_change = true) const {
    const Budgets all = budgets();
    Forecast frozen = borrowing(least, phantom_memory<Space::device>().size, all);

    Workload lender = trained_;
    lender.options.budgets = budgets_left(all, frozen);
    lender.options.idle_bytes = std::max(lender.options.idle_bytes, frozen.idle_bytes);
    Forecast trained = search_plans(lender, *machine_);

    if (trained.fits && may_change) {
      Forecast better = borrowing(std::nullopt, trained.idle_bytes, budgets_left(all, trained));
      if (better.fits && better.step_seconds <= frozen.step_seconds) frozen = std::move(better);
    }
    return sum_of(std::move(trained), std::move(frozen), all);
  }

  [[nodiscard]] Forecast sum_of(Forecast both, Forecast frozen, const Budgets& all) const {
    const auto add = [&, this](std::vector<Allocation>& to, const std::vector<Allocation>& own) {
      for (const Allocation& each : own) to.push_back({role_.name + ": " + each.name, each.bytes});
    };
    // The frozen model's list for the device also has its working memory, which the other model's has
    // already.
    frozen.gpu_allocations.clear();
    if (frozen.gpu_bytes > 0) frozen.gpu_allocations.push_back({"weights", frozen.gpu_bytes});
    add(both.gpu_allocations, frozen.gpu_allocations);
    add(both.host_allocations, frozen.host_allocations);
    add(both.disk_allocations, frozen.disk_allocations);

    both.gpu_bytes += frozen.gpu_bytes;
    both.host_bytes += frozen.host_bytes;
    both.disk_bytes += frozen.disk_bytes;
    both.gpu_budget = all.gpu_bytes;
    both.host_budget = all.host_bytes;
    both.disk_budget = all.disk_bytes;
    both.fits = both.fits && both.gpu_bytes <= all.gpu_bytes && both.host_bytes <= all.host_bytes &&
                both.disk_bytes <= all.disk_bytes;

    both.step_seconds += frozen.step_seconds;
    both.compute_seconds += frozen.compute_seconds;
    both.launch_wait_seconds += frozen.launch_wait_seconds;
    both.plan.frozen_model = std::make_shared<const Plan>(frozen.plan);
    both.frozen_model = std::make_shared<const Forecast>(std::move(frozen));
    return both;
  }

  // Each of the remaining functions returns a `remedy_line`.

  [[nodiscard]] std::string more_memory(const Forecast& closest) const {
    TwoModelSearch larger = *this;
    Budgets& raised = larger.trained_.options.budgets;
    std::string change;
    const auto raise_if_short = [&](Index& budget, Index needed, Index limit, const char* what) {
      if (needed <= limit) return;
      const RoundedSize size = RoundedSize::at_least(needed);
      budget = size.bytes;
      change += (change.empty() ? "" : " and ") + size.text + what;
    };
    raise_if_short(raised.gpu_bytes, closest.gpu_bytes, closest.gpu_budget, " of GPU memory");
    raise_if_short(raised.host_bytes, closest.host_bytes, closest.host_budget, " of host memory");
    raise_if_short(raised.disk_bytes, closest.disk_bytes, closest.disk_budget, " of disk space");
    return remedy_line(change, larger.speed());
  }

  [[nodiscard]] std::string disk(const Forecast& closest) const {
    if (closest.disk_budget > 0 || closest.host_bytes <= closest.host_budget) return "";
    TwoModelSearch with_disk = *this;
    with_disk.trained_.options.budgets.disk_bytes = Index{1} << 56;  // No run needs so much.
    const Forecast both = with_disk.fastest();
    if (!both.fits) return "";
    return remedy_line(RoundedSize::at_least(both.disk_bytes).text + " on disk, where no folder is given",
                       tokens_per_second(trained_, both));
  }

  [[nodiscard]] std::string planners_choices() const {
    TwoModelSearch unconstrained = *this;
    unconstrained.trained_.options.plan.reset();
    unconstrained.trained_.options.choices = {};
    unconstrained.frozen_.options.choices = {};
    return remedy_line("every choice left to the planner", unconstrained.speed());
  }

  Workload trained_;
  Workload frozen_;
  FrozenRole role_;
  const Machine* machine_;
};

}  // namespace detail

/// Replaces each budget that is more than `machine` has free by 0, which means all that is free. Unlike a
/// plan for some other machine, one that is about to run cannot use more.
inline void limit_budgets(TrainerOptions& options, const Machine& machine) {
  Budgets& budgets = options.budgets;
  detail::require(budgets.disk_bytes == 0 || !options.disk.empty(), "a disk budget needs a folder to use");
  if (budgets.gpu_bytes > machine.gpu_bytes) budgets.gpu_bytes = 0;
  if (budgets.host_bytes > machine.host_bytes) budgets.host_bytes = 0;
  if (budgets.disk_bytes > machine.disk_bytes) budgets.disk_bytes = 0;
}

/// Returns the options with which to construct the trained model's trainer. `both` is what
/// `plan_with_frozen_model` has made of `options`.
inline TrainerOptions trained_model_options(TrainerOptions options, const Forecast& both) {
  const Budgets all{
      .gpu_bytes = both.gpu_budget, .host_bytes = both.host_budget, .disk_bytes = both.disk_budget};
  options.budgets = detail::budgets_left(all, *both.frozen_model);
  options.plan = both.plan;
  options.idle_bytes = both.idle_bytes;
  return options;
}

/// Returns those for the frozen model's trainer, from `trained_model_options` and that trainer's idle memory.
inline TrainerOptions frozen_model_options(const TrainerOptions& trained, DeviceView<std::byte> idle_memory) {
  TrainerOptions frozen = detail::options_for_frozen_model(trained);
  if (trained.plan && trained.plan->frozen_model) frozen.plan = *trained.plan->frozen_model;
  frozen.borrowed_memory = idle_memory;
  return frozen;
}

}  // namespace megatrain
