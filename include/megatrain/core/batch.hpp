// The data of one training step.
#pragma once

#include <algorithm>
#include <vector>

#include "megatrain/core/types.hpp"

namespace megatrain {

/// The target of a token that adds nothing to the loss.
inline constexpr Token no_target = -1;

/// `sequences` rows of `length` tokens, row after row.
struct Batch {
  Index sequences = 0;
  Index length = 0;
  std::vector<Token> tokens{};
  /// What to predict at each token, or `no_target`.
  std::vector<Token> targets{};
  /// Each token's place in its sample, for rows that pack several. A 0 starts a sample, which sees no other;
  /// every other position is the one before it plus 1. Empty means one sample a row.
  std::vector<Token> positions{};
  /// How many tokens only fill a row. They form samples of their own, without targets.
  Index padding = 0;
  /// How much each token's loss counts in a step, which still divides by the number of targets. Empty
  /// means 1.
  std::vector<float> weights{};

  [[nodiscard]] Index real_tokens() const { return sequences * length - padding; }
  [[nodiscard]] Index supervised_tokens() const {
    return detail::count(targets) - std::count(targets.begin(), targets.end(), no_target);
  }
};

}  // namespace megatrain
