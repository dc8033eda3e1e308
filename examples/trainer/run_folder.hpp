// The folder that a run writes to.
#pragma once

#include <filesystem>
#include <string>

#include "options.hpp"

namespace command {

class RunFolder {
 public:
  /// Changes nothing. Throws if the folder cannot be written, or holds a run that may not be replaced.
  explicit RunFolder(const Options& options);

  /// Creates the folder. Without --out, it takes the next name if another run has taken this one meanwhile.
  void create();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path metrics() const { return path_ / "metrics.jsonl"; }
  [[nodiscard]] std::filesystem::path options() const { return path_ / "options.toml"; }
  [[nodiscard]] std::filesystem::path model() const { return path_ / "model"; }

 private:
  void check_earlier_run(const Options& options) const;

  std::filesystem::path stem_;  // Of the numbered names that stand in for --out; empty if it was given.
  std::filesystem::path path_;
};

/// Throws unless files can be made in `folder`, which need not exist yet. The error names `option`.
void require_writable(const std::filesystem::path& folder, const std::string& option);

}  // namespace command
