// The folder that a run writes to. It has one run at a time.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "options/options.hpp"
#include "run/file_lock.hpp"
#include "run/run_notes.hpp"

namespace command {

/// run.json. It tells --resume about a run that has left no checkpoint.
struct RunRecord {
  Notes identity{};
  bool finished = false;
  std::string exported{};  ///< As --export names it.
};

/// Empty if it is missing or unreadable.
std::optional<RunRecord> read_run_record(const std::filesystem::path& run);

class RunFolder {
 public:
  /// Throws if the folder cannot be written, is in use, has others' files in the way, or holds a run that may
  /// be neither resumed nor replaced.
  explicit RunFolder(const Options& options);

  /// Creates the folder. Without --out, it takes the next name if another run has taken this one meanwhile.
  void create();

  void write_record(const RunRecord& record) const;

  /// Or an adapter.
  [[nodiscard]] bool has_model() const;
  [[noreturn]] void refuse_earlier_run(const std::string& difference) const;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path metrics() const { return path_ / "metrics.jsonl"; }
  [[nodiscard]] std::filesystem::path options() const { return path_ / "options.toml"; }
  [[nodiscard]] std::filesystem::path model() const { return path_ / "model"; }
  [[nodiscard]] std::filesystem::path adapter() const { return path_ / "adapter"; }
  [[nodiscard]] std::filesystem::path checkpoints() const { return path_ / "checkpoints"; }
  [[nodiscard]] std::filesystem::path reference() const { return path_ / "reference.json"; }
  [[nodiscard]] std::filesystem::path best() const { return path_ / "best"; }
  [[nodiscard]] std::filesystem::path exports() const { return path_ / "exports"; }
  [[nodiscard]] std::filesystem::path export_of(Index step) const;

 private:
  [[nodiscard]] bool holds_run() const;
  void check_earlier_run(const Options& options) const;
  void lock();

  std::filesystem::path stem_;  // Of the numbered names that stand in for --out; empty if it was given.
  std::filesystem::path path_;
  std::optional<FileLock> lock_;
};

/// `path`, or the nearest folder above it that exists.
std::filesystem::path nearest_existing(const std::filesystem::path& path);

/// Throws unless files can be made in `folder`, which need not exist yet. The error names `option`.
void require_writable(const std::filesystem::path& folder, const std::string& option);

}  // namespace command
