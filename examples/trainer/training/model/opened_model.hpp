// Opens the files of a model: a preset or a folder, with its adapter if it has one, or a checkpoint.
// `ModelSource` is built on the result.
#pragma once

#include <memory>
#include <string>

#include "megatrain/memory/encoded_source.hpp"
#include "training/events/listener.hpp"
#include "training/model/model_origin.hpp"
#include "training/model/model_request.hpp"
#include "training/model/tokenizer_folder.hpp"

// These are only declared, since their headers take seconds to compile.
namespace megatrain {
class Architecture;
class Checkpoint;
class ModelFolder;
}  // namespace megatrain

namespace command {

struct OpenedModel {
  std::string name{};  ///< What messages call the model.
  std::shared_ptr<const megatrain::Architecture> architecture{};
  /// The base as its folder or its preset describes it. This says whether there is a tower to add.
  std::shared_ptr<const megatrain::Architecture> published{};
  ModelOrigin origin{};
  /// The folder `origin.model`, whose weights are opened once, unless the use is planning. It is null for
  /// drawn weights, and for a checkpoint that has all tensors.
  std::shared_ptr<const megatrain::ModelFolder> base{};
  TokenizerFolder tokenizer{};
  /// Gives every tensor's values. For a checkpoint, it gives only those of the tensors that are not stored.
  megatrain::TensorSource weights{};
  /// Gives the codes and scales of a quantized base, or of pooled experts. It is empty if there are none to
  /// read.
  megatrain::EncodedSource encoded_weights{};
  megatrain::EncodingChoice encoding{};  ///< Is empty if all frozen matrices are plain.
  Index added_rows = 0;  ///< The vocabulary's last rows, for tokens that only the tokenizer had.
  bool pretrained = true;
  /// If the adapter that a stored run began with cannot be read, this says why. `weights` then lacks it.
  std::string adapter_failure{};
};

/// Opens the preset or the folder that `request` names.
OpenedModel open_model(const ModelRequest& request, Listener& listener);

/// Opens the model that was saved in `checkpoint`, and the base and the adapter that it needs.
OpenedModel open_saved_model(const ModelRequest& request, const megatrain::Checkpoint& checkpoint,
                             Listener& listener);

/// Returns the folder `origin.model`, which must not be empty.
megatrain::ModelFolder folder_of_base(const OpenedModel& model);

/// Gives the weights that `model` began with, without its adapter. Adapters get the values of new ones,
/// which change nothing.
megatrain::TensorSource weights_of_base(const OpenedModel& model);

}  // namespace command
