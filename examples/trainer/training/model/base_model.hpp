// Finds and opens the preset or the folder that a run begins from.
#pragma once

#include <filesystem>
#include <memory>

#include "megatrain/io/models/model_folder.hpp"
#include "training/events/listener.hpp"
#include "training/model/model_request.hpp"

namespace command {

/// A model as its folder or its preset has it, before an adapter or an option changes it.
struct BaseModel {
  megatrain::Architecture architecture;
  std::filesystem::path folder{};                              ///< Is empty for a preset.
  std::shared_ptr<const megatrain::ModelFolder> pretrained{};  ///< Is null if the weights are drawn.
};

/// Reads the config of the preset or the folder, and no weights yet.
BaseModel find_base(const ModelRequest& request);

/// Checks the weights of what `find_base` has `found`. A plan reads no weights, so they need not be there.
BaseModel open_base(const BaseModel& found, bool has_tower, const ModelRequest& request, Listener& listener);

megatrain::ModelFolder with_open_weights(const megatrain::ModelFolder& folder, Listener& listener);

/// What a folder's reader had to guess or pass over matters only to someone who trains the model.
void warn_of_folder(const Words& remarks, const ModelRequest& request, Listener& listener);

}  // namespace command
