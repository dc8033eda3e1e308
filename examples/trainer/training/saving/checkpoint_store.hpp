// A run's checkpoints: `megatrain::CheckpointFolder`, with the notes and files that the command keeps in
// them, and the rules for which of them stay.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "cli/folder/run_folder.hpp"
#include "training/run/run_identity.hpp"
#include "training/stored/provenance.hpp"

namespace megatrain {
class Checkpoint;
class CheckpointFolder;
}  // namespace megatrain

namespace command {

class RunCheckpoints {
 public:
  /// A checkpoint that was asked for stays until --keep newer ones do. One that the clock saved stays only
  /// until any newer one, or the final export, takes its place.
  enum class Cause : std::uint8_t { request, clock };

  /// Takes the tokenizer and the config from the model's folder now, since that may go. `job` and `folder`
  /// must outlive it.
  RunCheckpoints(Job& job, const RunFolder& folder, Notes identity, bool byte_level);

  /// The step of the newest checkpoint that looks sound, if any. Throws if the run cannot go on from it.
  std::optional<Index> find();

  /// Allocates `engine` and loads the newest checkpoint that is sound. Returns its step.
  Index resume(std::unique_ptr<Engine>& engine);

  /// The record of the weights that were last found or loaded, under this run's options. Version 0.1 saved
  /// none.
  [[nodiscard]] const std::optional<Provenance>& provenance() const { return provenance_; }

  /// Removes the checkpoints of an earlier run.
  void start_afresh();

  /// Returns a line for the user.
  std::string save(Engine& engine, const Provenance& weights, Cause cause);

  /// Removes those that the clock saved, but for that of step `spared`.
  void remove_timed(Index spared = -1);

  /// The one that was last found or saved.
  [[nodiscard]] const std::filesystem::path& newest() const { return newest_; }
  [[nodiscard]] Index count();
  /// Of one checkpoint, a little too high.
  [[nodiscard]] Index bytes() const;

 private:
  /// Where the run's folder is now.
  megatrain::CheckpointFolder& folder();
  void accept(const megatrain::Checkpoint& checkpoint);
  std::set<Index> timed_steps();
  void remove_beyond_keep();

  Job* job_;
  const RunFolder* run_;
  Notes identity_;
  std::map<std::string, std::string> files_;
  std::filesystem::path path_;  // Of `folder_`.
  std::shared_ptr<megatrain::CheckpointFolder> folder_;
  std::filesystem::path newest_;
  std::optional<Provenance> provenance_;
  std::optional<std::set<Index>> timed_steps_;  // Read from the folder when they are first needed.
};

}  // namespace command
