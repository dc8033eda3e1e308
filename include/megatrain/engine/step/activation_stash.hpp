// Keeps the layers' saved activations from a wave's forward pass to its backward pass.
#pragma once

#include <cstddef>

#include "megatrain/engine/step/step_buffers.hpp"
#include "megatrain/pipeline/ring.hpp"
#include "megatrain/pipeline/timeline.hpp"

namespace megatrain::detail {

/// Gives a layer the device memory of one of its records (see `SavedRecords`). A record on the device is used
/// where it lies. A record on the host passes through a slot of a ring, in both directions:
///
///   forward    compute fills a slot    ->  the download stream copies it to the host, and frees the slot
///   backward   the upload stream fills a slot from the host  ->  compute reads it, and frees the slot
///
/// The host only queues this work. The ring's events make each stream wait for the other.
template <Backend B>
class ActivationStash {
 public:
  /// The pipeline and the buffers must outlive it.
  ActivationStash(B& backend, TimedPipeline<B>& pipeline, const StepBuffers& buffers)
      : pipeline_(&pipeline),
        buffers_(&buffers),
        ring_(backend, buffers.record_ring, buffers.record_ring_depth),
        downloaded_(backend.make_event()) {}

  /// Calls `fill(saved)`, which queues the work that fills the tile's record of that number.
  template <class Fill>
  void write(Index tile, Index number, Fill fill) {
    const View<std::byte> record = record_of(tile, number);
    if (records(tile).tier == Tier::device) {
      fill(as_saved(tile, {record.data, record.size}, /*filled=*/false));
      return;
    }
    TimedPipeline<B>& pipeline = *pipeline_;
    pipeline.mark_download_wait();  // The compute stream may have to wait for a download to free a slot.
    const DeviceView<std::byte> slot = ring_.acquire(pipeline.compute);
    pipeline.mark_work("forward", tile);
    fill(as_saved(tile, slot, /*filled=*/false));
    ring_.commit(pipeline.compute);

    pipeline.queue_download("activations", tile, record, ring_.wait(pipeline.download).first(record.size));
    ring_.release(pipeline.download);
    pipeline.download.record(downloaded_);
  }

  /// Calls `use(saved)`, which queues all work that reads the tile's record of that number.
  template <class Use>
  void read(Index tile, Index number, Use use) {
    const View<std::byte> record = record_of(tile, number);
    if (records(tile).tier == Tier::device) {
      use(as_saved(tile, {record.data, record.size}, /*filled=*/true));
      return;
    }
    if (!next_is_prefetched_) upload(tile, record);
    next_is_prefetched_ = false;

    TimedPipeline<B>& pipeline = *pipeline_;
    pipeline.mark_upload_wait();
    const DeviceView<std::byte> slot = ring_.wait(pipeline.compute);
    pipeline.mark_work("backward", tile);
    use(as_saved(tile, slot, /*filled=*/true));
    ring_.release(pipeline.compute);
  }

  /// Queues the upload of a tile's first record, which must be the next one to be read. Call it from within
  /// `read`. It does nothing if the ring has only the one slot, which that `read` may be using.
  void prefetch(Index tile) {
    next_is_prefetched_ = records(tile).tier == Tier::host && buffers_->record_ring_depth > 1;
    if (next_is_prefetched_) upload(tile, record_of(tile, 0));
  }

 private:
  void upload(Index tile, View<std::byte> record) {
    TimedPipeline<B>& pipeline = *pipeline_;
    pipeline.upload.wait(downloaded_);  // The last records of the forward pass may still be on their way.
    pipeline.queue_upload("activations", tile, ring_.acquire(pipeline.upload).first(record.size), record);
    ring_.commit(pipeline.upload);
  }

  [[nodiscard]] const SavedRecords& records(Index tile) const { return view_of(buffers_->saved)[tile]; }

  [[nodiscard]] View<std::byte> record_of(Index tile, Index number) const {
    const Index bytes = records(tile).record_bytes;
    return records(tile).memory.slice(number * bytes, bytes);
  }

  [[nodiscard]] Saved as_saved(Index tile, DeviceView<std::byte> memory, bool filled) const {
    return {.memory = Scratch(memory), .level = records(tile).level, .filled = filled};
  }

  TimedPipeline<B>* pipeline_;
  const StepBuffers* buffers_;
  Ring<B> ring_;
  typename B::Event downloaded_;  // It is recorded behind the latest record that went to the host.
  bool next_is_prefetched_ = false;
};

}  // namespace megatrain::detail
