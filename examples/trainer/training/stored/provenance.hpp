// The record of what a set of weights is: its run, its step, its base and its evaluation. Every checkpoint
// and every export carries this record, and nothing else about them is trusted. See docs/formats.md.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "megatrain/core/bf16.hpp"
#include "megatrain/core/types.hpp"
#include "training/support/notes.hpp"

namespace command {

using megatrain::Index;

/// A loss on held-out data.
struct RecordedEvaluation {
  std::string data;  ///< The fingerprint of that data. Two losses are comparable only if it is the same.
  double loss = 0;
};

/// What a folder of weights holds.
enum class ExportKind : std::uint8_t { model, adapter };

/// Returns "model" or "adapter". That is also the name of such an export's folder within a run's folder.
const char* name_of(ExportKind kind);

/// The form in which weights were exported.
struct ExportForm {
  ExportKind kind = ExportKind::model;
  megatrain::DType type = megatrain::DType::bf16;

  bool operator==(const ExportForm&) const = default;
};

struct Provenance {
  /// The hash of the run's identity at its start, which stays the same through every resume. It is empty for
  /// weights that were trained by version 0.1 or by another program.
  std::string run{};
  /// The hash of the identity that is in force. It changes when a resume accepts other options or other data.
  std::string setup{};
  Index step = 0;                                   ///< The steps that the run had taken.
  megatrain::DType dtype = megatrain::DType::bf16;  ///< The type that the run computed with.

  std::string base_name{};  ///< Tells people the base: its name on the hub, or the last name in its path.
  std::string base{};       ///< The fingerprint of the weights that the run started from.
  std::string adapter{};    ///< The fingerprint of the adapter that the run started from, if any.
  std::string data{};       ///< The fingerprint of the training data.

  std::optional<RecordedEvaluation> evaluation{};          ///< The loss of these very weights.
  std::optional<RecordedEvaluation> initial_evaluation{};  ///< The loss before the first step.

  std::optional<ExportForm> form{};  ///< Is empty in a checkpoint.

  [[nodiscard]] bool is_adapter() const { return form && form->kind == ExportKind::adapter; }

  [[nodiscard]] std::string to_json() const;
  /// Returns nothing unless the text is such a record.
  static std::optional<Provenance> from_json(const std::string& json);
};

/// Checkpoints and run.json keep the record in the note of this name.
inline constexpr const char* provenance_note = "remembered provenance";

/// Returns the record among a run's notes. Version 0.1 wrote none.
std::optional<Provenance> provenance_in(const Notes& notes);

/// Returns what the export in `folder` says of itself. This reads no weights, so someone may have replaced
/// them since.
std::optional<Provenance> claimed_provenance(const std::filesystem::path& folder);

/// Returns the same, but only if the folder still has the weights that were written with the record.
std::optional<Provenance> verified_provenance(const std::filesystem::path& folder);

}  // namespace command
