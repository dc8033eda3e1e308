// The run that --resume goes on with. It is read before the model and the data are opened, because it decides
// the values of options that were not typed: a run keeps the values that it began with.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "training/options/options.hpp"
#include "training/stored/provenance.hpp"

namespace command {

/// run.json. It tells --resume about a run that has left no checkpoint.
struct RunRecord {
  static constexpr const char* file_name = "run.json";

  std::map<std::string, std::string> identity{};
  std::string config{};  ///< The model's config.json. Version 0.1 left it out.
  bool finished = false;
  std::string exported{};  ///< As --export names it.

  [[nodiscard]] std::string to_json() const;
};

/// Empty if it is missing or unreadable.
std::optional<RunRecord> read_run_record(const std::filesystem::path& run);

/// The value of a whole-number option such as "--seq-len" among a run's notes.
std::optional<Index> integer_note(const std::map<std::string, std::string>& notes, const std::string& option);
/// Empty for the notes of version 0.1.
std::optional<Provenance> provenance_in(const std::map<std::string, std::string>& notes);

struct StoredRun {
  /// Those of its newest sound checkpoint. A run without one has those of its run.json.
  std::map<std::string, std::string> notes;
  /// Empty if the run has no checkpoint.
  std::filesystem::path checkpoint;
  /// The checkpoint's config, tokenizer and origin.json: content by name.
  std::map<std::string, std::string> files;

  [[nodiscard]] std::optional<Index> integer(const std::string& option) const {
    return integer_note(notes, option);
  }
};

/// The note that names the version whose defaults a run began with. Version 0.1 wrote no such note.
inline constexpr const char* defaults_note = "the version of the defaults";

/// Null unless --resume finds a checkpoint or a finished run in --out.
std::shared_ptr<const StoredRun> find_stored_run(const Options& options);

/// Whether the options resume a run that version 0.1 began. Such a run keeps that version's split of its
/// data, its tokens, its trained tensors and its router loss.
bool began_in_version_0_1(const Options& options);

}  // namespace command
