// Expands encoded groups on the device, into the plain weights that layers compute with.
#pragma once

#include <cstddef>
#include <span>

#include "megatrain/engine/streaming/pass_context.hpp"
#include "megatrain/engine/streaming/weight_binder.hpp"

namespace megatrain::detail {

/// Throws unless the layouts have brought a kernel for each of their encodings, for this type of stream.
template <class Stream>
void require_expansion_kernels(const Groups& groups) {
  for (const Group& group : groups.all()) {
    if (group.encoded()) group.expansion->require_kernel<Stream>(groups.type());
  }
}

/// An encoded group stays encoded wherever it lies or travels: in its storage, in a slot of a ring, and in
/// the cache. Only the segments that a layer is working on exist as plain weights, in
/// `WeightBuffers::expanded`. So no layer knows of encodings.
///
/// The kernels run on the compute stream. That orders them behind the layer that last read the buffer, and so
/// one buffer is enough. The cost is a sweep over the group each time that it is bound, unless the buffer
/// still has it. That is so, for example, for the last block of a model when the backward pass comes back to
/// it.
template <Backend B>
class WeightExpander {
 public:
  WeightExpander(const PassContext<B>& context, const WeightBinder<B>& binder)
      : context_(context), binder_(binder) {}

  /// Queues the expansion of the encoded groups of a bound segment. `groups` must be all of that segment's.
  void expand(std::span<const Group> groups) {
    const Group& last = groups.back();  // A segment's encoded groups are its last ones.
    if (!last.encoded()) return;

    // Each tile divides the buffer in its own way, so one tile's segments overwrite all of another's.
    if (contents_.tile != last.tile) contents_ = {.tile = last.tile};
    int& in_buffer = last.segment() == 0 ? contents_.first_segment : contents_.later_segment;
    if (in_buffer == last.segment()) return;
    in_buffer = last.segment();

    context_.pipeline.mark_work("expand", last.tile);
    for (const Group& group : groups) {
      if (!group.encoded()) continue;
      group.expansion->queue(context_.pipeline.compute, group.format.type, binder_.weights(group),
                             context_.buffers.weights.expanded[group]);
    }
  }

  /// The weights that a layer computes with, for a group of a segment that is bound and expanded.
  [[nodiscard]] View<std::byte> plain_weights(const Group& group) const {
    if (group.encoded()) return context_.buffers.weights.expanded[group];
    return binder_.weights(group);
  }

  /// Forgets what the buffer has. No step changes an encoded group, but whoever is handed the store may,
  /// and so may whoever borrows the buffer.
  void forget() { contents_ = {}; }

 private:
  static constexpr int none = -1;

  /// The numbers of the segments that the buffer has, and of their tile.
  struct Contents {
    Index tile = none;
    int first_segment = none;
    int later_segment = none;
  };

  PassContext<B> context_;
  const WeightBinder<B>& binder_;
  Contents contents_;
};

}  // namespace megatrain::detail
