// Describes several GPUs and the links between them, so that a run on them can be planned elsewhere.
#pragma once

#include <algorithm>

#include "megatrain/engine/planning/machine.hpp"

namespace megatrain {

/// Some hosts, each with the same number of GPUs. The bandwidths are the published ones, in bytes a second in
/// each direction. This is one host with eight H100s on NVLink:
///
///   const Machine machine = machine_in({.gpus_per_host = 8, .nvlink_bandwidth = 450e9}, Machine{});
struct Cluster {
  /// A collective is assumed to reach this share of a published bandwidth.
  static constexpr double efficiency = 0.7;

  int gpus_per_host = 1;
  int hosts = 1;
  double nvlink_bandwidth = 0;        ///< Each GPU has this. With 0, the GPUs of a host talk over PCIe.
  double network_bandwidth = 12.5e9;  ///< Each host has this. The default is 100 Gbit/s.
};

/// Returns the machine that each rank of the cluster has. `machine` describes one GPU, and its `host_updates`
/// must be those of one rank's share of the cores.
inline Machine machine_in(const Cluster& cluster, Machine machine) {
  machine.gpus_per_host = cluster.gpus_per_host;
  machine.gpus = cluster.gpus_per_host * cluster.hosts;
  machine.peer_bandwidth = Cluster::efficiency * cluster.nvlink_bandwidth;
  // A collective goes round a ring of all ranks, so the slowest link of the ring sets its pace.
  if (cluster.hosts > 1)
    machine.peer_bandwidth = std::min(machine.peer_rate(), Cluster::efficiency * cluster.network_bandwidth);
  return machine;
}

}  // namespace megatrain
