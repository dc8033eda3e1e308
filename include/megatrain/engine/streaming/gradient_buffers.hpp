// The memory of the gradients: the fp32 sums that layers add to, the buffers through which gradients leave
// them, and the sums of squares that give the global norm.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "megatrain/engine/streaming/gradient_kernels.hpp"
#include "megatrain/engine/streaming/weight_buffers.hpp"

namespace megatrain::detail {

/// The views that `GradientDrain` and `GradientReducer` work with. The arenas own the memory. A frozen
/// group's views are empty, and so are all views of a model in which nothing is trained.
struct GradientBuffers {
  DType type = DType::bf16;  ///< The type of a gradient that has left its sum.

  /// Where layers add up a group's gradient. A sum is all zeros whenever no gradient is in it.
  PerGroup<DeviceView<float>> sums;
  /// With several ranks, one segment's sums lie here while they are reduced.
  DeviceView<float> reduction{};
  /// This rank's shard of each retained gradient, in the tier of its group.
  PerGroup<View<std::byte>> retained;

  /// The ring through which gradients leave the device. One slot is enough for tiles, because the sum itself
  /// is the other half of the double buffer. Segments finish in bursts, and so get a second slot.
  DeviceView<std::byte> outgoing_ring{};
  int outgoing_ring_depth = 1;
  /// One slot in which the sum of the earlier waves comes back to the device, to be added to.
  DeviceView<float> incoming_ring{};
  std::vector<HostView<std::byte>> disk_slots{};  ///< Pinned memory through which gradients on disk pass.

  DeviceView<float> block_squares{};  ///< The sum of the squares in each block of one gradient.
  /// Entry n is the squared norm of all gradients that the step has finished up to and including group n's.
  /// One more entry at the end is the running total.
  DeviceView<double> squared_norms{};
  HostView<double> host_squared_norms{};

  explicit GradientBuffers(const Groups& groups) : sums(groups), retained(groups) {}

  void allocate(Allocator& allocator, const Groups& groups, const PerGroup<Route>& routes,
                const StreamingOptions& options, bool streams_segments) {
    type = options.gradient_type(groups.type());
    if (streams_segments && options.ring_depth > 1) outgoing_ring_depth = 2;
    allocate_sums(allocator, groups, routes, options);
    allocate_reduction(allocator, groups, routes);
    allocate_retained(allocator, groups, routes, options);
    allocate_transfers(allocator, groups, routes, options);
  }

 private:
  /// The elements of a group's gradient that this rank has once it has left the sum.
  [[nodiscard]] Index shard_size(const Group& group) const {
    return std::min(sums[group].size, group.shard_size());
  }

  /// Tiles normally take turns in one sum. A group needs a sum of its own if its gradient stays on the device
  /// for all waves, or if it lies in a tied table's tile, to which both the head and the embedding add.
  void allocate_sums(Allocator& allocator, const Groups& groups, const PerGroup<Route>& routes,
                     const StreamingOptions& options) {
    const bool tied = options.table && options.table->tied_to;
    const auto has_own_sum = [&](const Group& group) { return options.holds || (tied && group.tile == 0); };
    const auto sum_size = [&](const Group& group) {
      return routes[group].compact_gradient ? selected_rows_size(groups, *options.table) : group.size();
    };

    Index shared_size = 0;
    for (const Group& group : groups.all()) {
      if (group.trained() && !has_own_sum(group))
        shared_size = std::max(shared_size, group.sum_offset + sum_size(group));
    }
    const DeviceView<float> shared = allocator.on_device<float>("gradient sums", shared_size);

    for (const Group& group : groups.all()) {
      if (!group.trained()) continue;
      sums[group] = has_own_sum(group) ? allocator.on_device<float>("gradient sums", sum_size(group))
                                       : shared.slice(group.sum_offset, sum_size(group));
    }
  }

  /// A gradient that is used in its sum is reduced there too, so it needs no room here.
  void allocate_reduction(Allocator& allocator, const Groups& groups, const PerGroup<Route>& routes) {
    if (groups.ranks() == 1) return;
    Index largest = 0;
    for (Index tile = 0; tile < groups.tiles(); ++tile) {
      for (int segment = 0; segment < groups.segments(tile); ++segment) {
        Index size = 0;
        for (const Group& group : groups.of(tile, segment)) {
          size += sums[group].size;
          if (group.trained() && routes[group].gradient != GradientPath::from_sum)
            largest = std::max(largest, size);
        }
      }
    }
    reduction = allocator.on_device<float>("gradient sums", largest);
  }

  /// A resident group takes the memory that the caller offers for its tile, as far as that reaches.
  void allocate_retained(Allocator& allocator, const Groups& groups, const PerGroup<Route>& routes,
                         const StreamingOptions& options) {
    for (Index tile = 0; tile < groups.tiles(); ++tile) {
      DeviceView<std::byte> offered;
      if (tile < count(options.gradient_memory)) offered = view_of(options.gradient_memory)[tile];
      for (const Group& group : groups.of(tile)) {
        const Route& route = routes[group];
        if (route.gradient != GradientPath::retained) continue;
        const Index bytes = shard_size(group) * size_of(type);
        if (!route.streamed() && bytes <= offered.size) {
          retained[group] = offered.first(bytes);
          offered = offered.slice(bytes, offered.size - bytes);
        } else {
          retained[group] = allocator.in_tier(route.tier, "gradients", bytes);
        }
      }
    }
  }

  /// Sizes each buffer for the largest gradient that passes through it.
  void allocate_transfers(Allocator& allocator, const Groups& groups, const PerGroup<Route>& routes,
                          const StreamingOptions& options) {
    Index largest_sum = 0;
    Index incoming_size = 0;
    Index outgoing_size = 0;
    Index disk_size = 0;
    for (const Group& group : groups.all()) {
      const Route& route = routes[group];
      const Index size = shard_size(group);
      largest_sum = std::max(largest_sum, sums[group].size);
      if (route.gradient == GradientPath::transient) outgoing_size = std::max(outgoing_size, size);
      if (route.gradient != GradientPath::retained) continue;
      if (route.streamed()) outgoing_size = std::max(outgoing_size, size);
      if (route.streamed() && options.drains_each_wave()) incoming_size = std::max(incoming_size, size);
      if (route.tier == Tier::disk) disk_size = std::max(disk_size, size);
      // A tensor optimizer gets the retained gradient back through the outgoing ring, with all its shards.
      if (route.binds_copy && group.format.per_tensor())
        outgoing_size = std::max(outgoing_size, group.size());
    }

    const Index norms = count(groups.all()) + 1;
    incoming_ring = allocator.on_device<float>("gradient transfers", incoming_size);
    outgoing_ring =
        allocator.on_device("gradient transfers", outgoing_ring_depth * outgoing_size * size_of(type));
    block_squares = allocator.on_device<float>("gradient norm", ceil_div(largest_sum, norm_block));
    squared_norms = allocator.on_device<double>("gradient norm", norms);
    host_squared_norms = allocator.on_host<double>("gradient norm", norms);
    disk_slots = allocator.host_slots("disk ring", options.ring_depth, disk_size * size_of(type));
  }
};

}  // namespace megatrain::detail
