// What a run that does not fit is told: its need, the limit, and a line for each change that makes it fit.
// Every change is planned in full, so its line gives the speed that the planner would then predict.
#pragma once

#include <cmath>
#include <cstddef>
#include <optional>
#include <string>

#include "megatrain/engine/planning/fastest_plan.hpp"

namespace megatrain {

/// A line of `Forecast::problem`: a line break, and then "  CHANGE: 5,177 tokens/s". It is empty for a change
/// that does not fit.
inline std::string remedy_line(const std::string& change, std::optional<double> tokens_per_second) {
  if (!tokens_per_second) return "";
  std::string digits = std::to_string(std::llround(*tokens_per_second));
  for (std::size_t at = digits.size(); at > 3; at -= 3) digits.insert(at - 3, ",");
  return detail::concat("\n  ", change, ": ", *tokens_per_second < 0.5 ? "under 1" : digits, " tokens/s");
}

namespace detail {

class Remedies {
 public:
  /// `closest` is the plan of `w` that comes closest to fitting. All three must outlive this.
  Remedies(const Workload& w, const Machine& m, const Forecast& closest)
      : w_(&w), m_(&m), closest_(&closest) {}

  /// One sentence, without its full stop.
  [[nodiscard]] std::string shortage() const {
    const Budgets& asked = w_->options.budgets;
    const Forecast& f = *closest_;
    std::string text = concat(
        "the run does not fit in memory: the closest plan needs ", format_bytes(f.gpu_bytes),
        " on the GPU, where ", asked.gpu_bytes > 0 ? "the budget" : gpu_limited_by(), " allows ",
        format_bytes(f.gpu_budget), ", and ", format_bytes(f.host_bytes), " on the host, where ",
        asked.host_bytes > 0 ? "the budget" : m_->host_limited_by, " allows ", format_bytes(f.host_budget));
    if (f.disk_bytes > 0)
      text += concat(", and ", format_bytes(f.disk_bytes), " on disk, where ", disk_limit());
    return text;
  }

  [[nodiscard]] std::string lines() const {
    std::string text = more_memory() + planners_choices();
    if (w_->options.plan) return text;  // The other remedies would each need another plan.
    return text + disk() + no_clipping() + smaller_batch();
  }

 private:
  static constexpr Index unbounded = Index{1} << 56;

  /// A size rounded up to whole units, so that it can be typed as a budget.
  struct Need {
    explicit Need(Index exact) {
      const Index unit = exact >= 10 * GiB ? GiB : exact >= 10 * MiB ? MiB : KiB;
      bytes = round_up(exact, unit);
      text = concat(bytes / unit, unit == GiB ? "GiB" : unit == MiB ? "MiB" : "KiB");
    }

    Index bytes;
    std::string text;
  };

  [[nodiscard]] std::string gpu_limited_by() const {
    return m_->has_device_memory() ? "free memory" : m_->host_limited_by;
  }

  [[nodiscard]] std::string disk_limit() const {
    const TrainerOptions& options = w_->options;
    if (closest_->disk_budget == 0 && options.disk.empty()) return "no folder is given";
    return concat(
        options.budgets.disk_bytes > 0 ? "the budget" : "the free space in " + options.disk.string(),
        " allows ", format_bytes(closest_->disk_budget));
  }

  [[nodiscard]] std::string more_memory() const {
    Workload larger = *w_;
    std::string change;
    const auto raise = [&](Index& budget, Index needed, Index limit, const char* what) {
      if (needed <= limit) return;
      const Need need(needed);
      budget = need.bytes;
      change += (change.empty() ? "" : " and ") + need.text + what;
    };
    Budgets& budgets = larger.options.budgets;
    raise(budgets.gpu_bytes, closest_->gpu_bytes, closest_->gpu_budget, " of GPU memory");
    raise(budgets.host_bytes, closest_->host_bytes, closest_->host_budget, " of host memory");
    raise(budgets.disk_bytes, closest_->disk_bytes, closest_->disk_budget, " of disk space");
    // The closest plan is known to fit these budgets, even where the search tries other placements for them.
    const double speed = speed_if_it_fits(larger, *m_).value_or(speed_of(*closest_));
    if (budgets.host_bytes == w_->options.budgets.host_bytes || closest_->gpu_bytes > closest_->gpu_budget)
      return remedy_line(change, speed);
    budgets.host_bytes = unbounded;
    const Forecast roomy = fastest_plan(larger, *m_);
    return remedy_line(change, speed) +
           faster_line(Need(roomy.host_bytes).text + " of host memory", roomy, speed);
  }

  /// The least memory that fits can be many times slower than a little more, which then gets a line too.
  [[nodiscard]] std::string faster_line(const std::string& change, const Forecast& roomy,
                                        double speed) const {
    return roomy.fits && speed_of(roomy) > 1.5 * speed ? remedy_line(change, speed_of(roomy)) : "";
  }

  [[nodiscard]] double speed_of(const Forecast& forecast) const {
    return static_cast<double>(w_->global_tokens()) / forecast.step_seconds;
  }

  [[nodiscard]] std::string planners_choices() const {
    Workload free = *w_;
    free.options.choices = {};
    free.options.plan.reset();
    return remedy_line("every choice left to the planner", speed_if_it_fits(free, *m_));
  }

  [[nodiscard]] std::string disk() const {
    const Forecast& f = *closest_;
    if (f.disk_bytes > 0 || f.host_bytes <= f.host_budget || w_->options.choices.disk_tiles) return "";
    Workload with_disk = *w_;
    with_disk.options.budgets.disk_bytes = unbounded;
    if (!any_plan_fits(with_disk, *m_)) return "";
    const Forecast roomy = fastest_plan(with_disk, *m_);
    const std::string place = " on disk, where " + disk_limit();
    const Need ample(roomy.disk_bytes);

    // The closest plan needs the least of the host, so it also has the least to move to the disk.
    const Index over = f.host_bytes - f.host_budget;
    const Need least(spill_enough(*w_, *m_, f.plan, w_->profile(f.plan), over).disk_bytes);
    with_disk.options.budgets.disk_bytes = least.bytes;
    const std::optional<double> speed =
        least.bytes < ample.bytes ? speed_if_it_fits(with_disk, *m_) : std::nullopt;
    if (!speed) return remedy_line(ample.text + place, speed_of(roomy));
    return remedy_line(least.text + place, speed) + faster_line(ample.text + " on disk", roomy, *speed);
  }

  [[nodiscard]] std::string no_clipping() const {
    if (w_->options.clip == 0 || !w_->groups.training()) return "";
    Workload unclipped = *w_;
    unclipped.options.clip = 0;
    return remedy_line("steps without clipping (clip 0), which keep no gradients",
                       speed_if_it_fits(unclipped, *m_));
  }

  /// Of the batch's half, its quarter and so on, the largest that fits.
  [[nodiscard]] std::string smaller_batch() const {
    Workload smaller = *w_;
    smaller.options.choices.waves.reset();
    const auto fits_halved = [&](int times) {
      smaller.set_batch_size(w_->global_batch_size >> times);
      return any_plan_fits(smaller, *m_);
    };
    int enough = std::ilogb(static_cast<double>(w_->global_batch_size));
    if (enough == 0 || !fits_halved(enough)) return "";
    for (int too_few = 0; enough - too_few > 1;) {
      const int middle = (too_few + enough) / 2;
      if (fits_halved(middle)) {
        enough = middle;
      } else {
        too_few = middle;
      }
    }
    const Index size = w_->global_batch_size >> enough;
    smaller.set_batch_size(size);
    return remedy_line(concat("a batch size of ", size, size == 1 ? " sequence" : " sequences"),
                       speed_if_it_fits(smaller, *m_));
  }

  const Workload* w_;
  const Machine* m_;
  const Forecast* closest_;
};

/// The first line says what is lacking. The last ones are those of `remedy_line`, so a caller can add its
/// own.
inline std::string explain_misfit(const Workload& w, const Machine& m, const Forecast& closest) {
  const Remedies remedies(w, m, closest);
  return remedies.shortage() +
         ".\nIt would fit with any one of these, at the speed predicted for it:" + remedies.lines();
}

}  // namespace detail
}  // namespace megatrain
