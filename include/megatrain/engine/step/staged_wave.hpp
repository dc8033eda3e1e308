// The memory of a wave in a layer that has two stages. The planner's dry runs take it as the real ones do.
//
// Its record has, for each micro-batch, the input and what the first stage saves; and behind those what the
// second stage saves. The state between the stages is the best bargain, so it is level 1, and the first
// stage's own levels follow.
#pragma once

#include <algorithm>
#include <cstddef>

#include "megatrain/layers/pass.hpp"

namespace megatrain::detail {

template <Scalar T>
class StagedWave {
 public:
  /// `parts_bytes` of the record are the first stage's.
  StagedWave(Scratch memory, Saved record, Index parts_bytes, Index tokens, Index width)
      : scratch(memory), second(record), parts_(second.memory.vector<std::byte>(parts_bytes)) {
    middle = (saves_middle() ? second.memory : scratch).template matrix<T>(tokens, width);
    outer = scratch.matrix<T>(tokens, width);
  }

  [[nodiscard]] bool saves_middle() const { return second.level > 0; }
  static int first_level(int level) { return std::max(level - 1, 0); }

  /// The first stage's share of the record for one micro-batch.
  [[nodiscard]] Saved first(Index part, Index bytes) const {
    return {Scratch(parts_.slice(part * bytes, bytes)), first_level(second.level), second.filled};
  }

  Scratch scratch;  ///< What is left for either stage.
  Saved second;
  Matrix<T> middle;  ///< The state between the stages.
  Matrix<T> outer;   ///< The second stage's output; or in backward its gradient, and then that of `middle`.

 private:
  DeviceView<std::byte> parts_;
};

}  // namespace megatrain::detail
