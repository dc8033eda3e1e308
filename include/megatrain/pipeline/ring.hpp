// A ring of device buffers, which one stream fills while another uses them. Two slots make a double buffer.
#pragma once

#include <cstddef>
#include <vector>

#include "megatrain/core/backend.hpp"

namespace megatrain {

/// Hands slots of device memory from a producer stream to a consumer stream, in order. Events make the two
/// streams wait for each other, so no call blocks the host. The caller owns the memory.
///
///   copy(upload, ring.acquire(upload), data);   // `upload` waits until the slot is free.
///   ring.commit(upload);
///   launch_kernel(compute, ring.wait(compute));  // `compute` waits until the slot is full.
///   ring.release(compute);
///
/// The producer runs ahead of the consumer by up to `depth` slots, even if the host queues their work in
/// turn.
template <Backend B, class T = std::byte>
class Ring {
 public:
  using Stream = typename B::Stream;

  /// Cuts `memory` into `depth` equal slots.
  Ring(B& backend, DeviceView<T> memory, int depth = 2) : memory_(memory), depth_(depth) {
    detail::require(depth >= 1 && memory.size % depth == 0, "a ring cannot cut ", memory.size,
                    " elements into ", depth, " slots");
    for (int i = 0; i < depth; ++i) events_.push_back({backend.make_event(), backend.make_event()});
  }

  /// Returns the next slot to fill. Later work on `producer` waits until its last contents are released.
  DeviceView<T> acquire(Stream& producer) {
    detail::require(acquired_ - released_ < depth_, "ring: all ", depth_,
                    " slots are in use; release one first");
    producer.wait(events(acquired_).emptied);
    return slot(acquired_++);
  }

  /// Says that the oldest acquired slot is full once the work that is now on `producer` is done.
  void commit(Stream& producer) {
    detail::require(committed_ < acquired_, "ring: commit without acquire");
    producer.record(events(committed_++).filled);
  }

  /// Returns the next committed slot. Later work on `consumer` waits until it is full.
  DeviceView<T> wait(Stream& consumer) {
    detail::require(awaited_ < committed_, "ring: wait without commit");
    consumer.wait(events(awaited_).filled);
    return slot(awaited_++);
  }

  /// Says that the oldest awaited slot is free once the work that is now on `consumer` is done.
  void release(Stream& consumer) {
    detail::require(released_ < awaited_, "ring: release without wait");
    consumer.record(events(released_++).emptied);
  }

 private:
  struct SlotEvents {
    typename B::Event filled;
    typename B::Event emptied;
  };

  SlotEvents& events(Index turn) { return events_[static_cast<std::size_t>(turn % depth_)]; }

  [[nodiscard]] DeviceView<T> slot(Index turn) const {
    const Index size = memory_.size / depth_;
    return memory_.slice((turn % depth_) * size, size);
  }

  DeviceView<T> memory_;
  Index depth_;
  std::vector<SlotEvents> events_;
  // These count the calls of each kind. The n-th call of any kind concerns slot n modulo the depth.
  Index acquired_ = 0;
  Index committed_ = 0;
  Index awaited_ = 0;
  Index released_ = 0;
};

/// A `thrust::device_vector` may be the memory of a ring.
template <Backend B, detail::DeviceVector V>
Ring(B&, V&, int = 2) -> Ring<B, typename V::value_type>;

}  // namespace megatrain
