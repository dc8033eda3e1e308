// The hidden states of a wave between two layers. In the backward pass, the same memory has their gradients.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "megatrain/engine/step/micro_batch.hpp"
#include "megatrain/engine/step/step_buffers.hpp"

namespace megatrain::detail {

/// Each micro-batch of the wave has a slot, and one more slot is spare. A layer reads a micro-batch's slot
/// and writes the spare one, and then the two change roles. So nothing is copied, and a wave of n
/// micro-batches needs n + 1 slots instead of 2 n. A micro-batch is named by its `number` in the wave.
template <Scalar T>
class HiddenStates {
 public:
  HiddenStates(const StepBuffers& buffers, Index width) : width_(width) {
    for (Index offset = 0; offset < buffers.hidden_states.size; offset += buffers.hidden_slot_bytes)
      slots_.push_back(buffers.hidden_states.slice(offset, buffers.hidden_slot_bytes).as<T>().data);
  }

  [[nodiscard]] Matrix<T> current(Wave wave, std::size_t number) const {
    return {slots_[number], wave[number].sequences.tokens(), width_};
  }

  /// The spare slot, in the shape of that micro-batch's states.
  [[nodiscard]] Matrix<T> next(Wave wave, std::size_t number) const {
    return {slots_.back(), wave[number].sequences.tokens(), width_};
  }

  /// Makes what was written to `next` the micro-batch's current states.
  void advance(std::size_t number) { std::swap(slots_[number], slots_.back()); }

 private:
  Index width_;
  std::vector<T*> slots_;  // The last is the spare one.
};

}  // namespace megatrain::detail
