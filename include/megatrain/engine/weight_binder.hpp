// Lends the device one tile's weights at a time, through the weight ring, and takes changed ones home again.
#pragma once

#include <cstddef>
#include <span>
#include <utility>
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
    for (std::size_t i = 0; i < buffers.homes.size(); ++i) loans_.push_back({backend.make_event()});
  }

  /// Some groups of one tile, and perhaps the whole `table`. A table's own tile gets only its selected
  /// `rows`.
  void bind(std::span<const Group> groups, View<std::byte> rows = {}, const Group* table = nullptr) {
    for (const Group& group : groups) {
      const PassBuffers::Home& home = (*buffers_)[group];
      lend(group, home.route.rows ? rows : home.storage.weights);
    }
    if (table != nullptr) lend(*table, (*buffers_)[*table].storage.weights);
    if (!in_ring_) return;
    ring_.commit(pipeline_->upload);
    pipeline_->await_upload();
    ring_.wait(pipeline_->compute);
  }

  /// A bound group's weights, on the device.
  [[nodiscard]] View<std::byte> operator[](const Group& group) { return loan(group).weights; }

  /// Takes a whole group home as the work now on the compute stream leaves it. Later work may still read it.
  void write_back(const Group& group) {
    const PassBuffers::Home& home = (*buffers_)[group];
    if (!home.route.streamed()) return;
    auto& p = *pipeline_;
    p.order(p.compute, p.download);
    disk_.write(home.storage.weights, false, p.download,
                [&](View<std::byte> to) { p.fetch("weights", group.tile, to, loan(group).weights); });
    p.download.record(loan(group).current);
    loan(group).written_back = downloading_ = true;
  }

  void release() {
    if (!std::exchange(in_ring_, false)) return;
    auto& p = *pipeline_;
    if (!std::exchange(downloading_, false)) return ring_.release(p.compute);
    p.order(p.compute, p.download);  // Both have read the slot.
    ring_.release(p.download);
  }

  /// What lies between the disk and the weight ring.
  DiskRing<B>& disk() { return disk_; }

 private:
  struct Loan {
    typename B::Event current;
    bool written_back = false;  // Since its last upload. The next one must wait for `current`.
    View<std::byte> weights{};
  };

  Loan& loan(const Group& group) { return loans_[static_cast<std::size_t>(group.number)]; }

  /// The first group that is not on the device takes a slot, and the others go behind it.
  void lend(const Group& group, View<std::byte> weights) {
    Loan& own = loan(group);
    own.weights = weights;
    if (!(*buffers_)[group].route.streamed()) return;
    auto& p = *pipeline_;
    if (!std::exchange(in_ring_, true)) free_ = ring_.acquire(p.upload);
    if (std::exchange(own.written_back, false)) p.upload.wait(own.current);
    own.weights = free_.first(weights.size);
    free_ = free_.slice(weights.size, free_.size - weights.size);
    if (disk_.on_disk(weights)) p.await_disk();
    disk_.read(weights, p.upload,
               [&](View<std::byte> from) { p.send("weights", group.tile, own.weights, from); });
  }

  TimedPipeline<B>* pipeline_;
  const PassBuffers* buffers_;
  Ring<B> ring_;
  DiskRing<B> disk_;
  std::vector<Loan> loans_;
  DeviceView<std::byte> free_;  // The rest of the slot.
  bool in_ring_ = false;
  bool downloading_ = false;
};

}  // namespace megatrain::detail
