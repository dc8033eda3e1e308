// metrics.jsonl, which has every step once: across a resume, and across a disk that is full for a while.
#pragma once

#include <optional>
#include <string>

#include "cli/folder/run_folder.hpp"
#include "training/data/data.hpp"

namespace command {

class MetricsFile {
 public:
  /// `folder` must outlive it.
  explicit MetricsFile(const RunFolder& folder) : folder_(&folder) {}

  void start_afresh() const;
  /// Keeps only whole lines up to `step`. If that step's line has no evaluation, it gets `evaluation`.
  void rewind(Index step, const std::optional<Scores>& evaluation) const;

  /// A line that cannot be written now is kept, and written with a later one.
  void append(const std::string& line);
  /// Writes the lines that were kept, and makes the file durable. Throws `IoError`.
  void sync();

 private:
  void write_waiting_lines();

  const RunFolder* folder_;
  std::string waiting_;
};

}  // namespace command
