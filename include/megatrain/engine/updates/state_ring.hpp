// Brings the fp32 state of a tensor optimizer to the device for one group's update, and takes it back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "megatrain/engine/streaming/pass_context.hpp"
#include "megatrain/pipeline/disk_ring.hpp"

namespace megatrain::detail {

/// An optimizer such as Muon keeps fp32 moments and an fp32 master for every weight. That state is stored
/// beside the weights, and passes through this ring: up on the upload stream, through the update on the
/// compute stream, and back on the download stream. A slot holds a group's moments, and then its masters'
/// remainders.
template <Backend B>
class StateRing {
 public:
  StateRing(const PassContext<B>& context, const OptimizerBuffers& buffers)
      : context_(context),
        ring_(context.backend, buffers.state_ring, context.options.ring_depth),
        disk_(context.backend, context.disk, buffers.disk_state_slots) {}

  /// Calls `use(state)` with the remainders and moments of the whole group on the device. That queues its
  /// work on the compute stream.
  ///
  /// The upload does not wait for the group's last download. A group is updated once a step, and the end of
  /// each step waits for the streams.
  template <class Use>
  void with_state(const Group& group, Use use) {
    if (!context_.route(group).binds_copy || group.format.moments == 0) {
      use(context_.storage(group));
      return;
    }
    const TileStorage state = upload(group);
    use(state);
    download(group, state);
  }

  /// When the streams are idle, blocks until all state has reached the disk.
  void flush_disk() { disk_.flush(); }

 private:
  /// One array of the state: the remainders, or one moment.
  struct StateArray {
    View<std::byte> stored;       // This rank's shard, in the group's storage.
    DeviceView<std::byte> whole;  // All shards, in the slot.
    DeviceView<std::byte> shard;  // This rank's shard, in the slot.
    Index element_bytes;
  };

  TileStorage upload(const Group& group) {
    auto& pipeline = context_.pipeline;
    const TileStorage state = lay_out(group, ring_.acquire(pipeline.upload));
    for (const StateArray& array : arrays_of(group, state)) {
      if (disk_.on_disk(array.stored)) pipeline.mark_disk_wait();
      disk_.read(array.stored, pipeline.upload, [&](View<std::byte> readable) {
        pipeline.queue_upload("state", group.tile, array.shard, readable.first(array.shard.size));
      });
      context_.collective.all_gather(pipeline.upload, array.whole, group.shards, array.element_bytes);
    }
    ring_.commit(pipeline.upload);
    pipeline.mark_upload_wait();
    ring_.wait(pipeline.compute);
    return state;
  }

  void download(const Group& group, const TileStorage& state) {
    auto& pipeline = context_.pipeline;
    pipeline.order(pipeline.compute, pipeline.download);
    for (const StateArray& array : arrays_of(group, state)) {
      disk_.write(array.stored, pipeline.download, [&](View<std::byte> destination) {
        pipeline.queue_download("state", group.tile, destination.first(array.shard.size), array.shard);
      });
    }
    ring_.release(pipeline.download);
  }

  /// The result has no weights, because those are bound in the weight ring.
  static TileStorage lay_out(const Group& group, DeviceView<std::byte> slot) {
    const Index moment_bytes = group.format.moments * group.size() * size_of(DType::fp32);
    const Index remainder_bytes = group.size() * group.format.state_beside_weight() - moment_bytes;
    return {.tier = Tier::device,
            .type = group.format.type,
            .remainders = slot.slice(moment_bytes, remainder_bytes).as<std::int16_t>(),
            .moments = slot.first(moment_bytes),
            .moment_count = group.format.moments};
  }

  [[nodiscard]] std::vector<StateArray> arrays_of(const Group& group, const TileStorage& in_slot) const {
    const TileStorage& stored = context_.storage(group);
    std::vector<StateArray> arrays;
    const auto add = [&](View<std::byte> in_storage, View<std::byte> on_device) {
      const DeviceView<std::byte> whole(on_device.data, on_device.size);
      const Index element_bytes = whole.size / group.size();
      const DeviceView<std::byte> shard =
          group.shards.times(element_bytes).of(whole, context_.collective.rank());
      arrays.push_back({in_storage, whole, shard, element_bytes});
    };
    if (!stored.remainders.empty())
      add(stored.remainders.as<std::byte>(), in_slot.remainders.as<std::byte>());
    const Index fp32_bytes = size_of(DType::fp32);
    for (int k = 0; k < stored.moment_count; ++k) {
      add(stored.moments.slice(k * stored.moment_stride() * fp32_bytes, group.shard_size() * fp32_bytes),
          in_slot.moments.slice(k * group.size() * fp32_bytes, group.size() * fp32_bytes));
    }
    return arrays;
  }

  PassContext<B> context_;
  Ring<B> ring_;
  DiskRing<B> disk_;
};

}  // namespace megatrain::detail
