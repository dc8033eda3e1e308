// The memory through which weights reach the layers while a model generates. It takes the place of the
// trainer's working memory, and the decoder's own buffers lie behind it.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "megatrain/engine/step/decoder_sizes.hpp"
#include "megatrain/engine/step/workload.hpp"

namespace megatrain::detail {

/// The groups of each segment of each tile, in the order of a forward pass.
inline std::vector<std::span<const Group>> segments_in_order(const Groups& groups) {
  std::vector<std::span<const Group>> segments;
  for (Index tile = 0; tile < groups.tiles(); ++tile) {
    for (int segment = 0; segment < groups.segments(tile); ++segment)
      segments.push_back(groups.of(tile, segment));
  }
  return segments;
}

/// The bytes that a copy of a group takes, where several lie end to end.
inline Index copy_bytes(const Group& group) {
  return round_up(group.stored_bytes(), Ledger<Space::device>::alignment);
}

/// Segments of one kind share a ring, and the memory into which they are expanded.
enum class SegmentKind : std::uint8_t {
  first,  ///< Segment 0 of a tile.
  later,  ///< The others, which are bound while their tile's first is.
  tower,  ///< Most passes leave the tower out, so it must not lie in the way of the weights that they need.
};

/// The views that `GenerationPasses` works with. The planner builds them on arenas that only count.
///
/// A layer finds each group in one of three places: where it is resident for training, in a copy that stays,
/// or in a slot of a ring. An encoded group is expanded from there.
struct GenerationBuffers {
  /// What a pass does for one segment.
  struct Segment {
    std::span<const Group> groups{};
    Stay stay = Stay::streamed;
    /// These groups are uploaded into one slot in every pass. A tied head's include those of the table's
    /// tile.
    std::vector<const Group*> streamed{};
    SegmentKind kind = SegmentKind::first;
  };

  /// They are in the order of `segments_in_order`. A decoder that takes no images has none of the tower.
  std::vector<Segment> segments;
  PerGroup<DeviceView<std::byte>> staying;  ///< The copy that stays, as it is stored. Other groups have none.
  PerGroup<DeviceView<std::byte>> expanded;      ///< Where each encoded group is expanded to.
  std::array<DeviceView<std::byte>, 3> rings{};  ///< There is one for each `SegmentKind`.
  /// A group that stays expanded is first uploaded as it is stored, which takes up to so many bytes. The
  /// decoder's memory serves for that, since nothing lies there yet.
  Index staging_bytes = 0;

  // These three are empty unless the token table stays on the host, which then looks the tokens up.
  HostView<std::byte> host_rows{};  ///< The table's row for each token of a pass.
  DeviceView<std::byte> rows{};     ///< The copy of those on the device.
  DeviceView<Token> row_numbers{};  ///< The numbers from 0 on.

  /// `routes` are those of the plan for training.
  template <class Arenas>
  GenerationBuffers(Arenas& arenas, const Workload& workload, const PerGroup<Route>& routes,
                    const GenerationPlan& plan)
      : staying(workload.groups), expanded(workload.groups) {
    // Each rank has only a shard of the table, and looks up other tokens than the others do.
    const Groups& groups = workload.groups;
    const bool by_rows =
        routes[groups.table()].by_rows && groups.ranks() == 1 && plan.segments.front() == Stay::streamed;
    list_segments(workload, routes, plan, by_rows);
    allocate_staying(arenas.device, routes);
    allocate_shared(arenas.device, plan);
    if (!by_rows) return;

    // The prefill of a pass has room for one whole sequence, and goes through the model beside a full batch.
    const Index tokens = DecoderSizes::of(plan.shape).pass_tokens();
    const Index bytes = tokens * workload.width() * size_of(groups.type());
    host_rows = arenas.host.template allocate<std::byte>("table rows", bytes);
    rows = arenas.device.template allocate<std::byte>("table rows", bytes);
    row_numbers = arenas.device.template allocate<Token>("table rows", tokens);
  }

  [[nodiscard]] DeviceView<std::byte> ring(SegmentKind kind) const {
    return rings.at(static_cast<std::size_t>(kind));
  }

  static int slots(SegmentKind kind, const GenerationPlan& plan) {
    return kind == SegmentKind::later ? plan.segment_slots : plan.ring_depth;
  }

  /// Whether a decoding step takes anything from the host or from other ranks.
  [[nodiscard]] bool streams() const {
    return !ring(SegmentKind::first).empty() || !ring(SegmentKind::later).empty() || !rows.empty();
  }

 private:
  void list_segments(const Workload& workload, const PerGroup<Route>& routes, const GenerationPlan& plan,
                     bool by_rows) {
    std::size_t number = 0;
    for (const std::span<const Group> groups : segments_in_order(workload.groups)) {
      Segment segment{.groups = groups, .stay = plan.segments.at(number++)};
      if (groups.front().segment() > 0) segment.kind = SegmentKind::later;
      if (workload.tower.contains(groups.front().tile)) segment.kind = SegmentKind::tower;
      if (segment.kind == SegmentKind::tower && !plan.shape.images) continue;
      for (const Group& group : groups) {
        if (segment.stay == Stay::streamed && routes[group].binds_copy && !(by_rows && group.is_table))
          segment.streamed.push_back(&group);
      }
      const bool is_head = groups.front().tile == workload.tiles() - 1 && groups.front().segment() == 0;
      if (is_head && workload.tied && plan.segments.front() == Stay::streamed) {
        for (const Group& group : workload.groups.of(0)) {
          if (routes[group].binds_copy) segment.streamed.push_back(&group);
        }
      }
      segments.push_back(std::move(segment));
    }
  }

  template <class Arena>
  void allocate_staying(Arena& device, const PerGroup<Route>& routes) {
    for (const Segment& segment : segments) {
      if (segment.stay == Stay::streamed) continue;
      for (const Group& group : segment.groups) {
        const Index bytes = routes[group].binds_copy ? copy_bytes(group) : 0;
        if (segment.stay == Stay::expanded && group.encoded()) {
          expanded[group] = device.template allocate<std::byte>("weights", group.expanded_bytes());
          staging_bytes = std::max(staging_bytes, bytes);
        } else {
          staying[group] = device.template allocate<std::byte>("weights", bytes);
        }
      }
    }
  }

  template <class Arena>
  void allocate_shared(Arena& device, const GenerationPlan& plan) {
    for (const SegmentKind kind : {SegmentKind::first, SegmentKind::later, SegmentKind::tower}) {
      Index slot_bytes = 0;
      Index expanded_bytes = 0;
      for (const Segment& segment : segments) {
        if (segment.kind != kind) continue;
        Index streamed = 0;
        for (const Group* group : segment.streamed) streamed += copy_bytes(*group);
        slot_bytes = std::max(slot_bytes, streamed);
        expanded_bytes = std::max(expanded_bytes, place_expanded(segment, phantom_memory<Space::device>()));
      }

      rings.at(static_cast<std::size_t>(kind)) =
          device.template allocate<std::byte>("weight ring", slots(kind, plan) * slot_bytes);
      const auto buffer = device.template allocate<std::byte>("expanded weights", expanded_bytes);
      for (const Segment& segment : segments) {
        if (segment.kind == kind) place_expanded(segment, buffer);
      }
    }
  }

  /// Places in `buffer` the groups of a segment that every pass expands, and returns the bytes that they
  /// take.
  Index place_expanded(const Segment& segment, DeviceView<std::byte> buffer) {
    if (segment.stay == Stay::expanded) return 0;
    Index bytes = 0;
    for (const Group& group : segment.groups) {
      expanded[group] = buffer.slice(bytes, group.expanded_bytes());
      bytes += group.expanded_bytes();
    }
    return bytes;
  }
};

}  // namespace megatrain::detail
