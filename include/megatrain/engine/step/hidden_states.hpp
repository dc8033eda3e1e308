// The hidden states of a wave between two layers. In the backward pass, the same memory has their gradients.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "megatrain/engine/step/micro_batch.hpp"

namespace megatrain::detail {

/// Each micro-batch of the wave has a slot, and one more slot is spare. A layer reads a micro-batch's slot
/// and writes the spare one, and then the two change roles. So nothing is copied, and a wave of n
/// micro-batches needs n + 1 slots instead of 2 n. A micro-batch is named by its `number` in the wave.
template <Scalar T>
class HiddenStates {
 public:
  /// Says how many rows a micro-batch has: its tokens, or in a tower its patches.
  using RowsOf = Index (*)(const MicroBatch&);

  HiddenStates(DeviceView<std::byte> memory, Index slot_bytes, Index width, RowsOf rows_of)
      : width_(width), rows_of_(rows_of) {
    for (Index offset = 0; offset < memory.size; offset += slot_bytes)
      slots_.push_back(memory.slice(offset, slot_bytes).as<T>().data);
  }

  [[nodiscard]] Matrix<T> current(Wave wave, std::size_t number) const {
    return {slots_[number], rows_of_(wave[number]), width_};
  }

  /// The spare slot, in the shape of that micro-batch's states.
  [[nodiscard]] Matrix<T> next(Wave wave, std::size_t number) const {
    return {slots_.back(), rows_of_(wave[number]), width_};
  }

  /// Makes what was written to `next` the micro-batch's current states.
  void advance(std::size_t number) { std::swap(slots_[number], slots_.back()); }

 private:
  Index width_;
  RowsOf rows_of_;
  std::vector<T*> slots_;  // The last is the spare one.
};

}  // namespace megatrain::detail
