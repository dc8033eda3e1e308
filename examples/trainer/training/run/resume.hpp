// What a run writes into the notes of a checkpoint, and whether it may go on from one.
#pragma once

#include <filesystem>
#include <optional>

#include "training/events/listener.hpp"
#include "training/run/run_spec.hpp"

namespace command {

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
