// The memory of one wave in a layer that has two stages, such as a block with experts. The profiler and the
// step both take that memory through this class, so they cannot disagree.
//
//   input --first stage--> middle --second stage--> output
//         (a micro-batch           (the whole wave
//          at a time)               at once)
//
// Such a layer saves one record for the whole wave:
//
//   | micro-batch 0: input, first stage's results | micro-batch 1: ... | middle | second stage's results |
//
// Saving `middle` spares the most work for its bytes, so it is the layer's save level 1. The first stage's
// own levels follow from level 2 on.
#pragma once

#include <algorithm>
#include <cstddef>

#include "megatrain/layers/pass.hpp"

namespace megatrain::detail {

/// The save level at which the first stage runs, if its layer has `layer_level`.
inline int first_stage_level(int layer_level) { return std::max(layer_level - 1, 0); }

template <Scalar T>
class StagedWave {
 public:
  /// The first `first_stage_bytes` of `record` belong to the first stages of all micro-batches. A pass that
  /// saves nothing gives an empty record, and 0.
  StagedWave(Scratch all_scratch, Saved record, Index first_stage_bytes, Index tokens, Index width)
      : scratch(all_scratch),
        second_stage_saved(record),
        first_stage_memory_(second_stage_saved.memory.vector<std::byte>(first_stage_bytes)) {
    Scratch& home_of_middle = saves_middle() ? second_stage_saved.memory : scratch;
    middle = home_of_middle.matrix<T>(tokens, width);
    output = scratch.matrix<T>(tokens, width);
  }

  [[nodiscard]] bool saves_middle() const { return second_stage_saved.level > 0; }

  /// The piece of the record for the first stage of one micro-batch. Each has `bytes`.
  [[nodiscard]] Saved first_stage_saved(Index micro_batch, Index bytes) const {
    return {.memory = Scratch(first_stage_memory_.slice(micro_batch * bytes, bytes)),
            .level = first_stage_level(second_stage_saved.level),
            .filled = second_stage_saved.filled};
  }

  Scratch scratch;  ///< What is left for either stage to use.
  Saved second_stage_saved;
  Matrix<T> middle;  ///< The state between the stages.
  /// The second stage's output. In the backward pass it first holds that output's gradient, which the second
  /// stage then replaces with the gradient of `middle`.
  Matrix<T> output;

 private:
  DeviceView<std::byte> first_stage_memory_;
};

}  // namespace megatrain::detail
