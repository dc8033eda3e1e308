// Streams the same weights through a ring again and again, as the steps of generation need them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "megatrain/engine/step/generation_buffers.hpp"
#include "megatrain/engine/streaming/pass_context.hpp"
#include "megatrain/pipeline/disk_ring.hpp"

namespace megatrain::detail {

/// Queues the copy of a whole group into `destination`, on the upload stream. Each rank uploads its own
/// shard, and gathers the others. The host waits here if the group lies on disk.
template <Backend B>
void upload_whole_group(const PassContext<B>& context, DiskRing<B>& disk, const Group& group,
                        DeviceView<std::byte> destination) {
  auto& upload = context.pipeline.upload;
  const Index element_bytes = size_of(group.format.type);
  const Shares bytes = group.shards.times(element_bytes);
  const DeviceView<std::byte> shard = bytes.of(destination, context.collective.rank());
  disk.read(context.storage(group).weights, upload,
            [&](View<std::byte> readable) { copy(upload, shard, readable.first(shard.size)); });
  context.collective.all_gather(upload, destination.first(bytes.whole()), group.shards, element_bytes);
}

/// Every pass needs the same segments in the same order, and no weight changes. So each slot that is released
/// is refilled at once, with the segments of the next pass if this one needs no more. The link then stays
/// busy while the device samples, and while the host waits for the tokens.
///
/// All ranks must make the same calls, since each upload ends in a gather.
template <Backend B>
class WeightCycle {
 public:
  using Segment = GenerationBuffers::Segment;

  /// `segments` are those that pass through this ring, in the order of their use. All but that list must
  /// outlive the cycle. With `reads_ahead`, it starts to read each group on disk one group early.
  WeightCycle(const PassContext<B>& context, DiskRing<B>& disk, std::vector<const Segment*> segments,
              DeviceView<std::byte> memory, int slots, bool reads_ahead)
      : context_(context),
        disk_(&disk),
        segments_(std::move(segments)),
        ring_(context.backend, memory, slots),
        slots_(segments_.empty() ? 0 : slots) {
    for (const Segment* segment : segments_) {
      for (const Group* group : segment->streamed) {
        if (reads_ahead && context.route(*group).tier == Tier::disk) on_disk_.push_back(group);
      }
    }
  }

  /// Makes the compute stream wait for a segment, and returns the slot in which its streamed groups lie end
  /// to end. The last segment must have been released.
  DeviceView<std::byte> bind(const Segment& segment) {
    if (segments_[next_to_bind_] != &segment) restart_at(segment);
    fill();
    next_to_bind_ = (next_to_bind_ + 1) % segments_.size();
    return ring_.wait(context_.pipeline.compute);
  }

  /// Refills the bound slot, behind the work that is now on the compute stream.
  void release() {
    ring_.release(context_.pipeline.compute);
    --filled_slots_;
    fill();
  }

 private:
  void fill() {
    for (; filled_slots_ < slots_; ++filled_slots_) {
      const Segment& segment =
          *segments_[(next_to_bind_ + static_cast<std::size_t>(filled_slots_)) % segments_.size()];
      const DeviceView<std::byte> slot = ring_.acquire(context_.pipeline.upload);
      Index offset = 0;
      for (const Group* group : segment.streamed) {
        upload_whole_group(context_, *disk_, *group, slot.slice(offset, copy_bytes(*group)));
        offset += copy_bytes(*group);
        read_ahead_of(*group);
      }
      ring_.commit(context_.pipeline.upload);
    }
  }

  void read_ahead_of(const Group& group) {
    if (context_.route(group).tier != Tier::disk || on_disk_.empty()) return;
    // A tied table comes twice in the list, so the search starts where the last one ended.
    while (on_disk_[next_on_disk_] != &group) next_on_disk_ = (next_on_disk_ + 1) % on_disk_.size();
    next_on_disk_ = (next_on_disk_ + 1) % on_disk_.size();
    disk_->prefetch(context_.storage(*on_disk_[next_on_disk_]).weights);
  }

  /// A layer goes through its segments once more, so what has been uploaded ahead is of no use.
  void restart_at(const Segment& segment) {
    for (; filled_slots_ > 0; --filled_slots_) {
      ring_.wait(context_.pipeline.compute);
      ring_.release(context_.pipeline.compute);
    }
    next_to_bind_ = static_cast<std::size_t>(std::ranges::find(segments_, &segment) - segments_.begin());
  }

  PassContext<B> context_;
  DiskRing<B>* disk_;
  std::vector<const Segment*> segments_;
  std::vector<const Group*> on_disk_;
  Ring<B> ring_;
  int slots_;
  int filled_slots_ = 0;  // So many slots have an upload queued, and have not been released.
  std::size_t next_to_bind_ = 0;
  std::size_t next_on_disk_ = 0;
};

}  // namespace megatrain::detail
