// Writes completions.jsonl, which has the answers that a run has learnt from, with their rewards.
#pragma once

#include <string>

#include "app/folder/run_folder.hpp"

namespace command {

/// The file has the lines of each step exactly once, also after a resume. Each line begins with its step.
class CompletionsFile {
 public:
  /// `folder` must outlive this object.
  explicit CompletionsFile(const RunFolder& folder) : folder_(&folder) {}

  /// Keeps only the whole lines up to `step`. A file of that name that some other program has written stays.
  void rewind(Index step) const;
  /// If the lines cannot be written, this warns, and the run goes on without them.
  void append(const std::string& lines);

 private:
  const RunFolder* folder_;
  bool has_failed_ = false;  // Whether the latest write has failed. A row of failures gives one warning.
};

/// Throws `IoError` if a run in `folder` would write its completions into a file of the user's.
void refuse_foreign_completions(const std::filesystem::path& folder);

}  // namespace command
