// Adds up the gradients of all ranks, so that each rank is left with the sum for its own shard.
#pragma once

#include <optional>
#include <vector>

#include "megatrain/engine/streaming/gradient_drain.hpp"

namespace megatrain::detail {

/// Runs the reduce-scatter of one segment's gradients while the next segment computes.
///
/// The next segment needs the sum, so the gradients are first moved to a second buffer. They are reduced
/// there on a stream of their own. Each gradient therefore goes on towards its update one segment late.
template <Backend B>
class GradientReducer {
 public:
  explicit GradientReducer(const PassContext<B>& context) : context_(context) {
    if (context.has_other_ranks()) stream_.emplace(context.backend.make_stream(StreamKind::transfer));
  }

  /// Moves a gradient off its sum, and queues its reduction into `shards`. All gradients that are started
  /// before the next `finish` must belong to one segment.
  void start(GroupGradient gradient, const Shares& shards) {
    auto& pipeline = context_.pipeline;
    const DeviceView<float> moved = context_.buffers.gradients.reduction.slice(used_, gradient.sum.size);
    used_ += moved.size;
    pipeline.mark_work("gradient", gradient.group->tile);
    copy(pipeline.compute, moved, gradient.sum);
    zero(pipeline.compute, gradient.sum);

    pipeline.order(pipeline.compute, *stream_);
    context_.collective.reduce_scatter(*stream_, moved, shards);

    gradient.sum = shards.of(moved, context_.collective.rank());
    gradient.whole_size = moved.size;
    started_.push_back(gradient);
  }

  /// Makes the compute stream wait for the reductions that were started, and calls `use(gradient)` with this
  /// rank's shard of each. From then on the compute stream may sum over the ranks itself.
  template <class Use>
  void finish(Use use) {
    if (started_.empty()) return;
    auto& pipeline = context_.pipeline;
    pipeline.mark_download_wait();
    pipeline.order(*stream_, pipeline.compute);
    for (const GroupGradient& gradient : started_) use(gradient);
    started_.clear();
    used_ = 0;
  }

 private:
  PassContext<B> context_;
  std::vector<GroupGradient> started_;
  Index used_ = 0;                            // The elements of the second buffer that those take.
  std::optional<typename B::Stream> stream_;  // A rank that is alone has none.
};

}  // namespace megatrain::detail
