// The double-buffer ring: a producer stream fills slots that a consumer stream uses, joined by events alone.
#pragma once

#include <cstddef>
#include <vector>

#include "megatrain/core/backend.hpp"

namespace megatrain {

/// Slots go round in order: `acquire`, fill, `commit`; then `wait`, use, `release`. No call blocks the host.
/// The producer runs ahead of the consumer by up to `depth` slots, even if the host queues their work in
/// turn.
template <Backend B, class T = std::byte>
class Ring {
 public:
  using Stream = typename B::Stream;

  /// Cuts `memory`, which the caller owns, into `depth` equal slots.
  Ring(B& backend, DeviceView<T> memory, int depth = 2) : memory_(memory), depth_(depth) {
    detail::require(depth >= 1 && memory.size % depth == 0, "a ring cannot cut ", memory.size,
                    " elements into ", depth, " slots");
    for (int i = 0; i < depth; ++i) slots_.push_back({backend.make_event(), backend.make_event()});
  }

  /// The next slot to fill. Later work on `producer` waits until its last contents are released.
  DeviceView<T> acquire(Stream& producer) {
    detail::require(acquired_ - released_ < depth_, "ring: all ", depth_,
                    " slots are in use; release one first");
    producer.wait(events(acquired_).emptied);
    return slot(acquired_++);
  }

  /// The oldest acquired slot is full once the work now on `producer` is done.
  void commit(Stream& producer) {
    detail::require(committed_ < acquired_, "ring: commit without acquire");
    producer.record(events(committed_++).filled);
  }

  /// The next full slot. Later work on `consumer` waits until it is full.
  DeviceView<T> wait(Stream& consumer) {
    detail::require(awaited_ < committed_, "ring: wait without commit");
    consumer.wait(events(awaited_).filled);
    return slot(awaited_++);
  }

  /// The oldest awaited slot is free once the work now on `consumer` is done.
  void release(Stream& consumer) {
    detail::require(released_ < awaited_, "ring: release without wait");
    consumer.record(events(released_++).emptied);
  }

 private:
  struct Events {
    typename B::Event filled, emptied;
  };

  Events& events(Index turn) { return slots_[static_cast<std::size_t>(turn % depth_)]; }

  [[nodiscard]] DeviceView<T> slot(Index turn) const {
    const Index size = memory_.size / depth_;
    return memory_.slice(turn % depth_ * size, size);
  }

  DeviceView<T> memory_;
  Index depth_;
  std::vector<Events> slots_;
  Index acquired_ = 0, committed_ = 0, awaited_ = 0, released_ = 0;
};

}  // namespace megatrain
