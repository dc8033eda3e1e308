// The folder that a run writes to. docs/outputs.md describes what it holds.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "app/folder/locked_folder.hpp"
#include "training/options/options.hpp"
#include "training/run/run_spec.hpp"

namespace command {

/// A folder has one run at a time, which holds a lock on it. Constructing this object only checks the folder,
/// so a run that is refused leaves nothing behind. `create` makes it.
class RunFolder {
 public:
  /// Throws if the folder cannot be written, is in use, has other people's files in the way, or holds a run
  /// that may be neither resumed nor replaced. `source` names the model that the run starts from.
  RunFolder(const Options& options, const ModelOptions& source);

  /// Without --out, this takes the next free name if another run has taken the folder's name meanwhile.
  void create();

  /// Writes run.json, for a run whose engine has these `weights`.
  void write_record(const RunSpec& spec, const Provenance& weights, bool is_finished) const;
  /// Writes options.toml.
  void write_options(const Options& recorded);
  /// Writes options.toml again if it is missing, or if the folder has moved since it was written.
  void refresh_options(const Options& recorded);

  /// `difference` says how the earlier run differs from this one, and may be empty.
  [[noreturn]] void refuse_earlier_run(const std::string& difference) const;

  // Each of these paths follows the folder if someone moves it, so none may be kept for later.
  [[nodiscard]] std::filesystem::path path() const { return locked_ ? locked_->path() : path_; }
  [[nodiscard]] std::filesystem::path metrics() const { return path() / "metrics.jsonl"; }
  [[nodiscard]] std::filesystem::path samples() const { return path() / "samples.jsonl"; }
  [[nodiscard]] std::filesystem::path options() const { return path() / "options.toml"; }
  [[nodiscard]] std::filesystem::path model() const { return path() / "model"; }
  [[nodiscard]] std::filesystem::path adapter() const { return path() / "adapter"; }
  [[nodiscard]] std::filesystem::path checkpoints() const { return path() / "checkpoints"; }
  [[nodiscard]] std::filesystem::path reference() const { return path() / "reference.json"; }
  [[nodiscard]] std::filesystem::path best() const { return path() / "best"; }
  [[nodiscard]] std::filesystem::path exports() const { return path() / "exports"; }
  [[nodiscard]] std::filesystem::path snapshot_of(Index step) const;

 private:
  [[nodiscard]] bool holds_run() const;
  void check_earlier_run(const Options& options, const ModelOptions& source) const;
  void remove_leftovers() const;

  std::filesystem::path stem_;  // Without --out, the folder's name is this, with a number if need be.
  std::filesystem::path path_;  // This counts only until the folder is locked.
  std::filesystem::path path_in_options_;  // The --out that options.toml has.
  std::unique_ptr<LockedFolder> locked_;
};

/// Returns what run.json says of a run whose engine has these `weights`.
RunRecord run_record(const RunSpec& spec, const Provenance& weights, bool is_finished);

}  // namespace command
