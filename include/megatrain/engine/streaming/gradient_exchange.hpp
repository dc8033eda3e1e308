// Adds up the ranks' gradients, so that each rank is left with the sum of its own share.
#pragma once

#include <optional>
#include <vector>

#include "megatrain/core/collective.hpp"
#include "megatrain/engine/streaming/gradient_drain.hpp"

namespace megatrain::detail {

/// A segment's sums move to a second buffer, and are reduced there on a stream of their own while the next
/// segment computes. So each gradient goes on its way one segment late.
template <Backend B>
class GradientExchange {
 public:
  GradientExchange(B& backend, TimedPipeline<B>& pipeline, const PassBuffers& buffers,
                   const AnyCollective<typename B::Stream>& collective)
      : pipeline_(&pipeline), memory_(buffers.exchanged), collective_(&collective) {
    if (collective.size() > 1) stream_.emplace(backend.make_stream(StreamKind::transfer));
  }

  /// Takes a gradient off its sum. Those that are started before the next `finish` are of one segment.
  void start(Finished gradient, const Shares& shares) {
    auto& p = *pipeline_;
    const DeviceView<float> all = memory_.slice(used_, gradient.sum.size);
    used_ += all.size;
    p.mark_work("gradient", gradient.group->tile);
    copy(p.compute, all, gradient.sum);
    zero(p.compute, gradient.sum);
    p.order(p.compute, stream());
    collective_->reduce_scatter(stream(), all, shares);
    gradient.sum = shares.of(all, collective_->rank());
    gradient.share_of = all.size;
    started_.push_back(gradient);
  }

  /// Calls `use(gradient)` with this rank's share of each that was started. Later work on the compute stream
  /// sees them, and may sum over the ranks itself.
  template <class Use>
  void finish(Use use) {
    if (started_.empty()) return;
    pipeline_->mark_download_wait();
    pipeline_->order(stream(), pipeline_->compute);
    for (const Finished& gradient : started_) use(gradient);
    started_.clear();
    used_ = 0;
  }

 private:
  typename B::Stream& stream() { return *stream_; }  // NOLINT(bugprone-unchecked-optional-access)

  TimedPipeline<B>* pipeline_;
  DeviceView<float> memory_;
  const AnyCollective<typename B::Stream>* collective_;
  std::vector<Finished> started_;
  Index used_ = 0;
  std::optional<typename B::Stream> stream_;  // A rank that is alone needs none.
};

}  // namespace megatrain::detail
