// Lends the device one tile's weights at a time, through the weight ring, and takes changed ones home again.
#pragma once

#include <cstddef>
#include <vector>

#include "megatrain/engine/pass_buffers.hpp"
#include "megatrain/pipeline/disk_ring.hpp"
#include "megatrain/pipeline/timeline.hpp"

namespace megatrain::detail {

/// `bind`, work on the compute stream, perhaps `write_back`, then `release`. Only the disk blocks the host.
template <Backend B>
class WeightBinder {
 public:
  WeightBinder(B& backend, TimedPipeline<B>& pipeline, const PassBuffers& buffers, const DiskArena& disk,
               int depth)
      : pipeline_(&pipeline),
        buffers_(&buffers),
        ring_(backend, buffers.weight_slots, depth),
        disk_(backend, disk, buffers.disk_weight_slots) {
    for (std::size_t i = 0; i < buffers.tiles.size(); ++i) homes_.push_back({backend.make_event()});
  }

  /// `own` is the tile's weights where they lie, or the table's selected rows.
  void bind(Index tile, View<std::byte> own, bool with_table = false) {
    tile_ = tile;
    own_ = own;
    table_ = buffers_->tiles[0].weights;
    const bool sends_table = with_table && buffers_->tiles[0].tier != Tier::device;
    in_ring_ = streamed() || sends_table;
    if (!in_ring_) return;
    auto& p = *pipeline_;
    const auto slot = ring_.acquire(p.upload);
    if (home().written_back) p.upload.wait(home().current);
    home().written_back = false;
    const auto send = [&](View<std::byte>& weights, Index number, Index offset) {
      const auto to = slot.slice(offset, weights.size);
      if (disk_.on_disk(weights)) p.await_disk();
      disk_.read(weights, p.upload, [&](View<std::byte> from) { p.send("weights", number, to, from); });
      weights = to;
    };
    if (streamed()) send(own_, tile, 0);
    if (sends_table) send(table_, 0, streamed() ? own_.size : 0);
    ring_.commit(p.upload);
    p.await_upload();
    ring_.wait(p.compute);
  }

  /// The bound weights, on the device.
  [[nodiscard]] View<std::byte> own() const { return own_; }
  [[nodiscard]] View<std::byte> table() const { return table_; }

  /// Takes a whole tile home as the work now on the compute stream leaves it. Later work may still read it.
  void write_back() {
    if (!streamed()) return;
    auto& p = *pipeline_;
    p.order(p.compute, p.download);
    disk_.write(storage().weights, false, p.download,
                [&](View<std::byte> to) { p.fetch("weights", tile_, to, own_); });
    p.download.record(home().current);
    home().written_back = true;
  }

  void release() {
    if (!in_ring_) return;
    in_ring_ = false;
    auto& p = *pipeline_;
    if (!home().written_back) return ring_.release(p.compute);
    p.order(p.compute, p.download);  // Both have read the slot.
    ring_.release(p.download);
  }

  /// What lies between the disk and the weight ring.
  DiskRing<B>& disk() { return disk_; }

 private:
  struct Home {
    typename B::Event current;
    bool written_back = false;  // Since its last upload. The next one must wait for `current`.
  };

  Home& home() { return homes_[static_cast<std::size_t>(tile_)]; }
  [[nodiscard]] const TileStorage& storage() const {
    return buffers_->tiles[static_cast<std::size_t>(tile_)];
  }
  [[nodiscard]] bool streamed() const { return storage().tier != Tier::device; }

  TimedPipeline<B>* pipeline_;
  const PassBuffers* buffers_;
  Ring<B> ring_;
  DiskRing<B> disk_;
  std::vector<Home> homes_;
  Index tile_ = 0;
  View<std::byte> own_, table_;
  bool in_ring_ = false;
};

}  // namespace megatrain::detail
