// Says what a given plan costs in memory and time, and whether it fits.
//
// No formula gives the memory. The engine's own allocation code runs on sizers, which are arenas that only
// count, so a forecast and the allocation that follows it cannot disagree.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <vector>

#include "megatrain/engine/planning/step_time.hpp"
#include "megatrain/engine/step/step_buffers.hpp"

namespace megatrain::detail {

/// Returns the workload's budgets, with the machine's free memory in place of each that was left at 0.
inline Budgets budgets_on(const Machine& machine, const Workload& workload) {
  const Budgets& asked = workload.options.budgets;
  return {.gpu_bytes = asked.gpu_bytes > 0 ? asked.gpu_bytes : machine.gpu_bytes,
          .host_bytes = asked.host_bytes > 0 ? asked.host_bytes : machine.host_bytes,
          .disk_bytes = asked.disk_bytes > 0 ? asked.disk_bytes : machine.disk_bytes};
}

/// Returns whether the weights and the optimizers' state alone fit into `budgets`, all tiers taken together.
/// If they do not, no plan fits.
inline bool state_fits(const Workload& workload, const Machine& machine, const Budgets& budgets) {
  Index needed = 0;
  for (const Group& group : workload.groups.all()) needed += group.state_bytes();
  // These are the bytes of one rank. The ranks of a host share its memory and its disk.
  const Index on_device = machine.has_device_memory() ? budgets.gpu_bytes : 0;
  const Index on_host = budgets.host_bytes / machine.gpus_per_host;
  const Index on_disk = budgets.disk_bytes / machine.gpus_per_host;
  return needed - on_host - on_disk <= on_device;  // A sum of budgets could overflow.
}

/// Throws InvalidArgument if the engine could not run the workload by this plan, whatever memory it had.
inline void check_plan(const Workload& workload, const Plan& plan) {
  require(count(plan.tiles) == workload.tiles(), "the plan has ", plan.tiles.size(),
          " tiles, but the model has ", workload.tiles());
  const Index batch_size = workload.options.batch_size;
  require(plan.micro_batch >= 1 && plan.micro_batch <= batch_size,
          "the micro-batch must be from 1 to the batch size ", batch_size, ", not ", plan.micro_batch);
  check_streaming(workload.layouts, workload.streaming_options(plan));
  const Index micro_batches = workload.micro_batches(plan);
  require(plan.waves <= micro_batches, plan.waves, " waves need as many micro-batches, but a batch has ",
          micro_batches, "; use a smaller micro-batch");
  for (const TilePlan& tile : plan.tiles) {
    require(tile.save_level >= 0, "a save level cannot be ", tile.save_level);
    require(tile.activations != Tier::disk, "activations cannot lie on disk; use more waves instead");
    require(tile.resident_segments >= 0, "a tile cannot have ", tile.resident_segments, " resident segments");
  }
}

/// The name of the working memory that a plan has only because `TrainerOptions::idle_bytes` asks for it.
inline constexpr std::string_view reserve_name = "reserve";

/// The memory of a plan, as far as it has been counted.
struct PlanSizers : Sizers {
  Index working_bytes = 0;  ///< So much of the device's memory is working memory.
};

/// A `WeightSnapshot` has this rank's shard of every trained group, and in an exchange one of them twice.
inline Index snapshot_bytes(const Workload& workload) {
  Index total = 0;
  Index largest = 0;
  for (const Group& group : workload.groups.all()) {
    const Index bytes = group.trained() ? group.shard_size() * size_of(group.format.type) : 0;
    total += bytes;
    largest = std::max(largest, bytes);
  }
  return total + largest;
}

/// Counts the memory of the streamed passes, that of the optimizers, and the allowance for the runtime. None
/// of it depends on what layers save, so the search counts it once for many ways to save.
inline PlanSizers size_passes(const Workload& workload, const Machine& machine, const Plan& plan) {
  PlanSizers sizers;
  const PassBuffers buffers(static_cast<Sizers&>(sizers), workload.groups, workload.streaming_options(plan));
  sizers.working_bytes = buffers.working_bytes;
  for (std::size_t i = 0; i < buffers.optimizers.size(); ++i) {
    // An optimizer allocates its staging memory itself, so the passes' buffers do not include it.
    const OffloadOptions& offload = buffers.optimizers[i].offload;
    const StateFormat& format = workload.groups.optimizer_formats()[i];
    sizers.device.allocate<std::byte>("optimizer staging",
                                      staging_bytes<Space::device>(offload, format.moments, format.rounding));
    sizers.host.allocate<std::byte>("optimizer staging",
                                    staging_bytes<Space::host>(offload, format.moments, format.rounding));
  }
  sizers.host.allocate<std::byte>("generation", workload.generation_host_bytes);
  if (workload.options.keeps_snapshot)
    sizers.host.allocate<std::byte>("snapshot of the trained weights", snapshot_bytes(workload));
  if (!workload.options.borrowed_memory.empty()) return sizers;  // The lender's plan has the allowance.
  sizers.device.allocate<std::byte>("runtime", machine.gpu_runtime_bytes);
  sizers.host.allocate<std::byte>("runtime", machine.host_runtime_bytes);
  return sizers;
}

/// Returns what `ranks` ranks take together, if each makes these allocations.
inline std::vector<Allocation> for_all_ranks(std::vector<Allocation> allocations, int ranks) {
  for (Allocation& allocation : allocations) allocation.bytes *= ranks;
  return allocations;
}

/// Returns a forecast of the memory alone, with no time and no count of parameters. `sizers` is the result of
/// `size_passes` for this plan, to which the buffers of the step are added here.
inline Forecast forecast_memory(const Workload& workload, const Machine& machine, const Plan& plan,
                                const Profile& profile, PlanSizers sizers) {
  // 1. The step's buffers and the reserve complete the working memory. If that is borrowed, it costs nothing.
  const Index lasting_bytes = sizers.device.used_bytes() - sizers.working_bytes;
  const StepBuffers buffers(static_cast<Sizers&>(sizers), workload, plan, profile);
  const Index lacking_bytes = workload.options.idle_bytes - (sizers.device.used_bytes() - lasting_bytes);
  sizers.device.allocate<std::byte>(reserve_name, std::max<Index>(lacking_bytes, 0));
  const Index idle_bytes = sizers.device.used_bytes() - lasting_bytes;
  const Index borrowed_bytes = workload.options.borrowed_memory.size;
  const Index gpu_bytes = borrowed_bytes > 0 ? lasting_bytes : lasting_bytes + idle_bytes;
  if (!machine.has_device_memory()) {
    const char* const name = machine.is_gpu ? "the GPU's share" : "stand-in device";
    sizers.host.allocate<std::byte>(name, gpu_bytes);
  }

  // 2. Compare each tier with its budget.
  const Budgets budgets = budgets_on(machine, workload);
  const int ranks = machine.gpus_per_host;
  Forecast forecast{.plan = plan,
                    .gpu_bytes = gpu_bytes,
                    .host_bytes = ranks * sizers.host.used_bytes(),
                    .disk_bytes = ranks * sizers.disk.used_bytes(),
                    .gpu_budget = budgets.gpu_bytes,
                    .host_budget = budgets.host_bytes,
                    .disk_budget = budgets.disk_bytes,
                    .gpu_allocations = sizers.device.allocations(),
                    .host_allocations = for_all_ranks(sizers.host.allocations(), ranks),
                    .disk_allocations = for_all_ranks(sizers.disk.allocations(), ranks),
                    .flops_per_token = workload.flops_per_token,
                    .idle_bytes = idle_bytes};
  forecast.fits = forecast.gpu_bytes <= budgets.gpu_bytes && forecast.host_bytes <= budgets.host_bytes &&
                  forecast.disk_bytes <= budgets.disk_bytes &&
                  (borrowed_bytes == 0 || idle_bytes <= borrowed_bytes);
  return forecast;
}

/// Returns the bytes of a forecast's working memory that training does not use.
inline Index reserve_bytes(const Forecast& forecast) {
  const auto reserve = std::ranges::find(forecast.gpu_allocations, reserve_name, &Allocation::name);
  return reserve == forecast.gpu_allocations.end() ? 0 : reserve->bytes;
}

/// Returns the whole forecast of a plan, but for the `problem` of one that does not fit.
inline Forecast forecast_plan(const Workload& workload, const Machine& machine, const Plan& plan,
                              const Profile& profile) {
  Forecast forecast = forecast_memory(workload, machine, plan, profile, size_passes(workload, machine, plan));
  for (const Group& group : workload.groups.all()) {
    forecast.parameters += group.layout.parameters();
    if (workload.tower.contains(group.tile)) forecast.tower_parameters += group.layout.parameters();
    if (group.trained()) forecast.trainable_parameters += group.layout.parameters();
  }
  forecast.step_seconds = predict_step_seconds(workload, machine, plan, profile);
  return forecast;
}

}  // namespace megatrain::detail
