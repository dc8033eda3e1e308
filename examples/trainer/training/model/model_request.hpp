// Which model the options name, and what it is opened for.
#pragma once

#include <cstdint>
#include <memory>

#include "training/options/options.hpp"
#include "training/stored/stored_run.hpp"

namespace command {

/// Decides how much of a model must be there, and which checks apply to it.
enum class ModelUse : std::uint8_t {
  training,   ///< The weights are read, and will change.
  planning,   ///< The model is shaped as for training, but only its config.json needs to be there.
  inference,  ///< The weights are read, and only run forward.
  exporting,  ///< The weights are read, with the tensors that the model only carries along, and written anew.
};

/// All that `ModelSource` needs to open a model.
struct ModelRequest {
  ModelUse use = ModelUse::training;
  /// Where the user named a run's folder, this names the newest weights in that folder instead.
  ModelOptions source{};
  bool stands_for_run = false;  ///< Whether that replacement was made.
  TuningOptions tuning{};
  std::uint64_t seed = 0;
  DType dtype = DType::bf16;
  MatmulType matmul = MatmulType::bf16;
  bool asks_for_waves = false;                 ///< Whether the user has split each step into several waves.
  int threads = 0;                             ///< For reading checkpoints. 0 means all cores.
  std::shared_ptr<const StoredRun> resumed{};  ///< Is null unless a stored run goes on.
  bool is_teacher = false;      ///< Whether it is never trained, even if it is opened for a plan.
  bool only_generates = false;  ///< Whether it is opened for `generate`, or for a plan of that.
  /// Whether it is to take images. It also gets its tower if the tuning, an adapter or a stored run needs
  /// that.
  bool needs_tower = false;

  /// Whether a preset stands for its published model even without adapters, and so has that model's format.
  [[nodiscard]] bool takes_preset_as_published() const { return is_teacher || only_generates; }
  /// Whether the model is to be trained, or a plan takes it to be.
  [[nodiscard]] bool is_for_training() const {
    return !is_teacher && !only_generates && (use == ModelUse::training || use == ModelUse::planning);
  }
  [[nodiscard]] bool resumes_version_0_1() const { return began_in_version_0_1(resumed.get()); }
  [[nodiscard]] bool resumes_checkpoint() const { return resumed && resumed->has_checkpoint(); }
};

/// Reads the records of the runs that the options name, as a model or to be resumed. It opens no model yet.
ModelRequest request_model(const Options& options, ModelUse use);

}  // namespace command
