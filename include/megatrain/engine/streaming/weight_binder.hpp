// Lends the device one segment's weights at a time, through the weight rings, and takes changed ones home
// again.
#pragma once

#include <cstddef>
#include <span>
#include <unordered_set>
#include <utility>
#include <vector>

#include "megatrain/core/collective.hpp"
#include "megatrain/engine/streaming/pass_buffers.hpp"
#include "megatrain/pipeline/disk_ring.hpp"
#include "megatrain/pipeline/timeline.hpp"

namespace megatrain::detail {

/// This rank's part of some weights, and where each rank's goes in the whole.
struct Portion {
  View<std::byte> own{};  ///< It may have room to spare.
  const Shares* shares = nullptr;
};

/// For some groups of one segment: `send`, `bind`, work on the compute stream, perhaps `write_back`, then
/// `release`. Sending may run ahead, in the same order. Only the disk blocks the host.
/// Where the buffers hold all weights, each is uploaded once until `let_go`, and there is no ring.
template <Backend B>
class WeightBinder {
 public:
  WeightBinder(B& backend, TimedPipeline<B>& pipeline, const PassBuffers& buffers, const DiskArena& disk,
               int depth, const AnyCollective<typename B::Stream>& collective)
      : pipeline_(&pipeline),
        collective_(&collective),
        buffers_(&buffers),
        tiles_{{backend, buffers.weight_slots, depth}},
        segments_{{backend, buffers.segment_slots, buffers.segment_depth}},
        disk_(backend, disk, buffers.disk_weight_slots) {
    for (std::size_t i = 0; i < buffers.homes.size(); ++i)
      loans_.push_back({backend.make_event(), backend.make_event()});
  }

  /// The `tied` groups are those of the table's tile, and go along whole. That tile itself gets only the
  /// table's selected `rows`.
  void send(std::span<const Group> groups, Portion rows = {}, std::span<const Group> tied = {}) {
    Loan& first = loan(groups.front());
    Line& own = line(groups.front());
    DeviceView<std::byte> free;
    // The first group that is not on the device takes a slot, and the others go behind it.
    const auto lend = [&](const Group& group, Portion weights, DeviceView<std::byte> held) {
      loan(group).weights = weights.own;
      if (!(*buffers_)[group].route.binds_copy) return;
      const Index bytes = weights.shares->whole() * size_of(group.format.type);
      if (!held.empty()) return hold(group, weights, held.first(bytes), first);
      if (!std::exchange(first.has_slot, true)) free = own.ring.acquire(pipeline_->upload);
      upload(group, weights, free.first(bytes));
      free = free.slice(bytes, free.size - bytes);
    };
    for (const Group& group : groups) {
      const PassBuffers::Home& home = (*buffers_)[group];
      lend(group, home.route.by_rows ? rows : at_home(group), home.held);
    }
    for (const Group& group : tied)
      lend(group, at_home(group), group.is_table ? buffers_->held_table : (*buffers_)[group].held);
    if (!first.has_slot) return;
    own.ring.commit(pipeline_->upload);
    ++own.taken;
  }

  /// Whether another of the later segments can be sent.
  [[nodiscard]] bool has_room() const { return segments_.taken < buffers_->segment_depth; }

  void bind(std::span<const Group> groups) {
    Loan& first = loan(groups.front());
    if (first.has_slot || first.arriving) pipeline_->mark_upload_wait();
    if (first.has_slot) line(groups.front()).ring.wait(pipeline_->compute);
    if (std::exchange(first.arriving, false)) pipeline_->compute.wait(first.arrived);
  }

  [[nodiscard]] bool holds(const Group& group) const { return held_.contains((*buffers_)[group].held.data); }

  /// Between passes: the weights are about to change at home.
  void let_go() {
    if (!held_.empty()) pipeline_->order(pipeline_->compute, pipeline_->upload);
    held_.clear();
  }

  /// A bound group's weights, on the device.
  [[nodiscard]] View<std::byte> operator[](const Group& group) { return loan(group).weights; }

  /// Takes this rank's share home as the work now on the compute stream leaves it. Later work may still read
  /// it.
  void write_back(const Group& group) {
    const PassBuffers::Home& home = (*buffers_)[group];
    if (!home.route.binds_copy) return;
    auto& p = *pipeline_;
    p.order(p.compute, p.download);
    const auto own = share_of(loan(group).weights, group, group.shards);
    disk_.write(home.storage.weights, false, p.download, [&](View<std::byte> to) {
      p.queue_download("weights", group.tile, to.first(own.size), own);
    });
    p.download.record(loan(group).current);
    loan(group).written_back = line(group).downloading = true;
  }

  void release(std::span<const Group> groups) {
    if (!std::exchange(loan(groups.front()).has_slot, false)) return;
    auto& p = *pipeline_;
    Line& own = line(groups.front());
    --own.taken;
    if (!std::exchange(own.downloading, false)) return own.ring.release(p.compute);
    p.order(p.compute, p.download);  // Both have read the slot.
    own.ring.release(p.download);
  }

  /// What lies between the disk and the weight ring.
  DiskRing<B>& disk() { return disk_; }

 private:
  struct Loan {
    typename B::Event current, arrived;
    bool written_back = false;  // Since its last upload. The next one must wait for `current`.
    bool has_slot = false;      // For itself and those that were sent with it.
    bool arriving = false;      // The same, for weights that will be held.
    View<std::byte> weights{};
  };

  struct Line {
    Ring<B> ring;
    int taken = 0;
    bool downloading = false;
  };

  Loan& loan(const Group& group) { return loans_[static_cast<std::size_t>(group.number)]; }
  Line& line(const Group& group) { return group.kind.segment == 0 ? tiles_ : segments_; }

  [[nodiscard]] Portion at_home(const Group& group) const {
    return {(*buffers_)[group].storage.weights, &group.shards};
  }

  [[nodiscard]] View<std::byte> share_of(View<std::byte> all, const Group& group,
                                         const Shares& shares) const {
    const Index bytes = size_of(group.format.type);
    return all.slice(shares.begin(collective_->rank()) * bytes, shares.size(collective_->rank()) * bytes);
  }

  void hold(const Group& group, Portion weights, DeviceView<std::byte> memory, Loan& first) {
    if (held_.insert(memory.data).second) {
      upload(group, weights, memory);
      pipeline_->upload.record(first.arrived);
      first.arriving = true;
    }
    loan(group).weights = memory;
  }

  /// Each rank uploads its share, and gets the others' from their devices.
  void upload(const Group& group, Portion weights, DeviceView<std::byte> to) {
    auto& p = *pipeline_;
    Loan& own = loan(group);
    own.weights = to;
    if (std::exchange(own.written_back, false)) p.upload.wait(own.current);
    if (disk_.on_disk(weights.own)) p.mark_disk_wait();
    const auto share = share_of(to, group, *weights.shares);
    disk_.read(weights.own, p.upload, [&](View<std::byte> from) {
      p.queue_upload("weights", group.tile, share, from.first(share.size));
    });
    collective_->all_gather(p.upload, to, *weights.shares, size_of(group.format.type));
  }

  TimedPipeline<B>* pipeline_;
  const AnyCollective<typename B::Stream>* collective_;
  const PassBuffers* buffers_;
  Line tiles_, segments_;
  DiskRing<B> disk_;
  std::vector<Loan> loans_;
  std::unordered_set<const std::byte*> held_;  // The memory that has current weights.
};

}  // namespace megatrain::detail
