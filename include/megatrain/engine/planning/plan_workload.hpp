// The planner's entry for a workload, which both `plan_training` and a `Trainer` use.
#pragma once

#include "megatrain/engine/planning/generation_remedies.hpp"

namespace megatrain::detail {

/// Throws InvalidArgument if no plan could run the workload on this machine, whatever memory it had.
inline void check_plannable(const Workload& workload, const Machine& machine) {
  const Budgets& budgets = workload.options.budgets;
  require(budgets.gpu_bytes >= 0 && budgets.host_bytes >= 0 && budgets.disk_bytes >= 0,
          "a budget cannot be negative");
  require(machine.gpus_per_host >= 1 && machine.gpus_per_host <= machine.gpus, "a host cannot have ",
          machine.gpus_per_host, " of ", machine.gpus, " GPUs");
  require(machine.fp8_flops > 0 || !workload.uses_fp8(), machine.name,
          " has no fp8 products, which came with Ada and Hopper");
  require(workload.options.borrowed_memory.empty() || !workload.groups.training(),
          "only a trainer that trains nothing can work in borrowed memory");
  require(workload.options.borrowed_memory.empty() || !workload.options.generation,
          "a trainer that works in borrowed memory cannot reserve memory for generating");
}

/// Returns the forecast of the fastest plan that fits, with room to generate if the options ask for that, or
/// else of the plan that comes closest.
inline Forecast search_plans(const Workload& workload, const Machine& machine) {
  return workload.options.generation ? JointSearch(workload, machine).run() : fastest_plan(workload, machine);
}

/// Does the same. If no plan fits, the forecast also explains why and what would.
inline Forecast plan_workload(const Workload& workload, const Machine& machine) {
  check_plannable(workload, machine);
  Forecast forecast = search_plans(workload, machine);
  if (forecast.fits) return forecast;
  forecast.problem = forecast.generation ? explain_generation_misfit(workload, machine, forecast)
                                         : explain_misfit(workload, machine, forecast);
  return forecast;
}

}  // namespace megatrain::detail
