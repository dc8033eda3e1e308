// Explains why a run does not fit, and lists the remedies: the changes that would each make it fit. Every
// remedy is planned in full, so its line gives the speed that the planner would predict after the change.
//
// These remedies change only a `TrainerOptions`. An application can add those that change the model or the
// optimizer, with `predicted_speed` and `remedy_line`.
#pragma once

#include <cmath>
#include <cstddef>
#include <optional>
#include <string>

#include "megatrain/engine/planning/fastest_plan.hpp"

namespace megatrain {

/// Returns a line to append to `Forecast::problem`: a line break, and then "  CHANGE: 5,177 tokens/s". For a
/// change that does not fit, and so has no speed, it returns the empty string.
inline std::string remedy_line(const std::string& change, std::optional<double> tokens_per_second) {
  if (!tokens_per_second) return "";
  std::string digits = std::to_string(std::llround(*tokens_per_second));
  for (std::size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, 1, ',');
  return detail::concat("\n  ", change, ": ", *tokens_per_second < 0.5 ? "under 1" : digits, " tokens/s");
}

namespace detail {

/// A size that is rounded up to whole units, so that a user can type it as a budget.
struct RoundedSize {
  Index bytes = 0;
  std::string text{};  ///< An example is "24GiB".

  /// It takes the largest unit of which there are at least ten, so rounding adds at most a tenth.
  static RoundedSize at_least(Index exact_bytes) {
    const auto in_units = [&](Index unit, const char* name) {
      const Index units = ceil_div(exact_bytes, unit);
      return RoundedSize{.bytes = units * unit, .text = concat(units, name)};
    };
    if (exact_bytes >= 10 * GiB) return in_units(GiB, "GiB");
    if (exact_bytes >= 10 * MiB) return in_units(MiB, "MiB");
    return in_units(KiB, "KiB");
  }
};

/// Words the problem of a workload that does not fit. Each remedy costs at least one search.
class Remedies {
 public:
  /// `closest` is the forecast of the plan that comes closest to fitting. All three arguments must outlive
  /// this object.
  Remedies(const Workload& workload, const Machine& machine, const Forecast& closest)
      : workload_(&workload), machine_(&machine), closest_(&closest) {}

  /// Returns a sentence, without its full stop, that gives the need and the limit in each tier.
  [[nodiscard]] std::string shortage() const {
    const Forecast& closest = *closest_;
    std::string text = concat("the run does not fit in memory: the closest plan needs ",
                              format_bytes(closest.gpu_bytes), " on the GPU, where ", gpu_limit(), ", and ",
                              format_bytes(closest.host_bytes), " on the host, where ", host_limit());
    if (closest.disk_bytes > 0)
      text += concat(", and ", format_bytes(closest.disk_bytes), " on disk, where ", disk_limit());
    if (const Index borrowed = workload_->options.borrowed_memory.size; borrowed > 0) {
      text += concat(", and ", format_bytes(closest.idle_bytes), " of working memory, where ",
                     format_bytes(borrowed), " are borrowed");
    }
    return text;
  }

  /// Returns a `remedy_line` for each change that makes the run fit.
  [[nodiscard]] std::string lines() const {
    std::string text = more_memory() + planners_choices();
    if (workload_->options.plan) return text;  // The other remedies would each need another plan.
    return text + disk() + no_clipping() + smaller_batch();
  }

 private:
  /// This budget, in bytes, is more than any run needs.
  static constexpr Index unbounded = Index{1} << 56;

  /// The least memory that fits can be far slower than a little more. An ample size gets a line of its own if
  /// it is more than so many times as fast.
  static constexpr double notable_speedup = 1.5;

  [[nodiscard]] const Budgets& asked() const { return workload_->options.budgets; }

  [[nodiscard]] std::string gpu_limit() const {
    std::string limit = machine_->has_device_memory() ? "free memory" : machine_->host_limited_by;
    if (asked().gpu_bytes > 0) limit = "the budget";
    return limit + " allows " + format_bytes(closest_->gpu_budget);
  }

  [[nodiscard]] std::string host_limit() const {
    const std::string limit = asked().host_bytes > 0 ? "the budget" : machine_->host_limited_by;
    return limit + " allows " + format_bytes(closest_->host_budget);
  }

  [[nodiscard]] std::string disk_limit() const {
    const std::string folder = workload_->options.disk.string();
    if (closest_->disk_budget == 0 && folder.empty()) return "no folder is given";
    const std::string limit = asked().disk_bytes > 0 ? "the budget" : "the free space in " + folder;
    return limit + " allows " + format_bytes(closest_->disk_budget);
  }

  [[nodiscard]] double speed_of(const Forecast& forecast) const {
    return tokens_per_second(*workload_, forecast);
  }

  /// Returns the line for an ample size, if its plan is notably faster than that of the least size.
  [[nodiscard]] std::string line_if_faster(const std::string& change, const Forecast& ample,
                                           double speed_with_least) const {
    if (!ample.fits || speed_of(ample) <= notable_speedup * speed_with_least) return "";
    return remedy_line(change, speed_of(ample));
  }

  /// Offers the budgets that the closest plan needs.
  [[nodiscard]] std::string more_memory() const {
    const Forecast& closest = *closest_;
    Workload larger = *workload_;
    Budgets& budgets = larger.options.budgets;
    std::string change;
    const auto raise_if_short = [&](Index& budget, Index needed, Index limit, const char* what) {
      if (needed <= limit) return;
      const RoundedSize size = RoundedSize::at_least(needed);
      budget = size.bytes;
      if (!change.empty()) change += " and ";
      change += size.text + what;
    };
    raise_if_short(budgets.gpu_bytes, closest.gpu_bytes, closest.gpu_budget, " of GPU memory");
    raise_if_short(budgets.host_bytes, closest.host_bytes, closest.host_budget, " of host memory");
    raise_if_short(budgets.disk_bytes, closest.disk_bytes, closest.disk_budget, " of disk space");

    // The closest plan is known to fit these budgets, even if the search tries other placements for them.
    const double speed = speed_if_it_fits(larger, *machine_).value_or(speed_of(closest));
    const std::string least_line = remedy_line(change, speed);

    // Where the device has enough and the host does not, see what the host would take if it had no limit.
    if (closest.host_bytes <= closest.host_budget || closest.gpu_bytes > closest.gpu_budget)
      return least_line;
    budgets.host_bytes = unbounded;
    const Forecast ample = fastest_plan(larger, *machine_);
    const std::string ample_change = RoundedSize::at_least(ample.host_bytes).text + " of host memory";
    return least_line + line_if_faster(ample_change, ample, speed);
  }

  /// Offers to drop the choices, or the whole plan, that the user has fixed.
  [[nodiscard]] std::string planners_choices() const {
    Workload unconstrained = *workload_;
    unconstrained.options.choices = {};
    unconstrained.options.plan.reset();
    return remedy_line("every choice left to the planner", speed_if_it_fits(unconstrained, *machine_));
  }

  /// Offers the disk to a run that lacks host memory, and whose closest plan has nothing on disk.
  [[nodiscard]] std::string disk() const {
    const Forecast& closest = *closest_;
    const Index host_excess = closest.host_bytes - closest.host_budget;
    if (closest.disk_bytes > 0 || host_excess <= 0 || workload_->options.choices.disk_tiles) return "";

    // 1. See what the fastest plan would take of a disk without limit.
    Workload with_disk = *workload_;
    with_disk.options.budgets.disk_bytes = unbounded;
    if (!any_plan_fits(with_disk, *machine_)) return "";
    const Forecast ample = fastest_plan(with_disk, *machine_);
    const RoundedSize ample_size = RoundedSize::at_least(ample.disk_bytes);

    // 2. Find the least that serves. The closest plan needs the least of the host, so it spills the least.
    const Forecast spilled =
        spill_enough(*workload_, *machine_, closest.plan, workload_->profile(closest.plan), host_excess);
    const RoundedSize least_size = RoundedSize::at_least(spilled.disk_bytes);
    with_disk.options.budgets.disk_bytes = least_size.bytes;
    std::optional<double> speed_with_least;
    if (least_size.bytes < ample_size.bytes) speed_with_least = speed_if_it_fits(with_disk, *machine_);

    const std::string on_disk = " on disk, where " + disk_limit();
    if (!speed_with_least) return remedy_line(ample_size.text + on_disk, speed_of(ample));
    return remedy_line(least_size.text + on_disk, speed_with_least) +
           line_if_faster(ample_size.text + " on disk", ample, *speed_with_least);
  }

  [[nodiscard]] std::string no_clipping() const {
    if (workload_->options.clip == 0 || !workload_->groups.training()) return "";
    Workload unclipped = *workload_;
    unclipped.options.clip = 0;
    return remedy_line("steps without clipping (clip 0), which keep no gradients",
                       speed_if_it_fits(unclipped, *machine_));
  }

  /// Offers the largest batch that fits, among half of the batch, a quarter of it, and so on.
  [[nodiscard]] std::string smaller_batch() const {
    Workload smaller = *workload_;
    smaller.options.choices.waves.reset();  // A smaller batch may have too few micro-batches for them.
    const auto size_after = [&](int halvings) { return workload_->global_batch_size >> halvings; };
    const auto fits_after = [&](int halvings) {
      smaller.set_batch_size(size_after(halvings));
      return any_plan_fits(smaller, *machine_);
    };

    // Bisect the number of halvings, between none and as many as leave one sequence.
    int too_few = 0;
    int enough = std::ilogb(static_cast<double>(workload_->global_batch_size));
    if (enough == 0 || !fits_after(enough)) return "";
    while (enough - too_few > 1) {
      const int middle = (too_few + enough) / 2;
      if (fits_after(middle)) {
        enough = middle;
      } else {
        too_few = middle;
      }
    }

    const Index size = size_after(enough);
    smaller.set_batch_size(size);
    return remedy_line(concat("a batch size of ", size, size == 1 ? " sequence" : " sequences"),
                       speed_if_it_fits(smaller, *machine_));
  }

  const Workload* workload_;
  const Machine* machine_;
  const Forecast* closest_;
};

/// Returns the text of `Forecast::problem`. Its first line says what is lacking. It ends with the lines of
/// the remedies, so that a caller can append its own.
inline std::string explain_misfit(const Workload& workload, const Machine& machine, const Forecast& closest) {
  const Remedies remedies(workload, machine, closest);
  return remedies.shortage() +
         ".\nIt would fit with any one of these, at the speed predicted for it:" + remedies.lines();
}

}  // namespace detail
}  // namespace megatrain
