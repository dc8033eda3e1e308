// The folder that a run writes to. It has one run at a time.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "cli/folder/locked_folder.hpp"
#include "training/options/options.hpp"
#include "training/stored/stored_run.hpp"

namespace command {

class RunFolder {
 public:
  /// Throws if the folder cannot be written, is in use, has others' files in the way, or holds a run that may
  /// be neither resumed nor replaced.
  explicit RunFolder(const Options& options);

  /// Creates the folder. Without --out, it takes the next name if another run has taken this one meanwhile.
  void create();

  void write_record(const RunRecord& record) const;

  [[noreturn]] void refuse_earlier_run(const std::string& difference) const;

  /// Each of these paths follows the folder if it is moved, so none may be kept for later.
  [[nodiscard]] std::filesystem::path path() const { return locked_ ? locked_->path() : path_; }
  [[nodiscard]] std::filesystem::path metrics() const { return path() / "metrics.jsonl"; }
  [[nodiscard]] std::filesystem::path options() const { return path() / "options.toml"; }
  [[nodiscard]] std::filesystem::path model() const { return path() / "model"; }
  [[nodiscard]] std::filesystem::path adapter() const { return path() / "adapter"; }
  [[nodiscard]] std::filesystem::path checkpoints() const { return path() / "checkpoints"; }
  [[nodiscard]] std::filesystem::path reference() const { return path() / "reference.json"; }
  [[nodiscard]] std::filesystem::path best() const { return path() / "best"; }
  [[nodiscard]] std::filesystem::path exports() const { return path() / "exports"; }
  [[nodiscard]] std::filesystem::path export_of(Index step) const;

 private:
  [[nodiscard]] bool holds_run() const;
  void check_earlier_run(const Options& options) const;
  void remove_leftovers() const;

  std::filesystem::path stem_;  // Of the numbered names that stand in for --out; empty if it was given.
  std::filesystem::path path_;  // Until the folder is locked.
  std::unique_ptr<LockedFolder> locked_;
};

/// `path`, or the nearest folder above it that exists.
std::filesystem::path nearest_existing(const std::filesystem::path& path);

/// Throws unless files can be made in `folder`, which need not exist yet. The error names `option`.
void require_writable(const std::filesystem::path& folder, const std::string& option);

}  // namespace command
