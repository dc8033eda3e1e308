// The exports that a run finds in its folder. An earlier run's go when this run replaces it, but no output
// ever replaces what the run or its other outputs still need.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cli/folder/run_folder.hpp"
#include "training/model/model_source.hpp"
#include "training/options/options.hpp"

namespace command {

/// Throws `UsageError` if an export to `folder` at the end of a run would replace weights that checkpoints
/// and adapters refer to.
void refuse_replacing_base(const ModelSource& model, const std::filesystem::path& folder);

class EarlierOutputs {
 public:
  /// All three must outlive it.
  EarlierOutputs(const Options& options, const ModelSource& model, const RunFolder& folder)
      : options_(&options), model_(&model), folder_(&folder) {}

  /// Throws `UsageError` if the run would write a snapshot over a folder that it reads when it resumes.
  void refuse_replacing_inputs(Index last_step) const;

  /// Whether the folder has an export of another run than `run`.
  [[nodiscard]] bool has_other_than(const std::string& run) const;

  /// The earlier run's best/ and exports/, which go when a new run starts.
  [[nodiscard]] std::vector<std::filesystem::path> snapshots() const;
  /// Removes those, and its reference.json.
  void remove_snapshots_and_scores() const;

  /// Removes a model/ or adapter/ of another run, once those of `run` are complete.
  void remove_other_than(const std::string& run) const;

 private:
  [[nodiscard]] bool is_input(const std::filesystem::path& folder) const;

  const Options* options_;
  const ModelSource* model_;
  const RunFolder* folder_;
};

}  // namespace command
