// Tells a run whose weights are spoilt, so that they are neither exported nor saved over sound ones.
#pragma once

#include <string>

#include "cli/folder/run_saver.hpp"
#include "cli/verbs/checked_run.hpp"

namespace command {

/// No step has tried the weights that the last update left, so this runs them on a few tokens.
bool gives_finite_logits(const CheckedRun& run, Engine& engine);

/// Throws `NumericError` if a run that has taken its last step has diverged. `skipped_steps` are those at its
/// end whose gradient was not finite.
void refuse_diverged_end(const CheckedRun& run, Engine& engine, Index skipped_steps);

/// Saves a diverged run, unless its weights are spoilt and an earlier checkpoint has better ones. Returns
/// what to add to the error.
std::string keep_after_divergence(const CheckedRun& run, Engine& engine, RunSaver& saver);

}  // namespace command
