// The run that --resume goes on with. It is read before the model and the data are opened, because it decides
// the values of options that were not typed: a run keeps the values that it began with.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "options/options.hpp"

namespace command {

struct StoredRun {
  /// Those of its newest sound checkpoint. A run without one has those of its run.json.
  std::map<std::string, std::string> notes;
  /// Empty if the run has no checkpoint.
  std::filesystem::path checkpoint;
  /// The checkpoint's config, tokenizer and origin.json: content by name.
  std::map<std::string, std::string> files;

  /// The value that a whole-number option such as "--seq-len" had in that run.
  [[nodiscard]] std::optional<Index> integer(const std::string& option) const;
};

/// The note that names the version whose defaults a run began with. Version 0.1 wrote no such note.
inline constexpr const char* defaults_note = "the version of the defaults";

/// Null unless --resume finds a checkpoint or a finished run in --out.
std::shared_ptr<const StoredRun> find_stored_run(const Options& options);

/// Whether the options resume a run that version 0.1 began. Such a run keeps that version's split of its
/// data, its tokens, its trained tensors and its router loss.
bool began_in_version_0_1(const Options& options);

}  // namespace command
