// What a follower opens by itself, because rank 0 cannot send it.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "training/engine/device.hpp"
#include "training/support/notes.hpp"

namespace command {

/// A follower's own side of a run. The follower reads the model's files, but never the data.
struct FollowerSetup {
  std::shared_ptr<Device> device{};
  /// The batch's shape and all else that depends on the data is left open here, and comes from rank 0.
  EngineOptions engine;
  WeightSource weights{};
  WeightSource frozen_weights{};  ///< Those of the engine's frozen model, if it has one.
  TeacherHeadSource teacher_head{};
  std::filesystem::path disk_folder{};
  /// Returns the traits that must equal rank 0's. It may read all weights, so it is called only on demand.
  std::function<Notes()> traits{};
  /// Returns the same setup for models that have their towers. Only rank 0 learns whether there are images.
  std::function<FollowerSetup()> with_towers{};
};

}  // namespace command
