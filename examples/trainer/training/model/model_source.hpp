// The model that the options name: its shape, what of it is trained, and where its weights and its tokenizer
// come from.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "megatrain/io/models/chat_settings.hpp"
#include "megatrain/memory/tensor_source.hpp"
#include "megatrain/models/language_model.hpp"
#include "training/model/opened_model.hpp"
#include "training/options/options.hpp"

namespace command {

/// What all families of models have.
struct Shape {
  Index parameters = 0;  ///< Without adapters.
  Index trainable = 0;   ///< With them.
  Index active = 0;      ///< The parameters that a token passes.
  Index layers = 0;
  Index width = 0;
  Index vocabulary = 0;
  Index positions = 0;
  bool learns_positions = false;  ///< So that it has no others.
  Index yarn_base = 0;            ///< The positions that --yarn multiplies, or 0 if it cannot.
  Index added_rows = 0;           ///< Of the vocabulary, for tokens that only the tokenizer had.
  Index trainable_matrices = 0;   ///< The parameters among `trainable` that lie in the blocks' matrices.
};

class ModelSource {
 public:
  /// Checks the shape, the adapter, the globs and, unless the verb is `plan`, the names and sizes of
  /// pretrained weights. With a `checkpoint`, which must outlive it, it is the model that was saved there.
  explicit ModelSource(const Options& options, const megatrain::Checkpoint* checkpoint = nullptr);

  [[nodiscard]] const std::string& name() const { return opened_.name; }
  /// With the changes that the options and the adapter make: vocabulary, positions and an untied head.
  [[nodiscard]] const megatrain::Architecture& architecture() const { return *opened_.architecture; }
  [[nodiscard]] const ModelOrigin& origin() const { return opened_.origin; }
  /// With its adapters and frozen parameters.
  [[nodiscard]] megatrain::LanguageModel model() const;
  [[nodiscard]] const std::vector<megatrain::Layout>& layouts() const { return layouts_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] float router_loss() const { return router_loss_; }
  [[nodiscard]] bool pretrained() const { return opened_.pretrained; }
  [[nodiscard]] bool has_adapters() const { return origin().tuning.lora.has_value(); }
  [[nodiscard]] bool has_frozen_weights() const;
  /// The folder with its tokenizer, templates and stop tokens. It is empty for a preset. It need not hold
  /// weights: `origin` says where those are.
  [[nodiscard]] const std::filesystem::path& folder() const { return opened_.tokenizer.path(); }
  /// Whether text must be tokenized. If not, its bytes are its tokens.
  [[nodiscard]] bool tokenizes() const { return opened_.tokenizer.tokenizes(); }

  /// Of every tensor, before any step: read from files that it holds open, or drawn.
  [[nodiscard]] const megatrain::TensorSource& weights() const { return opened_.weights; }
  /// Of the same tensors, for the base model alone: the adapters in them change nothing.
  [[nodiscard]] megatrain::TensorSource base_weights() const { return weights_of_base(origin()); }

  /// Whether a stored run goes on without the adapter that it began with. `weights` is then right only for
  /// the frozen tensors, and the checkpoint has all others.
  [[nodiscard]] bool adapter_is_gone() const { return !opened_.adapter_failure.empty(); }
  /// Throws if `adapter_is_gone`. Call it before computing with the model that the run began with.
  void require_starting_weights() const;

  /// Makes a run with adapters also train the rows of those `markers` that the model has never learnt.
  /// `markers` are the added tokens that the training data holds, by id. Call it before anything is planned.
  void train_markers(const std::map<Index, std::string>& markers, const Options& options);

  megatrain::ChatSettings chat;  ///< What the training data teaches it, for its exports and checkpoints.

 private:
  void choose_router_loss(const Options& options);
  /// Derives the layouts, and the number of trained parameters, from the tuning.
  void apply_tuning();
  /// The checkpoint's weights, and the frozen ones that it lacks. Throws if those are not the run's.
  [[nodiscard]] megatrain::TensorSource weights_with(const megatrain::Checkpoint& checkpoint,
                                                     const Options& options) const;

  OpenedModel opened_;
  std::vector<megatrain::Layout> layouts_;
  Shape shape_;
  float router_loss_ = 0;
  bool fp8_;
};

/// Of all families.
std::vector<std::string> preset_names();

/// Calls `use` with the checkpoint that `path` is, or with the newest sound one of the run that it is.
/// Returns false if it is neither.
bool use_checkpoint(const std::filesystem::path& path,
                    const std::function<void(const megatrain::Checkpoint&)>& use);

}  // namespace command
