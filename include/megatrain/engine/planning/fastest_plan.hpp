// The three questions that the planner answers about a workload: which plan is the fastest, whether any plan
// fits, and how many tokens a second the fastest reaches.
#pragma once

#include <optional>

#include "megatrain/engine/planning/plan_search.hpp"

namespace megatrain::detail {

/// Returns the machine for which plans are chosen. Measured rates are those of unbroken work. A step's copies
/// and updates come in bursts, so a plan that needs all of those rates makes the device wait.
inline Machine with_margin(Machine machine) {
  // Plans may count on this share of the measured rates. It was tuned on an H100, with Qwen2.5's 3B and 7B.
  constexpr double usable_share = 0.85;
  if (!machine.measured) return machine;
  machine.link_bandwidth *= usable_share;
  machine.busy_link_bandwidth *= usable_share;
  machine.host_updates *= usable_share;
  return machine;
}

/// Sets the times that users see. They are for the real rates and for the users' kind of batches, neither of
/// which chose the plan. A share of the step is what the step loses on a machine that is rid of its cause.
inline void predict_times(Forecast& forecast, const Workload& workload, Machine machine) {
  const auto step_seconds = [&] {
    return predict_step_seconds(workload, machine, forecast.plan, workload.profile(forecast.plan),
                                workload.options.makeup);
  };
  forecast.step_seconds = step_seconds();

  machine.host_launch_seconds = 0;
  forecast.launch_wait_seconds = forecast.step_seconds - step_seconds();

  constexpr double boundless_rate = 1e30;
  for (double* rate : {&machine.link_bandwidth, &machine.busy_link_bandwidth, &machine.host_updates,
                       &machine.disk_read_bandwidth, &machine.disk_write_bandwidth, &machine.peer_bandwidth})
    *rate = boundless_rate;
  forecast.compute_seconds = step_seconds();
  forecast.tower_seconds =
      TileTimer(workload, machine, forecast.plan, workload.profile(forecast.plan), workload.options.makeup)
          .tower_seconds();
}

/// Returns the forecast of the plan that the options give. If they give none, it returns that of the fastest
/// plan that fits, or else that of the plan that comes closest.
inline Forecast fastest_plan(const Workload& workload, const Machine& machine) {
  Forecast forecast;
  if (const std::optional<Plan>& given = workload.options.plan) {
    check_plan(workload, *given);
    forecast = forecast_plan(workload, machine, *given, workload.profile(*given));
  } else {
    const Machine slower = with_margin(machine);
    forecast = PlanSearch(workload, slower).run();
  }
  predict_times(forecast, workload, machine);
  return forecast;
}

inline bool any_plan_fits(const Workload& workload, const Machine& machine) {
  if (workload.options.plan) return fastest_plan(workload, machine).fits;
  return PlanSearch(workload, machine).finds_any();
}

/// Returns the tokens a second of all ranks together. Generating counts if it is a part of each step. The
/// tokens of a workload that only generates are its new ones.
inline double tokens_per_second(const Workload& workload, const Forecast& forecast) {
  double seconds = forecast.step_seconds;
  if (forecast.generation && workload.options.generation) {
    if (!workload.groups.training()) return forecast.generation->tokens_per_second;
    seconds += workload.options.generation->rounds_per_step * forecast.generation->seconds;
  }
  return static_cast<double>(workload.global_tokens()) / seconds;
}

/// Returns the tokens a second of the fastest plan, or nothing if no plan fits.
inline std::optional<double> speed_if_it_fits(const Workload& workload, const Machine& machine) {
  if (!any_plan_fits(workload, machine)) return std::nullopt;
  const Forecast fastest = fastest_plan(workload, machine);
  if (!fastest.fits) return std::nullopt;
  return tokens_per_second(workload, fastest);
}

}  // namespace megatrain::detail
