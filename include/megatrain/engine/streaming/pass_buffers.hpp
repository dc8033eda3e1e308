// All memory of the streamed passes: that of the weights, that of the gradients, and that of each optimizer.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "megatrain/engine/streaming/gradient_buffers.hpp"
#include "megatrain/engine/streaming/weight_buffers.hpp"
#include "megatrain/memory/owned_buffers.hpp"
#include "megatrain/optim/offload_options.hpp"

namespace megatrain::detail {

/// The memory that all groups of one optimizer share.
struct OptimizerBuffers {
  /// Transient gradients wait for their updates in so many slots, which lets the updates lag a little.
  static constexpr Index transient_slot_count = 4;

  /// The lanes of an element-wise optimizer. It allocates their staging memory itself.
  OffloadOptions offload;
  std::vector<HostView<std::byte>> transient_slots{};

  /// The ring in which a tensor optimizer's fp32 state visits the device, and its slots towards the disk.
  DeviceView<std::byte> state_ring{};
  std::vector<HostView<std::byte>> disk_state_slots{};
};

/// The views of every buffer of the streamed passes. The engine builds this on arenas, which own the memory,
/// and the planner builds it on sizers, which only count. So what is planned is what is allocated, and a step
/// allocates nothing more.
struct PassBuffers {
  PerGroup<Route> routes;
  WeightBuffers weights;
  GradientBuffers gradients;
  std::vector<OptimizerBuffers> optimizers;  ///< One for each optimizer, or none if nothing is trained.
  /// The small state of a tensor optimizer, such as Adafactor's factors. It is always resident, and whole.
  PerGroup<DeviceView<float>> tensor_state;
  DeviceView<std::byte> update_scratch;  ///< The scratch memory of all tensor optimizers.
  Index working_bytes = 0;  ///< So much of the device's memory is neither weights nor optimizer state.

  template <class Arenas>
  PassBuffers(Arenas& arenas, const Groups& groups, const StreamingOptions& options)
      : routes(routes_of(groups, options)), weights(groups), gradients(groups), tensor_state(groups) {
    ArenaAllocator<Arenas> allocator(arenas, options.working_memory);
    allocate(allocator, groups, options);
    working_bytes = allocator.working_bytes();
  }

  /// A group's `tensor_state`, cut into one view for each of its tensors.
  [[nodiscard]] std::vector<DeviceView<float>> state_by_tensor(const Group& group) const {
    std::vector<DeviceView<float>> states;
    for (std::size_t i = 0; i < group.tensor_state_sizes.size(); ++i)
      states.push_back(tensor_state[group].slice(group.tensor_state_offsets[i], group.tensor_state_sizes[i]));
    return states;
  }

 private:
  void allocate(Allocator& allocator, const Groups& groups, const StreamingOptions& options) {
    weights.allocate(allocator, groups, routes, options);
    if (!groups.training()) return;
    gradients.allocate(allocator, groups, routes, options, !weights.segment_ring.empty());

    for (int optimizer = 0; optimizer < count(groups.optimizer_formats()); ++optimizer) {
      OptimizerBuffers& buffers = optimizers.emplace_back();
      buffers.offload = {.type = groups.type(), .threads = options.threads, .trace = options.trace};
      if (view_of(groups.optimizer_formats())[optimizer].per_tensor()) {
        allocate_state_ring(allocator, groups, optimizer, options.ring_depth, buffers);
      } else {
        allocate_element_updates(allocator, groups, optimizer, buffers);
      }
    }

    Index scratch_bytes = 0;
    for (const Group& group : groups.all()) {
      if (!group.format.per_tensor()) continue;
      tensor_state[group] = allocator.resident_state(group.tensor_state_total);
      scratch_bytes = std::max(scratch_bytes, group.update_scratch_bytes);
    }
    update_scratch = allocator.on_device("scratch", scratch_bytes);
  }

  /// Gives an element-wise optimizer the lanes that its groups need, and the slots for transient gradients.
  void allocate_element_updates(Allocator& allocator, const Groups& groups, int optimizer,
                                OptimizerBuffers& buffers) const {
    Index largest_through_device = 0;
    Index largest_on_disk = 0;
    Index largest_transient = 0;
    for (const Group& group : groups.all()) {
      if (!group.trained() || group.kind.rule != optimizer) continue;
      const Route& route = routes[group];
      const Index size = group.shard_size();
      if (route.tier == Tier::host && route.update != UpdateSite::host)
        largest_through_device = std::max(largest_through_device, size);
      if (route.tier == Tier::disk) largest_on_disk = std::max(largest_on_disk, size);
      if (route.streamed() && route.gradient == GradientPath::transient)
        largest_transient = std::max(largest_transient, size);
    }

    // The pieces are small enough for the largest group to occupy all lanes several times over.
    OffloadOptions& offload = buffers.offload;
    if (largest_through_device > 0) {
      const Index eighth = round_up(ceil_div(largest_through_device, 8), Layout::alignment);
      offload.device_lanes = 3;
      offload.device_piece = std::min(offload.device_piece, eighth);
    }
    if (largest_on_disk > 0) {
      constexpr Index bf16_per_disk_block = DiskArena::alignment / 2;
      const Index thirty_second = round_up(ceil_div(largest_on_disk, 32), bf16_per_disk_block);
      offload.disk_lanes = 8;
      offload.disk_piece = std::min(offload.disk_piece, thirty_second);
    }
    buffers.transient_slots =
        allocator.host_slots("gradient transfers", OptimizerBuffers::transient_slot_count,
                             largest_transient * size_of(gradients.type));
  }

  /// Only a tensor optimizer with fp32 moments, such as Muon, has state that travels with the weights.
  void allocate_state_ring(Allocator& allocator, const Groups& groups, int optimizer, int ring_depth,
                           OptimizerBuffers& buffers) const {
    const StateFormat& format = view_of(groups.optimizer_formats())[optimizer];
    if (format.moments == 0) return;
    Index largest_copied = 0;
    Index largest_on_disk = 0;
    for (const Group& group : groups.all()) {
      if (!group.trained() || group.kind.rule != optimizer) continue;
      if (routes[group].binds_copy) largest_copied = std::max(largest_copied, group.size());
      if (routes[group].tier == Tier::disk) largest_on_disk = std::max(largest_on_disk, group.shard_size());
    }
    buffers.state_ring =
        allocator.on_device("state ring", ring_depth * largest_copied * format.state_beside_weight());
    // Each moment has a slot, and the remainders of the master weights have one more.
    buffers.disk_state_slots =
        allocator.host_slots("disk ring", format.moments + 1, largest_on_disk * size_of(DType::fp32));
  }
};

}  // namespace megatrain::detail
