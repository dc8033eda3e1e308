// Opens what the options name: a preset or a folder, with its adapter if it has one, or a checkpoint.
#pragma once

#include <memory>
#include <string>

#include "megatrain/memory/tensor_source.hpp"
#include "training/model/model_origin.hpp"
#include "training/model/tokenizer_folder.hpp"
#include "training/options/options.hpp"

// Declared only: their headers take seconds to compile.
namespace megatrain {
class Architecture;
class Checkpoint;
}  // namespace megatrain

namespace command {

struct OpenedModel {
  std::string name{};  ///< For messages.
  std::shared_ptr<const megatrain::Architecture> architecture{};
  ModelOrigin origin{};
  TokenizerFolder tokenizer{};
  /// Of every tensor. For a checkpoint, it gives only the tensors that the checkpoint lacks.
  megatrain::TensorSource weights{};
  Index added_rows = 0;  ///< Of the vocabulary, for tokens that only the tokenizer had.
  bool pretrained = true;
  /// Why the adapter that a stored run began with cannot be read, if it cannot. `weights` then lacks it.
  std::string adapter_failure{};
};

/// Checks the shape, the adapter and, unless the verb is `plan`, the names and sizes of pretrained weights.
OpenedModel open_model(const Options& options);

/// The model that was saved in the checkpoint.
OpenedModel open_model(const Options& options, const megatrain::Checkpoint& checkpoint);

/// The weights that `origin` began with, without its adapter. New adapters in them change nothing.
megatrain::TensorSource weights_of_base(const ModelOrigin& origin);

}  // namespace command
