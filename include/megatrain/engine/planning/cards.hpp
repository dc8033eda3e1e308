// GPUs by name, for planning where they are not.
#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "megatrain/engine/planning/machine.hpp"

namespace megatrain {

/// What a GPU's maker publishes: dense products that add in fp32, in TFLOP/s.
struct Card {
  std::string_view key;
  std::string_view name;
  int compute_capability;
  double gibibytes;  ///< That a program can use.
  double bf16_teraflops;
  double fp8_teraflops;  ///< 0 if it has none.
  double fp32_teraflops;
  double memory_gigabytes_per_second;
  int pcie_generation;
  double nvlink_gigabytes_per_second = 0;  ///< Each way. 0 if it has none.
  /// Each way at once, where its link to the host is not 16 lanes of PCIe.
  double link_gigabytes_per_second = 0;
  /// Where it is sold together with its host: the RAM that a program can use, and the cores.
  double host_gibibytes = 0;
  int host_cores = 0;
  bool shares_memory = false;  ///< It has no memory but the host's.
};

inline constexpr auto cards = std::to_array<Card>({
    // key, name, compute capability, GiB, TFLOP/s in bf16, fp8 and fp32, GB/s of memory, PCIe, GB/s of NVLink
    {"rtx3060", "RTX 3060 12GB", 86, 11.6, 25.5, 0, 12.7, 360, 4},
    {"rtx3090", "RTX 3090", 86, 23.5, 71, 0, 35.6, 936, 4, 56},
    {"rtx4090", "RTX 4090", 89, 23.5, 165.2, 330.3, 82.6, 1008, 4},
    {"rtx5070", "RTX 5070", 120, 11.5, 61.7, 123.5, 30.9, 672, 5},
    {"rtx5090", "RTX 5090", 120, 31.3, 209.5, 419, 104.8, 1792, 5},
    {"a6000", "RTX A6000", 86, 47.4, 154.8, 0, 38.7, 768, 4, 56},
    {"rtx-pro-6000", "RTX PRO 6000", 120, 94.9, 503.8, 1007.6, 125, 1792, 5},
    {"l40s", "L40S", 89, 44.4, 362, 733, 91.6, 864, 4},
    {"a100-40gb", "A100 40GB", 80, 39.3, 312, 0, 19.5, 1555, 4, 300},
    {"a100", "A100 80GB", 80, 79, 312, 0, 19.5, 2039, 4, 300},
    {"h100", "H100", 90, 79, 989, 1979, 67, 3350, 5, 450},
    {"h200", "H200", 90, 139.4, 989, 1979, 67, 4800, 5, 450},
    {"b200", "B200", 100, 178, 2250, 4500, 75, 7700, 5, 900},
    // It has only 8 lanes.
    {.key = "rtx4060ti",
     .name = "RTX 4060 Ti 16GB",
     .compute_capability = 89,
     .gibibytes = 15.6,
     .bf16_teraflops = 44.1,
     .fp8_teraflops = 88.3,
     .fp32_teraflops = 22.1,
     .memory_gigabytes_per_second = 288,
     .pcie_generation = 4,
     .link_gigabytes_per_second = 16},
    // NVLink-C2C carries 450 GB/s each way, but the two ways share the 384 GB/s of the host's memory.
    {.key = "gh200",
     .name = "GH200 96GB",
     .compute_capability = 90,
     .gibibytes = 94.5,
     .bf16_teraflops = 989,
     .fp8_teraflops = 1979,
     .fp32_teraflops = 67,
     .memory_gigabytes_per_second = 4000,
     .pcie_generation = 5,
     .nvlink_gigabytes_per_second = 450,
     .link_gigabytes_per_second = 192,
     .host_gibibytes = 440,
     .host_cores = 72},
    // Its maker gives only 1,000 TFLOP/s for sparse fp4, which is 8 times the rate of dense bf16. A copy in
    // each direction reads and writes the one memory, so each gets a quarter of its bandwidth.
    {.key = "dgx-spark",
     .name = "DGX Spark",
     .compute_capability = 121,
     .gibibytes = 115,
     .bf16_teraflops = 125,
     .fp8_teraflops = 250,
     .fp32_teraflops = 31,
     .memory_gigabytes_per_second = 273,
     .pcie_generation = 5,
     .link_gigabytes_per_second = 68,
     .host_gibibytes = 115,
     .host_cores = 20,
     .shares_memory = true},
});

inline const Card& card_named(std::string_view key) {
  for (const Card& card : cards) {
    if (card.key == key) return card;
  }
  throw InvalidArgument(detail::concat("no GPU is known as '", key, "'"));
}

/// The default `Machine` with that card, and so many threads. Each rate has the share of the published one
/// that an H100 holds. The H100 loses much of that to its power limit, so slower cards are granted more.
inline Machine machine_with(const Card& card, int threads) {
  const Card& h100 = card_named("h100");
  const double headroom = card.bf16_teraflops < h100.bf16_teraflops / 2 ? 1.2 : 1;
  Machine m{.name = std::string(card.name),
            .kernels = {.fused_attention = true,
                        .padded_attention = !detail::has_ragged_attention(card.compute_capability),
                        .widest_fused_head = detail::widest_fused_head(card.compute_capability)},
            .gpu_bytes = static_cast<Index>(card.gibibytes * 1024) * MiB};
  m.scale_tensor_cores(headroom * card.bf16_teraflops / h100.bf16_teraflops);
  if (card.fp8_teraflops == 0) m.fp8_flops = 0;
  m.fp32_flops *= card.fp32_teraflops / h100.fp32_teraflops;
  m.memory_bandwidth *= card.memory_gigabytes_per_second / h100.memory_gigabytes_per_second;
  if (card.pcie_generation < 5) m.link_bandwidth = m.busy_link_bandwidth = Machine::pcie4_bandwidth;
  if (card.link_gigabytes_per_second > 0) {
    constexpr double published_pcie5 = 64;
    m.link_bandwidth = Machine().link_bandwidth * card.link_gigabytes_per_second / published_pcie5;
    m.busy_link_bandwidth = Machine().busy_link_bandwidth * card.link_gigabytes_per_second / published_pcie5;
  }
  if (card.host_gibibytes > 0) m.host_bytes = static_cast<Index>(card.host_gibibytes * 1024) * MiB;
  m.shares_memory = card.shares_memory;
  m.host_updates = std::min(m.host_updates, Machine::updates_per_thread * threads);
  return m;
}

}  // namespace megatrain
