// Settles how the model answers its prompts, for an objective that learns from those answers.
#pragma once

#include "training/workload/workload.hpp"

namespace command {

/// Gives the workload its `answers`, and a first guess of their cost, which the data later replaces. What was
/// not `typed` is as in TRL, and not as in the model's generation_config.json: the answers must come from the
/// very distribution that is trained.
void add_answers(Workload& workload, const SamplingOptions& typed);

}  // namespace command
