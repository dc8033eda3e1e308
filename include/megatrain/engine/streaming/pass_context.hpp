// What all parts of the streamed passes work with.
#pragma once

#include "megatrain/core/collective.hpp"
#include "megatrain/engine/streaming/pass_buffers.hpp"
#include "megatrain/pipeline/timeline.hpp"

namespace megatrain::detail {

/// References to the things that the binder, the drain, the updaters and the visits have in common.
/// `StreamedPasses` owns all of them but the backend, and they outlive whatever has a copy of this.
template <Backend B>
struct PassContext {
  B& backend;
  const AnyCollective<typename B::Stream>& collective;
  const StreamingOptions& options;
  const Groups& groups;
  const PassBuffers& buffers;
  const DiskArena& disk;
  ParameterStore& store;
  TimedPipeline<B>& pipeline;

  [[nodiscard]] const Route& route(const Group& group) const { return buffers.routes[group]; }
  /// This rank's shard of a group's weights and optimizer state.
  [[nodiscard]] const TileStorage& storage(const Group& group) const {
    return buffers.weights.storage[group];
  }
  [[nodiscard]] bool has_other_ranks() const { return collective.size() > 1; }
};

}  // namespace megatrain::detail
