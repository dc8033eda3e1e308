// The planner: a pure function from a model, a batch and budgets to placements, bytes and a predicted time.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/engine/planning/plan_search.hpp"

namespace megatrain {
namespace detail {

/// Measured rates are those of unbroken work. A step's copies and updates come in bursts, so a plan that
/// needs all of those rates waits. Plans are therefore chosen for a somewhat slower link and host.
inline Machine with_margin(Machine m) {
  constexpr double usable_share = 0.85;
  for (double* rate : {&m.link_bandwidth, &m.busy_link_bandwidth, &m.host_updates})
    *rate *= m.measured ? usable_share : 1;
  return m;
}

inline Forecast search(const Workload& w, const Machine& m, int patience = 2) {
  if (!w.options.plan) return PlanSearch(w, with_margin(m), patience).run();
  check_plan(w, *w.options.plan);
  return forecast(w, m, *w.options.plan, w.profile(*w.options.plan));
}

/// If the weights and the optimizer's state alone exceed all budgets together, no search is needed.
inline bool state_fits(const Workload& w, const Machine& m) {
  Index bytes = 0;
  for (const Group& group : w.groups.all()) bytes += group.state_bytes();
  const Budgets& asked = w.options.budgets;
  return bytes - budget(asked.host_bytes, m.host_bytes) / m.gpus_per_host -
             budget(asked.disk_bytes, m.disk_bytes) / m.gpus_per_host <=
         (m.has_device_memory() ? budget(asked.gpu_bytes, m.gpu_bytes) : 0);
}

/// The need, the limit, and changes that were tried and do fit.
inline std::string explain_misfit(const Workload& w, const Machine& m, const Forecast& closest) {
  const auto plan_if = [&](auto change) {
    Workload changed = w;
    changed.options.batch_size = w.whole_batch;
    change(changed.options);
    changed.set_batch_size(changed.options.batch_size);
    return state_fits(changed, m) ? search(changed, m, 0) : Forecast{};
  };
  const auto fits_if = [&](auto change) { return plan_if(change).fits; };
  const auto rounded = [](Index bytes) {  // Up, to what the message will show.
    const Index unit = bytes >= 10 * GiB ? GiB : bytes >= 10 * MiB ? MiB : KiB;
    return concat(ceil_div(bytes, unit), unit == GiB ? "GiB" : unit == MiB ? "MiB" : "KiB");
  };
  const Budgets& asked = w.options.budgets;
  std::string text = concat(
      "the run does not fit in memory: the closest plan needs ", format_bytes(closest.gpu_bytes),
      " on the GPU, where ", asked.gpu_bytes > 0 ? "the budget" : "free memory", " allows ",
      format_bytes(closest.gpu_budget), ", and ", format_bytes(closest.host_bytes), " on the host, where ",
      asked.host_bytes > 0 ? "the budget" : m.host_limited_by, " allows ", format_bytes(closest.host_budget));
  const std::string disk_limit =
      closest.disk_budget == 0 && w.options.disk.empty()
          ? "no folder is given"
          : concat(asked.disk_bytes > 0 ? "the budget" : "the free space in " + w.options.disk.string(),
                   " allows ", format_bytes(closest.disk_budget));
  if (closest.disk_bytes > 0)
    text += concat(", and ", format_bytes(closest.disk_bytes), " on disk, where ", disk_limit);
  const char* joint = ". It would fit with ";
  const auto ask_for = [&](Index need, Index limit, const char* what) {
    if (need > limit) text += std::exchange(joint, " and ") + rounded(need) + what;
  };
  ask_for(closest.gpu_bytes, closest.gpu_budget, " of GPU memory");
  ask_for(closest.host_bytes, closest.host_budget, " of host memory");
  ask_for(closest.disk_bytes, closest.disk_budget, " of disk space");
  if (fits_if([](TrainerOptions& o) { o.choices = {}, o.plan.reset(); })) {
    return text + "; or with every choice left to the planner";
  }
  if (w.options.plan) return text;
  if (closest.disk_bytes == 0 && closest.host_bytes > closest.host_budget) {
    const Forecast spilled = plan_if([](TrainerOptions& o) { o.budgets.disk_bytes = Index{1} << 56; });
    if (spilled.fits) {
      text += concat("; or, more slowly, with ", rounded(spilled.disk_bytes), " on disk, where ", disk_limit);
    }
  }
  if (w.options.clip > 0 && fits_if([](TrainerOptions& o) { o.clip = 0; })) {
    text += "; or without clipping (clip 0), which keeps no gradients";
  }
  // Of the batch's half, its quarter and so on, the largest that fits.
  const auto halved = [&](int times) { return w.whole_batch >> times; };
  const auto fits_halved = [&](int times) {
    return fits_if([&](TrainerOptions& o) { o.batch_size = halved(times), o.choices.waves.reset(); });
  };
  int enough = std::ilogb(static_cast<double>(w.whole_batch));
  if (enough > 0 && fits_halved(enough)) {
    for (int too_few = 0; enough - too_few > 1;) {
      const int middle = (too_few + enough) / 2;
      (fits_halved(middle) ? enough : too_few) = middle;
    }
    return concat(text, "; or with a batch size of ", halved(enough));
  }
  return text + "; or, perhaps, with shorter sequences or a smaller model";
}

inline Forecast plan_workload(const Workload& w, const Machine& m) {
  require(w.options.budgets.gpu_bytes >= 0 && w.options.budgets.host_bytes >= 0 &&
              w.options.budgets.disk_bytes >= 0,
          "a budget cannot be negative");
  require(m.gpus_per_host >= 1 && m.gpus_per_host <= m.gpus, "a host cannot have ", m.gpus_per_host, " of ",
          m.gpus, " GPUs");
  require(m.fp8_flops > 0 || !w.uses_fp8(), m.name, " has no fp8 products, which came with Ada and Hopper");
  Forecast result = search(w, m);
  result.step_seconds = StepTime(w, m, result.plan, w.profile(result.plan), w.options.makeup)();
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

}  // namespace megatrain
