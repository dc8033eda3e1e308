// Before the first step of an objective with a reference, the starting model scores the data.
#pragma once

#include <memory>

#include "cli/verbs/checked_run.hpp"

namespace command {

/// Scores the pairs that reference.json has no scores for. `engine` has the starting weights, or is null and
/// is then made if it is needed.
///
/// The pass can take hours, so it saves its scores by the clock. A signal saves them too, and ends the pass;
/// the result is then false.
bool complete_reference(CheckedRun& run, std::unique_ptr<Engine>& engine);

}  // namespace command
