// The folder of a run's checkpoints, and the policy for which of them stay.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "training/engine/engine.hpp"
#include "training/events/listener.hpp"
#include "training/support/notes.hpp"

// These are only declared, since their headers take seconds to compile.
namespace megatrain {
class Checkpoint;
class CheckpointFolder;
}  // namespace megatrain

namespace command {

/// Why a checkpoint is saved, which decides how long it stays.
enum class SaveCause : std::uint8_t {
  request,  ///< The user asked for it, or stopped the run. It stays until --keep newer ones exist.
  clock,    ///< Enough time has passed. It stays only until any newer one, or the final export, exists.
};

/// When a run saves checkpoints, and what each holds besides the tensors.
struct CheckpointSpec {
  Index every = 0;            ///< The steps between two requested checkpoints, or 0 for no such rhythm.
  bool at_last_step = false;  ///< Whether one is requested after the last step that this process takes.
  double minutes = 0;         ///< The unsaved work after which the clock saves one, or 0 for no clock.
  Index keep = 1;
  /// The config, the tokenizer and the origin, by name. With these, a checkpoint can be exported by itself.
  std::map<std::string, std::string> files{};
  Index bytes = 0;  ///< The size of one checkpoint. It errs a little on the high side.
};

class CheckpointStore {
 public:
  /// `locate` returns the folder, which need not exist yet. It is asked before each use, because the user may
  /// move a run's folder while the run lasts. `spec` must outlive the store.
  CheckpointStore(std::function<std::filesystem::path()> locate, const CheckpointSpec& spec, int threads);

  /// Calls `use` with the newest checkpoint, and with the next older one whenever `use` finds one damaged.
  void use_newest(const std::function<void(const megatrain::Checkpoint&)>& use);

  /// Saves the engine's weights and optimizer state with these `notes`, and with `files` besides those that
  /// all checkpoints have. Only then does it remove the checkpoints that the new one supersedes.
  CheckpointSaved save(Engine& engine, Index step, Notes notes, std::map<std::string, std::string> files,
                       SaveCause cause);

  /// Removes the checkpoints that the clock saved, except that of `spared_step`.
  void remove_timed(std::optional<Index> spared_step = std::nullopt);
  /// Removes all checkpoints. Files that the user has put into them stay.
  void clear();

  [[nodiscard]] Index count();

 private:
  megatrain::CheckpointFolder& folder();
  std::set<Index>& timed_steps();
  void remove_beyond_keep();

  std::function<std::filesystem::path()> locate_;
  const CheckpointSpec* spec_;
  int threads_;
  std::filesystem::path path_;  // Where `folder_` was opened.
  std::shared_ptr<megatrain::CheckpointFolder> folder_;
  std::optional<std::set<Index>> timed_steps_;  // They are read from the folder when they are first needed.
};

}  // namespace command
