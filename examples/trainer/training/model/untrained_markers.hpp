// Base models often have rows for chat markers that pretraining never touched, and a token that was just
// added has none of its own. While those rows are frozen, the model cannot tell the markers apart, and may
// never learn to stop.
#pragma once

#include <vector>

#include "megatrain/memory/tensor_source.hpp"

namespace command {

/// Those among `tokens` whose row is untrained in any of the `tables`, which have a row for each token. A row
/// counts as untrained if it is near zero, near the mean of its table, or like one of its neighbours.
std::vector<megatrain::Token> untrained_tokens(const std::vector<megatrain::Param>& tables,
                                               const megatrain::TensorSource& weights,
                                               const std::vector<megatrain::Token>& tokens);

}  // namespace command
