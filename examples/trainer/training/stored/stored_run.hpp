// Reads what a run has left in its folder.
//
// A resume reads this before it opens the model and the data, because a run keeps the values that it began
// with: the stored run, and not today's default, decides an option that was not typed.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "training/stored/provenance.hpp"
#include "training/support/files.hpp"
#include "training/support/notes.hpp"

namespace megatrain {
class Checkpoint;  // Its header takes seconds to compile.
}  // namespace megatrain

namespace command {

/// The content of run.json. It tells a resume about a run that has left no checkpoint.
struct RunRecord {
  static constexpr const char* file_name = "run.json";

  Notes identity{};
  std::string config{};  ///< The text of the model's config.json. Version 0.1 left it out.
  bool finished = false;
  std::string exported{};  ///< The value of --export once the run has finished, and empty until then.

  [[nodiscard]] std::string to_json() const;
};

/// Returns nothing if the folder's run.json is missing or unreadable.
std::optional<RunRecord> read_run_record(const std::filesystem::path& run);

/// Returns the value of a note that is a whole number, such as "--seq-len".
std::optional<Index> integer_note(const Notes& notes, const std::string& name);

/// The run that a resume goes on with.
struct StoredRun {
  /// The notes of its newest sound checkpoint, or those of its run.json if it has no checkpoint.
  Notes notes{};
  std::filesystem::path checkpoint{};  ///< Is empty if the run has no checkpoint.
  /// The checkpoint's config.json, origin.json and tokenizer files: their contents by name.
  std::map<std::string, std::string> files{};

  [[nodiscard]] bool has_checkpoint() const { return !checkpoint.empty(); }
  [[nodiscard]] std::optional<Index> integer(const std::string& name) const {
    return integer_note(notes, name);
  }
};

/// Returns null unless the folder `run` holds a checkpoint or a finished run.
std::shared_ptr<const StoredRun> find_stored_run(const std::filesystem::path& run);

/// This note names the version whose defaults a run began with. Version 0.1 wrote no such note.
inline constexpr const char* defaults_note = "the version of the defaults";

/// Returns whether version 0.1 began the `resumed` run, which is null for a new run. Such a run keeps that
/// version's tokens, its split of the data, its trained tensors and its router loss.
bool began_in_version_0_1(const StoredRun* resumed);

/// Returns the folders to which a run exports: model/, adapter/, best/, and then those in exports/ by step.
/// The first three need not exist.
Paths export_folders(const std::filesystem::path& run);

/// If `path` is a checkpoint, this calls `use` with it. If `path` is a run, this calls `use` with its newest
/// checkpoint, and with the next older one whenever `use` finds one damaged. Returns false if it is neither.
bool use_checkpoint(const std::filesystem::path& path,
                    const std::function<void(const megatrain::Checkpoint&)>& use);

}  // namespace command
