// What a set of weights is: its run, its step, its base and its evaluation. Every checkpoint and every export
// carries this record, and it is all that the command trusts about them. See docs/formats.md.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "megatrain/core/types.hpp"

namespace command {

using megatrain::Index;

/// A loss on held-out data.
struct RecordedEvaluation {
  std::string data;  ///< Two losses are comparable only if this fingerprint is the same.
  double loss = 0;
};

struct Provenance {
  /// A hash of the run's identity at its start, which stays through every resume. It is empty for weights
  /// that no run of this version has trained.
  std::string run{};
  /// The same hash of the identity that is in force. It changes when a resume accepts other options or data.
  std::string setup{};
  Index step = 0;
  std::string dtype = "bf16";  ///< What the run computed with.

  std::string base_name{};  ///< For people. It is a name on the hub, or the last part of a folder's path.
  std::string base{};       ///< The fingerprint of the weights that the run started from.
  std::string adapter{};    ///< That of the adapter that it started from, if any.
  std::string data{};       ///< That of its training data.

  std::optional<RecordedEvaluation> evaluation{};          ///< Of these very weights.
  std::optional<RecordedEvaluation> initial_evaluation{};  ///< Of those before the first step.

  /// Only an export has these two: "model" or "adapter", and the type that --export names.
  std::string kind{};
  std::string type{};

  [[nodiscard]] std::string to_json() const;
  /// Empty unless the text is such a record.
  static std::optional<Provenance> from_json(const std::string& json);
};

/// The name of the note in which checkpoints and run.json keep it.
inline constexpr const char* provenance_note = "remembered provenance";

/// What the export in `folder` says of itself. This reads no weights, so they may have been replaced since.
std::optional<Provenance> claimed_provenance(const std::filesystem::path& folder);

/// The same, but empty unless the folder still has the weights that were written with the record.
std::optional<Provenance> verified_provenance(const std::filesystem::path& folder);

}  // namespace command
