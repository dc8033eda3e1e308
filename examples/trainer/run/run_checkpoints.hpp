// A run's checkpoints: `megatrain::CheckpointFolder`, with the notes and files that the command keeps in
// them.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "run/run_notes.hpp"

namespace megatrain {
class Checkpoint;
class CheckpointFolder;
}  // namespace megatrain

namespace command {

class RunCheckpoints {
 public:
  /// Takes the tokenizer and the config from the model's folder now, since that may go. `job` must outlive
  /// it.
  RunCheckpoints(Job& job, const std::filesystem::path& folder, Notes identity, bool byte_level);

  /// The step of the newest checkpoint that looks sound, if any. Throws if the run cannot go on from it.
  std::optional<Index> find();

  /// Allocates `engine` and loads the newest checkpoint that is sound. Returns its step.
  Index resume(std::unique_ptr<Engine>& engine);

  /// Removes the checkpoints in `folder`, where later ones will be saved.
  void start_afresh(const std::filesystem::path& folder);

  /// Returns a line for the user.
  std::string save(Engine& engine, Index step);

  /// The one that was last found or saved.
  [[nodiscard]] const std::filesystem::path& newest() const { return newest_; }
  [[nodiscard]] Index count() const;
  /// Of one checkpoint, a little too high.
  [[nodiscard]] Index bytes() const;

 private:
  void open(const std::filesystem::path& folder);
  void accept(const megatrain::Checkpoint& checkpoint);

  Job* job_;
  Notes identity_;
  std::map<std::string, std::string> files_;
  std::shared_ptr<megatrain::CheckpointFolder> folder_;
  std::filesystem::path newest_;
};

}  // namespace command
