#include "training/workload/assumed_machine.hpp"

#include <algorithm>

#include "megatrain/engine/planning/cards.hpp"
#include "megatrain/engine/planning/cluster.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

megatrain::Cluster cluster_of(const Options& options, const megatrain::Card& card) {
  const bool nvlink = options.interconnect == "nvlink";
  if (nvlink && card.nvlink_gigabytes_per_second == 0)
    throw UsageError(text("the ", card.name, " has no NVLink; leave out --interconnect"));
  return {.gpus_per_host = static_cast<int>(options.gpus.value_or(1)),
          .hosts = static_cast<int>(options.machines.value_or(1)),
          .nvlink_bandwidth = nvlink ? card.nvlink_gigabytes_per_second * 1e9 : 0,
          .network_bandwidth = options.network * 1e9 / 8};
}

}  // namespace

megatrain::KernelChoices kernel_choices(const Options& options) {
  return {.fused_attention = !options.no_fused_attention,
          .deterministic = options.deterministic,
          .padded_attention = options.padded_attention};
}

int default_threads(const Options& options) {
  const int cores = options.gpu.empty() ? 0 : megatrain::card_named(options.gpu).host_cores;
  return cores > 0 ? cores : megatrain::available_threads();
}

megatrain::Machine assumed_machine(const Options& options, int threads, const std::filesystem::path& disk) {
  const bool named = !options.gpu.empty();
  const megatrain::Card& card = megatrain::card_named(named ? options.gpu : "h100");
  const megatrain::Cluster cluster = cluster_of(options, card);
  megatrain::Machine assumed = megatrain::machine_with(
      card, named || options.threads ? std::max(threads / cluster.gpus_per_host, 1) : 16);
  const megatrain::KernelChoices cards_own = assumed.kernels;
  assumed.kernels = kernel_choices(options);
  assumed.kernels.padded_attention |= cards_own.padded_attention;
  assumed.kernels.widest_fused_head = cards_own.widest_fused_head;
  if (!disk.empty()) assumed.disk_bytes = megatrain::free_disk_bytes(disk);
  return megatrain::machine_in(cluster, assumed);
}

megatrain::Machine among_assumed_ranks(const Options& options, megatrain::Machine own) {
  if (own.gpus > 1) return own;
  // Of the data-centre cards, the A100 has the slowest NVLink.
  const megatrain::Cluster cluster = cluster_of(options, megatrain::card_named("a100"));
  own.host_updates /= cluster.gpus_per_host;
  return megatrain::machine_in(cluster, own);
}

}  // namespace command
