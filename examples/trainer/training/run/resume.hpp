// What a run writes into the notes of a checkpoint, and whether it may go on from one.
#pragma once

#include <filesystem>
#include <optional>

#include "training/events/listener.hpp"
#include "training/run/run_spec.hpp"

namespace command {

/// A checkpoint has this note if it was saved because the rewards had failed. The user is then expected to
/// mend them, so a change of their code needs no --allow-changes.
inline constexpr const char* failed_rewards_note = "remembered that the rewards failed";
/// This file of a checkpoint has what `Data::state_after` has returned, unless that was empty.
inline constexpr const char* data_state_file = "answers.json";

/// Returns the notes of a checkpoint of these `weights`, which an engine with this `plan` has trained.
Notes checkpoint_notes(const RunSpec& spec, const megatrain::Plan& plan, const Provenance& weights);

/// A checkpoint that a run may go on from, and what the run takes over from it.
struct AcceptedCheckpoint {
  std::filesystem::path folder{};
  std::optional<megatrain::Plan> plan{};  ///< The plan that a deterministic run keeps, if it can.
  Provenance provenance{};                ///< The record of its weights, under this run's options.
};

/// Compares the run with the one that saved `checkpoint`, and reads no tensors. Throws `UsageError` if the
/// run cannot go on from it, and warns of the changes that it accepts.
AcceptedCheckpoint accept_checkpoint(const RunSpec& spec, const megatrain::Checkpoint& checkpoint,
                                     Listener& listener);

}  // namespace command
