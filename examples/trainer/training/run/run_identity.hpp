// A run's identity is a set of notes on all that decides its mathematics: the model, the data, and the
// options with their defaults filled in. Checkpoints and run.json store it, and a resume compares it.
//
// A note whose name begins with "remembered " is stored with the identity, but is never compared.
#pragma once

#include <string>

#include "training/events/listener.hpp"
#include "training/run/datasets.hpp"
#include "training/support/notes.hpp"
#include "training/workload/workload.hpp"

namespace command {

/// `recorded` are the run's options with their defaults filled in.
Notes identify_run(const Options& recorded, const Workload& workload, const Datasets& data, Index steps,
                   Listener& listener);

/// Returns a short name for an identity.
std::string hash_identity(const Notes& identity);

/// Returns a fingerprint of all that decides a loss on the held-out data, apart from the weights.
std::string identify_evaluation(const Data& held_out, const Workload& workload, Listener& listener);

/// Respells a `stored` identity as this version would have written it, so that `describe_changes` can compare
/// it. `config` is the text of the config.json that was stored with it, or empty. `model` is today's.
Notes comparable_notes(Notes stored, const std::string& config, const ModelSource& model, Listener& listener);

/// Returns "--lr was 0.1 and is now 0.2; ...", or "" if nothing has changed. An option that `before` lacks
/// had its default. A setting of the model counts if either has it. Any other note counts only if both have
/// it.
std::string describe_changes(Notes before, Notes now);

}  // namespace command
