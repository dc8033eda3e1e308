// What a given plan costs, and whether it fits.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "megatrain/engine/planning/step_time.hpp"
#include "megatrain/engine/step/step_buffers.hpp"

namespace megatrain::detail {

inline Index budget(Index asked, Index free) { return asked > 0 ? asked : free; }

/// Whether the weights and the optimizer's state alone fit the GPU, the host and so many bytes of disk
/// together. If they do not, no plan does.
inline bool state_fits(const Workload& w, const Machine& m, Index disk_bytes) {
  Index bytes = 0;
  for (const Group& group : w.groups.all()) bytes += group.state_bytes();
  const Budgets& asked = w.options.budgets;
  return bytes - budget(asked.host_bytes, m.host_bytes) / m.gpus_per_host - disk_bytes / m.gpus_per_host <=
         (m.has_device_memory() ? budget(asked.gpu_bytes, m.gpu_bytes) : 0);
}

inline void check_plan(const Workload& w, const Plan& plan) {
  require(count(plan.tiles) == w.tiles(), "the plan has ", plan.tiles.size(), " tiles, but the model has ",
          w.tiles());
  require(plan.micro_batch >= 1 && plan.micro_batch <= w.options.batch_size,
          "the micro-batch must be from 1 to the "
          "batch size ",
          w.options.batch_size, ", not ", plan.micro_batch);
  check_streaming(w.layouts, w.streaming_options(plan));
  require(plan.waves <= w.micro_batches(plan), plan.waves,
          " waves need as many micro-batches, but a batch has ", w.micro_batches(plan),
          "; use a smaller micro-batch");
  for (const TilePlan& tile : plan.tiles) {
    require(tile.save_level >= 0, "a save level cannot be ", tile.save_level);
    require(tile.activations != Tier::disk, "activations cannot lie on disk; use more waves instead");
    require(tile.resident_segments >= 0, "a tile cannot have ", tile.resident_segments, " resident segments");
  }
}

/// Sizes the buffers with the very code that will allocate them. These do not depend on what layers save.
inline Sizers size_passes(const Workload& w, const Machine& m, const Plan& plan) {
  Sizers sizers;
  auto& [device, host, disk] = sizers;
  const PassBuffers passes(sizers, w.groups, w.streaming_options(plan));
  for (std::size_t i = 0; i < passes.optimizers.size(); ++i) {
    const OffloadOptions& offload = passes.optimizers[i].offload;
    const StateFormat& format = w.groups.optimizer_formats()[i];
    device.allocate<std::byte>("optimizer staging",
                               staging_bytes<Space::device>(offload, format.moments, format.rounding));
    host.allocate<std::byte>("optimizer staging",
                             staging_bytes<Space::host>(offload, format.moments, format.rounding));
  }
  device.allocate<std::byte>("runtime", m.gpu_runtime_bytes);
  host.allocate<std::byte>("runtime", m.host_runtime_bytes);
  return sizers;
}

/// What so many ranks take together.
inline std::vector<Allocation> times(std::vector<Allocation> allocations, int ranks) {
  for (Allocation& allocation : allocations) allocation.bytes *= ranks;
  return allocations;
}

/// Adds the step's buffers to those of the passes. It leaves the time and the problem open.
inline Forecast forecast_memory(const Workload& w, const Machine& m, const Plan& plan, const Profile& profile,
                                Sizers sizers) {
  auto& [device, host, disk] = sizers;
  const StepBuffers step(sizers, w, plan, profile);
  if (!m.has_device_memory())
    host.allocate<std::byte>(m.is_gpu ? "the GPU's share" : "stand-in device", device.used_bytes());

  Forecast f{.plan = plan,
             .gpu_bytes = device.used_bytes(),
             .host_bytes = m.gpus_per_host * host.used_bytes(),
             .disk_bytes = m.gpus_per_host * disk.used_bytes(),
             .gpu_budget = budget(w.options.budgets.gpu_bytes, m.gpu_bytes),
             .host_budget = budget(w.options.budgets.host_bytes, m.host_bytes),
             .disk_budget = budget(w.options.budgets.disk_bytes, m.disk_bytes),
             .gpu_allocations = device.allocations(),
             .host_allocations = times(host.allocations(), m.gpus_per_host),
             .disk_allocations = times(disk.allocations(), m.gpus_per_host),
             .flops_per_token = w.flops_per_token};
  f.fits = f.gpu_bytes <= f.gpu_budget && f.host_bytes <= f.host_budget && f.disk_bytes <= f.disk_budget;
  return f;
}

inline Forecast forecast(const Workload& w, const Machine& m, const Plan& plan, const Profile& profile) {
  Forecast f = forecast_memory(w, m, plan, profile, size_passes(w, m, plan));
  for (const Group& group : w.groups.all()) {
    f.parameters += group.layout.parameters();
    if (group.trained()) f.trainable_parameters += group.layout.parameters();
  }
  f.step_seconds = StepTime(w, m, plan, profile)();
  return f;
}

}  // namespace megatrain::detail
