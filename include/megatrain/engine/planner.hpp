// The planner: a pure function from a model, a batch and budgets to placements, bytes and a predicted time.
#pragma once

#include <optional>

#include "megatrain/engine/planning/remedies.hpp"

namespace megatrain {
namespace detail {

inline Forecast plan_workload(const Workload& w, const Machine& m) {
  require(w.options.budgets.gpu_bytes >= 0 && w.options.budgets.host_bytes >= 0 &&
              w.options.budgets.disk_bytes >= 0,
          "a budget cannot be negative");
  require(m.gpus_per_host >= 1 && m.gpus_per_host <= m.gpus, "a host cannot have ", m.gpus_per_host, " of ",
          m.gpus, " GPUs");
  require(m.fp8_flops > 0 || !w.uses_fp8(), m.name, " has no fp8 products, which came with Ada and Hopper");
  Forecast result = fastest_plan(w, m);
  if (!result.fits) result.problem = explain_misfit(w, m, result);
  return result;
}

}  // namespace detail

/// Needs no device and allocates no model. Budgets may exceed the machine's memory, to plan for a larger one.
template <detail::CheckedModel M, detail::CheckedOptimizer O>
Forecast plan_training(const M& model, const O& optimizer, DType type, const TrainerOptions& options,
                       const Machine& machine) {
  const auto rules = detail::StateFormat::of(optimizer, type);
  return with_dtype(type, [&]<class T>(T) {
    return detail::plan_workload(
        detail::make_workload<T>(model, rules, options, machine.kernels, machine.gpus), machine);
  });
}

/// The tokens a second that `plan_training` would predict, or nothing if the run does not fit. It looks for
/// no remedies, so it is the quick way to try one.
template <detail::CheckedModel M, detail::CheckedOptimizer O>
std::optional<double> predicted_speed(const M& model, const O& optimizer, DType type,
                                      const TrainerOptions& options, const Machine& machine) {
  const auto rules = detail::StateFormat::of(optimizer, type);
  return with_dtype(type, [&]<class T>(T) {
    return detail::speed_if_it_fits(
        detail::make_workload<T>(model, rules, options, machine.kernels, machine.gpus), machine);
  });
}

}  // namespace megatrain
