// Finds the markers that a model has never learnt. A marker is an added token of the tokenizer, such as the
// one that ends a turn of a chat.
//
// Base models often have rows for markers that pretraining never touched, and a token that was just added has
// no row of its own. While those rows are frozen, the model cannot tell the markers apart, and may never
// learn to stop. So a run with adapters trains those few rows too.
#pragma once

#include <map>
#include <string>

#include "megatrain/memory/tuning.hpp"
#include "training/events/listener.hpp"
#include "training/model/model_source.hpp"

namespace command {

struct MarkerRows {
  megatrain::TokenRows rows{};  ///< The rows that the model's tuning trains already, and those to add.
  std::string names{};          ///< Lists the untrained markers for the user.
};

/// `markers` are those that the training data holds, by id. A row counts as untrained if it lies near zero,
/// near the mean of its table, or near one of its neighbours. This warns if --freeze keeps such a row frozen.
MarkerRows rows_for_untrained_markers(const ModelSource& model, const std::map<Index, std::string>& markers,
                                      Listener& listener);

}  // namespace command
