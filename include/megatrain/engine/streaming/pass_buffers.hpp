// The memory of the streamed passes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "megatrain/engine/streaming/gradient_kernels.hpp"
#include "megatrain/engine/streaming/routes.hpp"
#include "megatrain/memory/owned_buffers.hpp"
#include "megatrain/optim/offloaded_optimizer.hpp"

namespace megatrain::detail {

/// Every buffer of the streamed passes. The planner builds it on sizers and the engine on arenas, so what is
/// planned is what is allocated.
struct PassBuffers {
  /// Without clipping, gradients pass through this many host slots. Several let updates lag a little.
  static constexpr Index passing_slots = 4;

  /// Where one group lies.
  struct Home {
    Route route;
    TileStorage storage;
    View<std::byte> kept{};            // Its gradient, if the route keeps it.
    DeviceView<float> tensor_state{};  // A tensor optimizer's.
    DeviceView<float> sum{};           // Where layers add up its gradient. Zero between uses.
    DeviceView<std::byte> held{};      // Its lent weights, in place of a slot of the ring.

    /// By parameter.
    [[nodiscard]] std::vector<DeviceView<float>> tensor_states(const Group& group) const {
      std::vector<DeviceView<float>> states;
      Index at = 0;
      for (const Index size : group.tensor_states) {
        states.push_back(tensor_state.slice(at, size));
        at += round_up(size, Group::state_alignment);
      }
      return states;
    }
  };

  /// What the groups of one optimizer share.
  struct Rule {
    OffloadOptions offload;  // The optimizer allocates its own staging memory.
    std::vector<HostView<std::byte>> passing{};
    DeviceView<std::byte> state_slots{};  // For a tensor optimizer's fp32 state, where that is lent.
    std::vector<HostView<std::byte>> disk_state_slots{};
  };

  std::vector<Home> homes;
  std::vector<Rule> optimizers;
  DType gradient_type;
  Index table_number;  // The token table's place among the homes.

  DeviceView<std::byte> weight_slots, segment_slots;
  DeviceView<std::byte> held_table;  // Whole, for the tile that it is tied to.
  int segment_depth;  // Segments are smaller than tiles, and must bridge a layer's first stage.
  HostView<std::byte> selected_rows;
  std::vector<HostView<std::byte>> disk_weight_slots, disk_gradient_slots;

  DeviceView<float> exchanged;  // One segment's sums, while the ranks add them up.
  DeviceView<float> incoming;   // The sum of earlier waves.
  DeviceView<std::byte> outgoing;
  int outgoing_depth =
      1;  // The sum is the other buffer of the pair. Segments come in bursts, and get one more.
  DeviceView<float> norm_parts;
  DeviceView<double> squares;  // For each group, the step's squared norm up to and with it; last, the total.
  HostView<double> host_squares;
  DeviceView<std::byte> update_scratch;

  template <class Arenas>
  PassBuffers(Arenas& arenas, const Groups& groups, const StreamingOptions& options)
      : gradient_type(options.drains_each_wave() ? DType::fp32 : groups.type()),
        table_number(groups.table().number),
        segment_depth(options.ring_depth > 1 ? 2 * options.ring_depth : 1) {
    allocate_weights(arenas, groups, options);
    if (!groups.training()) return;
    allocate_sums(arenas.device, groups, options);
    allocate_gradients(arenas, groups, options);
    for (int rule = 0; rule < count(groups.optimizer_formats()); ++rule) {
      allocate_rule(arenas.host, groups, rule, options);
      allocate_state_slots(arenas, groups, rule, options);
    }
    allocate_tensor_states(arenas.device, groups);
  }

  [[nodiscard]] const Home& operator[](const Group& group) const {
    return homes[static_cast<std::size_t>(group.number)];
  }
  [[nodiscard]] const Home& table() const { return view_of(homes)[table_number]; }

 private:
  static Index rows_size(const Groups& groups, const StreamingOptions& options) {
    return round_up(options.table->most_rows * groups.table().layout.params()[0].shape[1], Layout::alignment);
  }

  [[nodiscard]] Index gradient_size(const Group& group, const Groups& groups,
                                    const StreamingOptions& options) const {
    return (*this)[group].route.compact_gradient ? rows_size(groups, options) : group.size();
  }

  static void raise(Index& largest, Index size, bool counts = true) {
    largest = std::max(largest, counts ? size : 0);
  }

  /// Returns `allocate(arena)` for that tier's arena.
  template <class Result, class Arenas, class Allocate>
  static Result in_tier(Arenas& arenas, Tier tier, Allocate allocate) {
    if (tier == Tier::host) return allocate(arenas.host);
    if (tier == Tier::disk) return allocate(arenas.disk);
    return allocate(arenas.device);
  }

  template <class Host>
  static std::vector<HostView<std::byte>> slots(Host& host, const char* name, Index number, Index bytes) {
    std::vector<HostView<std::byte>> all;
    for (Index i = 0; bytes > 0 && i < number; ++i)
      all.push_back(host.template allocate<std::byte>(name, bytes));
    return all;
  }

  template <class Arenas>
  void allocate_home(Arenas& arenas, const Group& group, const StreamingOptions& options) {
    const Route route(group, options);
    const StateFormat& format = group.format;
    require(!format.per_tensor() || !options.table || !group.is_table || !route.streamed(),
            "this optimizer updates whole tensors, so the token table must be placed on the device");
    homes.push_back({route, in_tier<TileStorage>(arenas, route.tier, [&](auto& arena) {
                       return TileStorage::allocate(arena, group.shard_size(), format.type, format.moments,
                                                    format.rounding);
                     })});
    homes.back().storage.frozen = !group.trained();
  }

  /// A slot of the weight ring takes the lent groups of a tile's segment 0, and behind them a tied table and
  /// its trained rows. Later segments have a ring of their own.
  template <class Arenas>
  void allocate_weights(Arenas& arenas, const Groups& groups, const StreamingOptions& options) {
    homes.reserve(groups.all().size());
    const Index bytes = size_of(groups.type());
    auto& device = arenas.device;
    Index slot = 0, segment_slot = 0, largest_on_disk = 0;
    for (Index tile = 0; tile < groups.tiles(); ++tile) {
      for (int segment = 0; segment < groups.segments(tile); ++segment) {
        Index sent = 0;
        const auto lend = [&](Index size, DeviceView<std::byte>& held) {
          if (options.holds) held = device.template allocate<std::byte>("held weights", size * bytes);
          if (!options.holds) sent += size;
        };
        for (const Group& group : groups.of(tile, segment)) {
          allocate_home(arenas, group, options);
          const Route& route = homes.back().route;
          if (route.binds_copy)
            lend(route.by_rows ? rows_size(groups, options) : group.size(), homes.back().held);
          raise(largest_on_disk, group.shard_size(), route.tier == Tier::disk);
        }
        if (segment == 0 && options.table && options.table->tied_to == tile) {
          for (const Group& tied : groups.of(0)) {
            if (!(*this)[tied].route.binds_copy) continue;
            if (tied.is_table) {
              lend(tied.size(), held_table);
            } else if (!options.holds) {  // Held rows are the same for both tiles.
              sent += tied.size();
            }
          }
        }
        raise(segment == 0 ? slot : segment_slot, sent);
      }
    }
    weight_slots = device.template allocate<std::byte>("weight ring", options.ring_depth * slot * bytes);
    segment_slots = device.template allocate<std::byte>("weight ring", segment_depth * segment_slot * bytes);
    selected_rows = arenas.host.template allocate<std::byte>(
        "table rows", table().route.by_rows
                          ? std::min(rows_size(groups, options), groups.table().shard_size()) * bytes
                          : 0);
    disk_weight_slots = slots(arenas.host, "disk ring", options.ring_depth, largest_on_disk * bytes);
  }

  /// Tiles take turns in one sum, unless the step holds them all. Two tiles add to a tied table's.
  template <class Device>
  void allocate_sums(Device& device, const Groups& groups, const StreamingOptions& options) {
    const auto has_own = [&](const Group& group) {
      return options.holds || (group.tile == 0 && options.table && options.table->tied_to);
    };
    Index largest = 0;
    for (const Group& group : groups.all())
      raise(largest, group.sum_offset + gradient_size(group, groups, options),
            group.trained() && !has_own(group));
    const auto shared = device.template allocate<float>("gradient sums", largest);
    Index segment = 0, largest_segment = 0;
    for (const Group& group : groups.all()) {
      if (&group == groups.of(group.tile, group.kind.segment).data()) segment = 0;
      if (!group.trained()) continue;
      const Index size = gradient_size(group, groups, options);
      raise(largest_segment, segment += size, (*this)[group].route.gradient != GradientPath::from_sum);
      view_of(homes)[group.number].sum = has_own(group)
                                             ? device.template allocate<float>("gradient sums", size)
                                             : shared.slice(group.sum_offset, size);
    }
    if (groups.ranks() > 1) exchanged = device.template allocate<float>("gradient sums", largest_segment);
  }

  template <class Arenas>
  void allocate_gradients(Arenas& arenas, const Groups& groups, const StreamingOptions& options) {
    auto& device = arenas.device;
    const Index bytes = size_of(gradient_type);
    std::vector<DeviceView<std::byte>> lent = options.gradient_memory;
    lent.resize(static_cast<std::size_t>(groups.tiles()));
    Index largest = 0, largest_streamed = 0, largest_outgoing = 0, largest_on_disk = 0;
    for (const Group& group : groups.all()) {
      if (!group.trained()) continue;
      Home& home = homes[static_cast<std::size_t>(group.number)];
      const Route& route = home.route;
      const Index size = std::min(home.sum.size, group.shard_size());
      const bool kept = route.gradient == GradientPath::retained;
      if (auto& own = view_of(lent)[group.tile]; kept && !route.streamed() && own.size >= size * bytes) {
        home.kept = own.first(size * bytes);
        own = own.slice(size * bytes, own.size - size * bytes);
      } else if (kept) {
        home.kept = in_tier<View<std::byte>>(arenas, route.tier, [&](auto& arena) {
          return arena.template allocate<std::byte>("gradients", size * bytes);
        });
      }
      raise(largest, home.sum.size);
      raise(largest_streamed, size, kept && route.streamed());
      raise(largest_outgoing, size, kept ? route.streamed() : route.gradient == GradientPath::transient);
      raise(largest_outgoing, group.size(), kept && route.binds_copy && group.format.per_tensor());
      raise(largest_on_disk, size, kept && route.tier == Tier::disk);
    }
    incoming = device.template allocate<float>("gradient transfers",
                                               options.drains_each_wave() ? largest_streamed : 0);
    if (!segment_slots.empty() && options.ring_depth > 1) outgoing_depth = 2;
    outgoing =
        device.template allocate<std::byte>("gradient transfers", outgoing_depth * largest_outgoing * bytes);
    norm_parts = device.template allocate<float>("gradient norm", ceil_div(largest, norm_block));
    squares = device.template allocate<double>("gradient norm", count(homes) + 1);
    host_squares = arenas.host.template allocate<double>("gradient norm", count(homes) + 1);
    disk_gradient_slots = slots(arenas.host, "disk ring", options.ring_depth, largest_on_disk * bytes);
  }

  /// The lanes' pieces are small enough for the largest group to occupy all lanes several times over.
  template <class Host>
  void allocate_rule(Host& host, const Groups& groups, int number, const StreamingOptions& options) {
    Index largest_shared = 0, largest_on_disk = 0, largest_passing = 0;
    for (const Group& group : groups.all()) {
      if (!group.trained() || group.kind.rule != number || group.format.per_tensor()) continue;
      const Route& route = (*this)[group].route;
      raise(largest_shared, group.shard_size(), route.tier == Tier::host && route.update != UpdateSite::host);
      raise(largest_on_disk, group.shard_size(), route.tier == Tier::disk);
      raise(largest_passing, group.shard_size(),
            route.streamed() && route.gradient == GradientPath::transient);
    }
    const auto piece = [](Index size, Index pieces, Index unit) {
      return round_up(ceil_div(size, pieces), unit);
    };
    OffloadOptions offload{.type = groups.type(), .threads = options.threads, .trace = options.trace};
    if (largest_shared > 0) {
      offload.device_lanes = 3;
      offload.device_piece = std::min(offload.device_piece, piece(largest_shared, 8, Layout::alignment));
    }
    if (largest_on_disk > 0) {
      offload.disk_lanes = 8;
      offload.disk_piece = std::min(offload.disk_piece, piece(largest_on_disk, 32, DiskArena::alignment / 2));
    }
    optimizers.push_back({offload, slots(host, "gradient transfers", passing_slots,
                                         largest_passing * size_of(gradient_type))});
  }

  template <class Arenas>
  void allocate_state_slots(Arenas& arenas, const Groups& groups, int number,
                            const StreamingOptions& options) {
    const StateFormat& format = view_of(groups.optimizer_formats())[number];
    Index largest = 0, largest_on_disk = 0;
    for (const Group& group : groups.all()) {
      if (!group.format.per_tensor() || group.kind.rule != number || format.moments == 0) continue;
      raise(largest, group.size(), (*this)[group].route.binds_copy);
      raise(largest_on_disk, group.shard_size(), (*this)[group].route.tier == Tier::disk);
    }
    optimizers.back().state_slots = arenas.device.template allocate<std::byte>(
        "state ring", options.ring_depth * largest * format.state_beside_weight());
    optimizers.back().disk_state_slots =
        slots(arenas.host, "disk ring", format.moments + 1, 4 * largest_on_disk);
  }

  template <class Device>
  void allocate_tensor_states(Device& device, const Groups& groups) {
    Index scratch = 0;
    for (const Group& group : groups.all()) {
      homes[static_cast<std::size_t>(group.number)].tensor_state =
          device.template allocate<float>("optimizer state", group.all_tensor_states);
      raise(scratch, group.update_scratch);
    }
    update_scratch = device.template allocate<std::byte>("scratch", scratch);
  }
};

}  // namespace megatrain::detail
