// Brings the weights of one segment at a time to the device, and writes changed weights back.
#pragma once

#include <cstddef>
#include <span>
#include <utility>

#include "megatrain/engine/streaming/pass_context.hpp"
#include "megatrain/engine/streaming/table_rows.hpp"
#include "megatrain/pipeline/disk_ring.hpp"

namespace megatrain::detail {

/// Moves weights between their storage and the device. The groups of one segment go through four calls:
///
///   1. `upload` queues their copies on the upload stream, which first waits for a free slot of a ring.
///   2. `bind` makes the compute stream wait for those copies. Work on it may then use `weights(group)`.
///   3. `write_back`, if that work has changed a group, queues its download behind the work.
///   4. `release` frees the slot for a later upload, once that work and that download are done.
///
/// Uploads may run ahead of the other calls, as far as the ring has slots, but segments must be bound in the
/// order of their uploads. All these calls only queue work, and block the host only for a group on disk.
///
/// Two kinds of group take no slot. A resident group of a single rank is used where it lies. With
/// `StreamingOptions::holds`, every other group is uploaded once into a cache, and stays until `drop_cache`.
template <Backend B>
class WeightBinder {
 public:
  WeightBinder(const PassContext<B>& context, const TableRows& table_rows)
      : context_(context),
        buffers_(context.buffers.weights),
        table_rows_(table_rows),
        tile_ring_{{context.backend, buffers_.tile_ring, buffers_.tile_ring_depth}},
        segment_ring_{{context.backend, buffers_.segment_ring, buffers_.segment_ring_depth}},
        disk_(context.backend, context.disk, buffers_.disk_slots),
        states_(context.groups, [&] {
          return GroupState{.written_back = context.backend.make_event(),
                            .cache_filled = context.backend.make_event()};
        }) {}

  /// Queues the upload of some groups of one segment. Of a table that goes by rows, only the selected rows
  /// are uploaded. `tied_groups` are the groups of the table's tile, which a tied head binds too, and whole.
  void upload(std::span<const Group> groups, std::span<const Group> tied_groups = {}) {
    Upload call{.leader = states_[groups.front()], .ring = ring_of(groups.front())};
    for (const Group& group : groups) {
      const WeightShard source = context_.route(group).by_rows ? table_rows_.shard() : stored_shard(group);
      upload_group(call, group, source, {buffers_.cache[group], states_[group].is_cached});
    }
    for (const Group& group : tied_groups) {
      const Cache cache = group.is_table ? Cache{buffers_.tied_table_cache, tied_table_is_cached_}
                                         : Cache{buffers_.cache[group], states_[group].is_cached};
      upload_group(call, group, stored_shard(group), cache);
    }
    if (!call.leader.has_slot) return;
    call.ring.slots.commit(context_.pipeline.upload);
    ++call.ring.slots_in_use;
  }

  /// Whether the ring of the later segments has a slot for another upload.
  [[nodiscard]] bool has_free_segment_slot() const {
    return segment_ring_.slots_in_use < buffers_.segment_ring_depth;
  }

  /// Makes later work on the compute stream wait for the upload of these groups.
  void bind(std::span<const Group> groups) {
    auto& pipeline = context_.pipeline;
    GroupState& leader = states_[groups.front()];
    if (leader.has_slot || leader.fills_cache) pipeline.mark_upload_wait();
    if (leader.has_slot) ring_of(groups.front()).slots.wait(pipeline.compute);
    if (std::exchange(leader.fills_cache, false)) pipeline.compute.wait(leader.cache_filled);
  }

  /// Whether these groups have a slot in which all is encoded. Layers never read such a slot, so it may be
  /// released as soon as the expansion is queued.
  [[nodiscard]] bool slot_is_all_encoded(std::span<const Group> groups) const {
    const GroupState& leader = states_[groups.front()];
    return leader.has_slot && !leader.slot_has_plain_group;
  }

  /// The device memory that has a bound group's weights as they are stored, with the shards of all ranks.
  [[nodiscard]] View<std::byte> weights(const Group& group) const { return states_[group].on_device; }

  /// Queues the download of this rank's shard of a bound group into its storage. The download waits for the
  /// work that is now on the compute stream. Later work may still read the weights.
  void write_back(const Group& group) {
    if (!context_.route(group).binds_copy) return;
    auto& pipeline = context_.pipeline;
    GroupState& state = states_[group];
    const View<std::byte> shard = own_shard(state.on_device, group.shards);
    pipeline.order(pipeline.compute, pipeline.download);
    disk_.write(context_.storage(group).weights, pipeline.download, [&](View<std::byte> destination) {
      pipeline.queue_download("weights", group.tile, destination.first(shard.size), shard);
    });
    pipeline.download.record(state.written_back);
    state.is_being_written_back = true;
    ring_of(group).download_reads_slot = true;
  }

  /// Frees the slot of these groups, if they still have one, as of when the work that is now queued has read
  /// it.
  void release(std::span<const Group> groups) {
    if (!std::exchange(states_[groups.front()].has_slot, false)) return;
    auto& pipeline = context_.pipeline;
    WeightRing& ring = ring_of(groups.front());
    --ring.slots_in_use;
    if (std::exchange(ring.download_reads_slot, false)) {
      // Two streams read the slot, but a ring takes one event. So one of them waits for the other.
      pipeline.order(pipeline.compute, pipeline.download);
      ring.slots.release(pipeline.download);
    } else {
      ring.slots.release(pipeline.compute);
    }
  }

  [[nodiscard]] bool is_cached(const Group& group) const { return states_[group].is_cached; }

  /// Forgets the cached weights, because the stored ones are about to change. Call it between visits. The
  /// uploads that fill the cache again will wait for the work that is still reading it.
  void drop_cache() {
    if (!std::exchange(any_is_cached_, false)) return;
    context_.pipeline.order(context_.pipeline.compute, context_.pipeline.upload);
    for (GroupState& state : states_) state.is_cached = false;
    tied_table_is_cached_ = false;
  }

  /// The pinned slots through which weights on disk pass.
  DiskRing<B>& disk() { return disk_; }

 private:
  struct GroupState {
    View<std::byte> on_device{};  // Where the latest upload has put the weights, or where they are resident.
    bool is_cached = false;
    bool is_being_written_back = false;  // If so, the group's next upload must wait for `written_back`.
    typename B::Event written_back;

    // The first group of an upload is its leader, and has these members for all groups of that upload.
    bool has_slot = false;
    bool slot_has_plain_group = false;
    bool fills_cache = false;  // If so, `bind` must wait for `cache_filled`.
    typename B::Event cache_filled;
  };

  struct WeightRing {
    Ring<B> slots;
    int slots_in_use = 0;
    bool download_reads_slot = false;  // Whether a group in the bound slot is being written back.
  };

  /// The state of one call of `upload`.
  struct Upload {
    GroupState& leader;
    WeightRing& ring;
    DeviceView<std::byte> rest_of_slot{};
  };

  /// A group's place in the cache. Its memory is empty if weights are not cached.
  struct Cache {
    DeviceView<std::byte> memory;
    bool& is_filled;
  };

  WeightRing& ring_of(const Group& group) { return group.segment() == 0 ? tile_ring_ : segment_ring_; }

  [[nodiscard]] WeightShard stored_shard(const Group& group) const {
    return {context_.storage(group).weights, &group.shards};
  }

  /// This rank's bytes within those of all ranks.
  [[nodiscard]] View<std::byte> own_shard(View<std::byte> whole, const Shares& shards) const {
    const Index element_bytes = size_of(context_.groups.type());
    const int rank = context_.collective.rank();
    return whole.slice(shards.begin(rank) * element_bytes, shards.size(rank) * element_bytes);
  }

  /// Finds a group's place on the device, and queues the copy to it if one is needed.
  void upload_group(Upload& call, const Group& group, WeightShard source, Cache cache) {
    GroupState& state = states_[group];
    if (!context_.route(group).binds_copy) {
      state.on_device = source.memory;
      return;
    }

    const Index bytes = source.shards->whole() * size_of(group.format.type);
    if (!cache.memory.empty()) {
      const DeviceView<std::byte> place = cache.memory.first(bytes);
      state.on_device = place;
      if (std::exchange(cache.is_filled, true)) return;
      any_is_cached_ = true;
      queue_copy(group, source, place);
      context_.pipeline.upload.record(call.leader.cache_filled);
      call.leader.fills_cache = true;
      return;
    }

    // The first group that needs a slot acquires it, and the others go behind that group.
    if (!call.leader.has_slot) {
      call.rest_of_slot = call.ring.slots.acquire(context_.pipeline.upload);
      call.leader.has_slot = true;
      call.leader.slot_has_plain_group = false;
    }
    if (!group.encoded()) call.leader.slot_has_plain_group = true;
    const DeviceView<std::byte> place = call.rest_of_slot.first(bytes);
    call.rest_of_slot = call.rest_of_slot.slice(bytes, call.rest_of_slot.size - bytes);
    state.on_device = place;
    queue_copy(group, source, place);
  }

  /// Each rank uploads only its own shard, and then gathers the other shards from the other ranks' devices.
  void queue_copy(const Group& group, WeightShard source, DeviceView<std::byte> destination) {
    auto& pipeline = context_.pipeline;
    GroupState& state = states_[group];
    if (std::exchange(state.is_being_written_back, false)) pipeline.upload.wait(state.written_back);
    if (disk_.on_disk(source.memory)) pipeline.mark_disk_wait();
    const View<std::byte> shard = own_shard(destination, *source.shards);
    disk_.read(source.memory, pipeline.upload, [&](View<std::byte> readable) {
      pipeline.queue_upload("weights", group.tile, shard, readable.first(shard.size));
    });
    context_.collective.all_gather(pipeline.upload, destination, *source.shards, size_of(group.format.type));
  }

  PassContext<B> context_;
  const WeightBuffers& buffers_;
  const TableRows& table_rows_;
  WeightRing tile_ring_;
  WeightRing segment_ring_;
  DiskRing<B> disk_;
  PerGroup<GroupState> states_;
  bool tied_table_is_cached_ = false;
  bool any_is_cached_ = false;
};

}  // namespace megatrain::detail
