// What the planner knows of a machine.
#pragma once

#include <algorithm>
#include <filesystem>
#include <string>

#include "megatrain/core/backend.hpp"
#include "megatrain/core/system.hpp"
#include "megatrain/memory/disk_arena.hpp"

namespace megatrain {

/// Rates are per second, and held over seconds. The defaults, for planning where there is no GPU, were
/// measured on an H100 with PCIe 5 and 16 cores.
struct Machine {
  static constexpr double pcie4_bandwidth = 20e9;
  /// What a GPU is taken to receive while all gather over PCIe, as a share of its link to the host.
  static constexpr double pcie_peer_share = 0.5;
  static constexpr double updates_per_thread = 0.25e9;
  /// A trainer of fewer parameters would gain less by measuring the machine than that takes.
  static constexpr Index least_measured_parameters = 16'000'000;

  std::string name = "H100";
  bool is_gpu = true;
  KernelChoices kernels{.fused_attention = true};
  Index gpu_bytes = 79 * GiB;
  Index host_bytes = 122 * GiB;
  Index disk_bytes = 0;  ///< The planner uses the disk only if this, or the budget, is above 0.
  std::string host_limited_by = "free RAM";
  /// Held besides the plan's buffers: the CUDA context, libraries' code and workspaces, stacks, file buffers.
  Index gpu_runtime_bytes = 1 * GiB;
  Index host_runtime_bytes = 2 * GiB;

  double bf16_flops = 715e12;
  double fp32_flops = 45e12;
  double attention_forward_flops = 480e12;
  double attention_backward_flops = 432e12;  ///< Counting four products, on long sequences.
  double memory_bandwidth = 2.7e12;
  double link_bandwidth = 39e9;       ///< Each way at once.
  double busy_link_bandwidth = 32e9;  ///< The same, while the host updates.
  double host_updates = 2.6e9;        ///< Parameters, while the link is busy.
  double disk_read_bandwidth = 1.9e9;
  double disk_write_bandwidth = 0.75e9;
  double launch_seconds = 3e-6;

  bool shares_memory = false;  ///< The GPU's memory is the host's.
  std::string why_tiled{};     ///< Why a GPU has no fused attention.
  double fp8_flops = 1.43e15;  ///< 0 if it has no such products.
  bool measured = false;       ///< By `measure_machine`.

  /// Each is a rank, with the rates and the `gpu_bytes` above. Those of one host share its memory and its
  /// disk.
  int gpus = 1;
  int gpus_per_host = 1;
  double peer_bandwidth = 0;  ///< What each receives while all gather. 0 means over PCIe.

  [[nodiscard]] double peer_rate() const {
    return peer_bandwidth > 0 ? peer_bandwidth : pcie_peer_share * link_bandwidth;
  }

  void scale_tensor_cores(double factor) {
    for (double* rate : {&bf16_flops, &fp8_flops, &attention_forward_flops, &attention_backward_flops})
      *rate *= factor;
  }

  /// If not, the host's budget covers the device's buffers too.
  [[nodiscard]] bool has_device_memory() const { return is_gpu && !shares_memory; }
};

namespace detail {

/// The host memory that a plan may count on. A limit of `ulimit` also counts what threads have yet to map and
/// will hardly use: their stacks, their heaps and the BLAS library's buffers. A run may have fewer threads
/// than there are cores, so at most a third is set aside for them.
inline HostMemory plannable_host_memory(int threads) {
  const Index for_threads = 768 * MiB + 192 * MiB * threads;
  HostMemory unmapped = unmapped_memory();
  unmapped.available -= std::min(for_threads, unmapped.available / 3);
  return std::ranges::min({host_memory(""), unmapped}, {}, &HostMemory::available);
}

}  // namespace detail

/// The machine as it is now. Another GPU's rates are an H100's, scaled by its generation and size: a guess.
/// So are the rates of the disk that holds the folder `disk`.
template <Backend B>
Machine describe_machine(const B& backend, const std::filesystem::path& disk = {}) {
  const DeviceInfo info = backend.info();
  const DeviceMemory device = backend.memory();
  const HostMemory host = detail::plannable_host_memory(available_threads());
  const double threads = available_threads();
  Machine m{.name = info.name,
            .is_gpu = info.is_gpu,
            .kernels = info.kernels,
            .gpu_bytes = device.free,
            .host_bytes = host.available - host.available / 50,  // The rest is for page tables and others.
            .disk_bytes = disk.empty() ? 0 : free_disk_bytes(disk),
            .host_limited_by = host.limited_by,
            .shares_memory = info.shares_memory,
            .why_tiled = info.why_tiled};
  if (!info.is_gpu) {
    // All rates grow alike, so that the number of cores changes no plan, and so no result.
    m.host_updates = 0.4e9 * threads;
    m.gpu_runtime_bytes = 0;
    m.host_runtime_bytes = 384 * MiB;  // Half of it goes to CUDA's libraries, if the program links them.
    m.bf16_flops = m.fp32_flops = m.fp8_flops = 30e9 * threads;
    m.memory_bandwidth = 2e9 * threads;
    m.link_bandwidth = m.busy_link_bandwidth = 2.5e9 * threads;
    m.disk_read_bandwidth = m.disk_write_bandwidth = 0.25e9 * threads;
    m.launch_seconds = 4e-5 / threads;
    return m;
  }
  if (!info.kernels.deterministic)
    m.host_updates = std::min(m.host_updates, Machine::updates_per_thread * threads);
  // The context exists already, and is part of the allowance.
  m.gpu_bytes += std::min(device.used, m.gpu_runtime_bytes / 2);
  if (m.shares_memory) m.gpu_bytes = m.host_bytes;  // CUDA's own figure takes the page cache for used.
  const bool data_centre = info.compute_capability / 10 == 9 || info.compute_capability / 10 == 10;
  const double size = info.multiprocessors / 132.0;
  m.scale_tensor_cores(size * (data_centre ? 1 : info.compute_capability == 80 ? 0.45 : 0.24));
  if (info.compute_capability < 89) m.fp8_flops = 0;
  m.fp32_flops *= size;
  m.memory_bandwidth *= size * (data_centre ? 1 : 0.45);
  if (info.compute_capability < 90) m.link_bandwidth = m.busy_link_bandwidth = Machine::pcie4_bandwidth;
  return m;
}

}  // namespace megatrain
