// The planner's answers for one workload: its fastest plan, and that plan's speed.
#pragma once

#include <optional>

#include "megatrain/engine/planning/plan_search.hpp"

namespace megatrain::detail {

/// Measured rates are those of unbroken work. A step's copies and updates come in bursts, so a plan that
/// needs all of those rates waits. Plans are therefore chosen for a somewhat slower link and host.
inline Machine with_margin(Machine m) {
  constexpr double usable_share = 0.85;
  for (double* rate : {&m.link_bandwidth, &m.busy_link_bandwidth, &m.host_updates})
    *rate *= m.measured ? usable_share : 1;
  return m;
}

/// The plan that the options give, or else the fastest that fits, or else the one that comes closest.
inline Forecast fastest_plan(const Workload& w, const Machine& m) {
  Forecast result;
  if (w.options.plan) {
    check_plan(w, *w.options.plan);
    result = forecast(w, m, *w.options.plan, w.profile(*w.options.plan));
  } else {
    result = PlanSearch(w, with_margin(m), /*patience=*/2).run();
  }
  result.step_seconds = StepTime(w, m, result.plan, w.profile(result.plan), w.options.makeup)();
  return result;
}

inline bool any_plan_fits(const Workload& w, const Machine& m) {
  return w.options.plan ? fastest_plan(w, m).fits : PlanSearch(w, m, /*patience=*/0).finds_any();
}

/// In tokens a second. It is empty if no plan fits.
inline std::optional<double> speed_if_it_fits(const Workload& w, const Machine& m) {
  if (!any_plan_fits(w, m)) return std::nullopt;
  const Forecast best = fastest_plan(w, m);
  if (!best.fits) return std::nullopt;
  return static_cast<double>(w.global_tokens()) / best.step_seconds;
}

}  // namespace megatrain::detail
