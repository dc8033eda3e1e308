// The memory of the streamed passes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "megatrain/engine/gradient_kernels.hpp"
#include "megatrain/engine/streaming_options.hpp"
#include "megatrain/memory/owned_buffers.hpp"
#include "megatrain/optim/offloaded_optimizer.hpp"

namespace megatrain::detail {

/// Every buffer of the streamed passes. The planner builds it on sizers and the engine on arenas, so what is
/// planned is what is allocated.
struct PassBuffers {
  /// Without clipping, gradients pass through this many host slots. Several let updates lag a little.
  static constexpr Index passing_slots = 4;

  std::vector<TileStorage> tiles;
  std::vector<View<std::byte>> kept;  // Each tile's gradient, in its tier. Empty if it only passes through.
  DType gradient_type;
  bool streams_rows;       // Tile 0 is a table on the host.
  bool compact_gradient;   // ... whose gradient has the selected rows alone.
  bool updates_from_sum;   // No gradient leaves the fp32 sum: a tensor optimizer reads it there.
  OffloadOptions offload;  // The optimizer allocates its own staging memory.

  DeviceView<std::byte> weight_slots;
  HostView<std::byte> selected_rows;
  std::vector<HostView<std::byte>> disk_weight_slots, disk_gradient_slots;
  DeviceView<float> sum, tied_sum;  // Where layers add up their gradients. Zero between uses.
  DeviceView<float> incoming;       // The sum of earlier waves.
  DeviceView<std::byte> outgoing;
  std::vector<HostView<std::byte>> passing;
  DeviceView<float> norm_parts;
  DeviceView<double> squares;  // For each tile, the step's squared norm up to and with it; last, the total.
  HostView<double> host_squares;
  std::vector<std::vector<DeviceView<float>>> tensor_states;  // A tensor optimizer's, by tile and parameter.
  DeviceView<std::byte> update_scratch;

  template <class Arenas>
  PassBuffers(Arenas& arenas, const std::vector<Layout>& layouts, const StateFormat& format,
              const StreamingOptions& options)
      : gradient_type(options.waves > 1 ? DType::fp32 : format.type),
        streams_rows(options.table && placement(options, 0).tier == Tier::host),
        compact_gradient(streams_rows && !options.table->tied_to),
        updates_from_sum(format.per_tensor() && options.clip == 0 && options.waves == 1),
        offload{
            .type = format.type, .threads = format.training ? options.threads : 1, .trace = options.trace} {
    const bool streams_table = options.table && placement(options, 0).tier != Tier::device;
    require(!format.per_tensor() || !streams_table,
            "this optimizer updates whole tensors, so the token table must be placed on the device");
    Index slot = 0, largest_shared = 0, largest_on_disk = 0;
    for (Index i = 0; i < count(layouts); ++i) {
      const Index size = layouts[static_cast<std::size_t>(i)].size();
      const Placement where = placement(options, i);
      const bool is_rows = i == 0 && streams_rows;
      tiles.push_back(in_tier<TileStorage>(arenas, where.tier, [&](auto& arena) {
        return TileStorage::allocate(arena, size, format.type, format.moments, format.rounding);
      }));
      const Index own = is_rows ? rows_size(layouts, options) : where.tier != Tier::device ? size : 0;
      slot = std::max(slot, own + (streams_table && options.table->tied_to == i ? layouts[0].size() : 0));
      if (where.tier == Tier::host && !is_rows && where.update != UpdateSite::host)
        largest_shared = std::max(largest_shared, size);
      if (where.tier == Tier::disk) largest_on_disk = std::max(largest_on_disk, size);
    }
    const Index bytes = size_of(format.type);
    weight_slots =
        arenas.device.template allocate<std::byte>("weight ring", options.ring_depth * slot * bytes);
    selected_rows = arenas.host.template allocate<std::byte>(
        "table rows", streams_rows ? rows_size(layouts, options) * bytes : 0);
    disk_weight_slots = disk_slots(arenas.host, largest_on_disk * bytes, options);
    kept.resize(layouts.size());
    if (!format.training) return;
    allocate_gradients(arenas, layouts, options);
    if (keeps_gradients(options))
      disk_gradient_slots = disk_slots(arenas.host, largest_on_disk * size_of(gradient_type), options);
    if (format.per_tensor()) {
      allocate_tensor_states(arenas.device, layouts, format);
    } else {
      choose_lanes(largest_shared, largest_on_disk);
    }
  }

  static Placement placement(const StreamingOptions& options, Index tile) {
    return options.placements.empty() ? Placement{} : options.placements[static_cast<std::size_t>(tile)];
  }

 private:
  static Index rows_size(const std::vector<Layout>& layouts, const StreamingOptions& options) {
    return round_up(options.table->most_rows * layouts[0].params()[0].shape[1], Layout::alignment);
  }

  static bool keeps_gradients(const StreamingOptions& options) {
    return options.clip > 0 || options.waves > 1;
  }

  /// Returns `allocate(arena)` for that tier's arena.
  template <class Result, class Arenas, class Allocate>
  static Result in_tier(Arenas& arenas, Tier tier, Allocate allocate) {
    if (tier == Tier::host) return allocate(arenas.host);
    if (tier == Tier::disk) return allocate(arenas.disk);
    return allocate(arenas.device);
  }

  template <class Host>
  static std::vector<HostView<std::byte>> disk_slots(Host& host, Index bytes,
                                                     const StreamingOptions& options) {
    std::vector<HostView<std::byte>> slots;
    for (int i = 0; bytes > 0 && i < options.ring_depth; ++i)
      slots.push_back(host.template allocate<std::byte>("disk ring", bytes));
    return slots;
  }

  /// Pieces are small enough for the largest tile to occupy all lanes several times over.
  void choose_lanes(Index largest_shared, Index largest_on_disk) {
    const auto piece = [](Index size, Index pieces, Index unit) {
      return round_up(ceil_div(size, pieces), unit);
    };
    if (largest_shared > 0) {
      offload.device_lanes = 3;
      offload.device_piece = std::min(offload.device_piece, piece(largest_shared, 8, Layout::alignment));
    }
    if (largest_on_disk > 0) {
      offload.disk_lanes = 8;
      offload.disk_piece = std::min(offload.disk_piece, piece(largest_on_disk, 32, DiskArena::alignment / 2));
    }
  }

  template <class Device>
  void allocate_tensor_states(Device& device, const std::vector<Layout>& layouts, const StateFormat& format) {
    Index scratch = 0;
    for (const Layout& layout : layouts) {
      auto& states = tensor_states.emplace_back();
      for (const Param& param : layout.params()) {
        states.push_back(device.template allocate<float>("optimizer state", format.state_size(param)));
        scratch = std::max(scratch, format.scratch_bytes(param));
      }
    }
    update_scratch = device.template allocate<std::byte>("scratch", scratch);
  }

  template <class Arenas>
  void allocate_gradients(Arenas& arenas, const std::vector<Layout>& layouts,
                          const StreamingOptions& options) {
    auto& device = arenas.device;
    auto& host = arenas.host;
    const bool tied = options.table && options.table->tied_to;
    const Index bytes = size_of(gradient_type);
    Index largest = 0, largest_summed = 0, largest_streamed = 0, largest_outgoing = 0, largest_passing = 0;
    for (std::size_t i = 0; i < layouts.size(); ++i) {
      const Index size = i == 0 && compact_gradient ? rows_size(layouts, options) : layouts[i].size();
      const bool streamed = tiles[i].tier != Tier::device;
      const bool keeps = keeps_gradients(options) || (i == 0 && streams_rows);
      kept[i] = in_tier<View<std::byte>>(arenas, tiles[i].tier, [&](auto& arena) {
        return arena.template allocate<std::byte>("gradients", keeps ? size * bytes : 0);
      });
      largest = std::max(largest, size);
      if (i > 0 || !tied) largest_summed = std::max(largest_summed, size);
      if (updates_from_sum) continue;
      if (streamed) largest_streamed = std::max(largest_streamed, size);
      if (streamed || !keeps) largest_outgoing = std::max(largest_outgoing, size);
      if (streamed && !keeps) largest_passing = std::max(largest_passing, size);
    }
    sum = device.template allocate<float>("gradient sums", largest_summed);
    tied_sum = device.template allocate<float>("gradient sums", tied ? layouts[0].size() : 0);
    incoming =
        device.template allocate<float>("gradient transfers", options.waves > 1 ? largest_streamed : 0);
    outgoing = device.template allocate<std::byte>("gradient transfers", largest_outgoing * bytes);
    for (Index i = 0; i < passing_slots; ++i) {
      passing.push_back(host.template allocate<std::byte>("gradient transfers", largest_passing * bytes));
    }
    norm_parts = device.template allocate<float>("gradient norm", ceil_div(largest, norm_block));
    squares = device.template allocate<double>("gradient norm", count(layouts) + 1);
    host_squares = host.template allocate<double>("gradient norm", count(layouts) + 1);
  }
};

}  // namespace megatrain::detail
