// Holds each layer's input, and the results that it saves, from the forward pass to the backward pass.
#pragma once

#include <cstddef>
#include <utility>

#include "megatrain/engine/step/step_buffers.hpp"
#include "megatrain/pipeline/timeline.hpp"

namespace megatrain::detail {

/// A record is one micro-batch's share of one tile, or a wave's if the layer has stages. One on the host
/// passes through a ring, both ways.
template <Backend B>
class ActivationStash {
 public:
  ActivationStash(B& backend, TimedPipeline<B>& pipeline, const StepBuffers& buffers)
      : pipeline_(&pipeline),
        buffers_(&buffers),
        ring_(backend, buffers.stash_slots, buffers.stash_depth),
        landed_(backend.make_event()) {}

  /// Calls `fill(saved)`, which queues the work that fills the record of the wave's micro-batch `part`.
  template <class Fill>
  void write(Index tile, Index part, Fill fill) {
    auto& p = *pipeline_;
    const View<std::byte> home = record(tile, part);
    if (stash(tile).tier == Tier::device) return fill(saved(tile, {home.data, home.size}, false));
    p.mark_download_wait();
    const auto slot = ring_.acquire(p.compute);
    p.mark_work("forward", tile);
    fill(saved(tile, slot, false));
    ring_.commit(p.compute);
    p.queue_download("activations", tile, home, ring_.wait(p.download).first(home.size));
    ring_.release(p.download);
    p.download.record(landed_);
  }

  /// Calls `use(saved)`, which queues the record's last use.
  template <class Use>
  void read(Index tile, Index part, Use use) {
    auto& p = *pipeline_;
    const View<std::byte> home = record(tile, part);
    if (stash(tile).tier == Tier::device) return use(saved(tile, {home.data, home.size}, true));
    if (!std::exchange(sent_ahead_, false)) send(tile, home);
    p.mark_upload_wait();
    const auto slot = ring_.wait(p.compute);
    p.mark_work("backward", tile);
    use(saved(tile, slot, true));
    ring_.release(p.compute);
  }

  /// Within `read`: starts the upload of a tile's first record, which must be the next to be read.
  void send_ahead(Index tile) {
    sent_ahead_ = stash(tile).tier == Tier::host && buffers_->stash_depth > 1;
    if (sent_ahead_) send(tile, record(tile, 0));
  }

 private:
  void send(Index tile, View<std::byte> home) {
    auto& p = *pipeline_;
    p.upload.wait(landed_);
    p.queue_upload("activations", tile, ring_.acquire(p.upload).first(home.size), home);
    ring_.commit(p.upload);
  }

  [[nodiscard]] const StepBuffers::Stash& stash(Index tile) const {
    return buffers_->stashes[static_cast<std::size_t>(tile)];
  }

  [[nodiscard]] View<std::byte> record(Index tile, Index part) const {
    return stash(tile).records.slice(part * stash(tile).record_bytes, stash(tile).record_bytes);
  }

  [[nodiscard]] Saved saved(Index tile, DeviceView<std::byte> memory, bool filled) const {
    return {.memory = Scratch(memory), .level = stash(tile).level, .filled = filled};
  }

  TimedPipeline<B>* pipeline_;
  const StepBuffers* buffers_;
  Ring<B> ring_;
  typename B::Event landed_;  // After the latest record that went to the host.
  bool sent_ahead_ = false;
};

}  // namespace megatrain::detail
