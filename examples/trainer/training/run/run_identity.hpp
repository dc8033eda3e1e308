// What a checkpoint remembers of its run, and what a resume makes of that.
#pragma once

#include <optional>
#include <string>

#include "training/data/data.hpp"
#include "training/options/option_notes.hpp"
#include "training/workload/workload.hpp"

namespace command {

/// All that decides the mathematics: the model, the data and the options, with their defaults filled in.
Notes identify(const Job& job, const Data* data, Index steps);

/// A short name for an identity.
std::string hash_identity(const Notes& identity);

/// A fingerprint of all that decides a loss on the held-out data, apart from the weights.
std::string identify_evaluation(const Job& job, const Data& held_out);

/// A stored identity in the terms of this version, so that `describe_changes` can compare it. `config` is the
/// config.json that was stored with it, or empty.
Notes comparable_notes(Notes stored, const std::string& config, const Job& job);

/// "--lr was 0.1 and is now 0.2; ...", or empty. An option that `before` lacks had its default, and a setting
/// of the model counts if either has it. Whatever else only one of the two has does not count.
std::string describe_changes(Notes before, Notes now);

/// Throws if a run cannot go on from a checkpoint with these notes. It warns of the changes that it accepts,
/// and returns whether there are any.
bool check_changes(const Job& job, const std::string& checkpoint, Notes before, const Notes& now);

/// What decides the rounding besides.
Notes note_plan(const Job& job, const megatrain::Plan& plan);

/// Makes the job use the plan in `notes`, or warns why it cannot.
void adopt_plan(Job& job, const Notes& notes);

}  // namespace command
