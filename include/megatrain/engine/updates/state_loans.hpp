// Lends the device the fp32 state of a tensor optimizer's groups, one at a time, and takes it home again.
#pragma once

#include <cstddef>

#include "megatrain/engine/updates/updates.hpp"

namespace megatrain::detail {

template <Backend B>
class StateLoans {
 public:
  StateLoans(const PassParts<B>& parts, const DiskArena& disk, const PassBuffers::Rule& own)
      : parts_(parts),
        ring_(*parts.backend, own.state_slots, parts.options->ring_depth),
        disk_(*parts.backend, disk, own.disk_state_slots) {}

  /// Calls `use(storage)` with the whole group's remainders and moments on the device, to work on them on the
  /// compute stream. A step ends between two loans of a group, so the first has come home.
  template <class Use>
  void lend(const Group& group, Use use) {
    const PassBuffers::Home& home = (*parts_.buffers)[group];
    if (!home.route.binds_copy || group.format.moments == 0) return use(home.storage);
    auto& p = *parts_.pipeline;
    const DeviceView<std::byte> slot = ring_.acquire(p.upload);
    const Index moment_bytes = group.format.moments * group.size() * size_of(DType::fp32);
    const TileStorage loan{
        .tier = Tier::device,
        .type = home.storage.type,
        .remainders =
            slot.slice(moment_bytes, group.size() * group.format.state_beside_weight() - moment_bytes)
                .template as<std::int16_t>(),
        .moments = slot.first(moment_bytes),
        .moment_count = group.format.moments};

    for_each_array(group, loan, [&](View<std::byte> at_home, View<std::byte> all, View<std::byte> own) {
      if (disk_.on_disk(at_home)) p.mark_disk_wait();
      disk_.read(at_home, p.upload, [&](View<std::byte> from) {
        p.queue_upload("state", group.tile, own, from.first(own.size));
      });
      parts_.collective->all_gather(p.upload, {all.data, all.size}, group.shards, all.size / group.size());
    });
    ring_.commit(p.upload);
    p.mark_upload_wait();
    ring_.wait(p.compute);
    use(loan);
    p.order(p.compute, p.download);
    for_each_array(group, loan, [&](View<std::byte> at_home, View<std::byte>, View<std::byte> own) {
      disk_.write(at_home, false, p.download, [&](View<std::byte> to) {
        p.queue_download("state", group.tile, to.first(own.size), own);
      });
    });
    ring_.release(p.download);
  }

  /// Once the pipeline has drained: waits for the disk.
  void flush() { disk_.flush(); }

 private:
  /// Calls `f` with each array's home, its place in the loan, and this rank's share of that.
  template <class F>
  void for_each_array(const Group& group, const TileStorage& loan, F f) const {
    const TileStorage& home = (*parts_.buffers)[group].storage;
    const auto call = [&](View<std::byte> at_home, View<std::byte> all) {
      f(at_home, all, group.shards.times(all.size / group.size()).of(all, parts_.collective->rank()));
    };
    if (!home.remainders.empty()) call(home.remainders.as<std::byte>(), loan.remainders.as<std::byte>());
    for (int k = 0; k < home.moment_count; ++k) {
      call(home.moments.slice(4 * home.moment_stride() * k, 4 * group.shard_size()),
           loan.moments.slice(4 * group.size() * k, 4 * group.size()));
    }
  }

  PassParts<B> parts_;
  Ring<B> ring_;
  DiskRing<B> disk_;
};

}  // namespace megatrain::detail
