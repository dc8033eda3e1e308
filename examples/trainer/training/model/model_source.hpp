// The model of a run, before any memory is allocated for it.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "megatrain/io/models/chat_settings.hpp"
#include "megatrain/memory/tensor_source.hpp"
#include "megatrain/models/language_model.hpp"
#include "training/events/listener.hpp"
#include "training/model/model_request.hpp"
#include "training/model/opened_model.hpp"

namespace command {

/// The sizes that models of all families have. Only the trainable parameters include the tower's.
struct ModelShape {
  Index parameters = 0;          ///< All parameters but those of adapters.
  Index trainable = 0;           ///< The parameters that are not frozen, those of adapters included.
  Index trainable_matrices = 0;  ///< The trainable parameters that lie in the blocks' matrices.
  Index active = 0;              ///< The parameters that one token passes, which are fewer in a mixture.
  Index layers = 0;
  Index width = 0;
  Index vocabulary = 0;
  Index added_rows = 0;  ///< The vocabulary's last rows, for tokens that only the tokenizer had.
  Index positions = 0;
  bool learns_positions = false;  ///< Whether it has a table of positions, and so cannot go beyond them.
  Index index_top_k = 0;  ///< The longest sequence that its sparse attention sees whole, or 0 without that.
  Index yarn_base = 0;    ///< The positions that --yarn multiplies, or 0 if --yarn cannot be used.
  Index tower_parameters = 0;  ///< Without those of adapters. It is 0 while the model goes without its tower.
  Index trainable_in_tower = 0;

  /// The longest sequence that the command chooses by itself.
  [[nodiscard]] Index longest_sequence() const {
    return index_top_k > 0 && index_top_k < positions ? index_top_k : positions;
  }
};

/// What data must know of a model to give it images.
struct ImageInput {
  megatrain::PatchGrid grid{};
  megatrain::Token image_token = 0;
  std::string model_type{};  ///< That of the whole vision-language model.
};

/// Says what a model is, which of its tensors are trained, and where its weights and its tokenizer come from.
/// It never changes. It holds files open and reads weights only when asked, so it takes little memory.
///
///     const ModelSource model(request_model(options, ModelUse::inference), nullptr, listener);
///     engine.fill(model.weights());
class ModelSource {
 public:
  /// Checks the shape, the adapter and the globs. Unless the use is planning, it also checks the names and
  /// sizes of pretrained weights. With a `checkpoint`, which must outlive this object, the model is the one
  /// that was saved there.
  ModelSource(ModelRequest request, const megatrain::Checkpoint* checkpoint, Listener& listener);

  /// Returns this model as it is to be trained on some data. Its exports get the data's `chat` settings. If
  /// it has adapters, it also trains the rows of those `markers` that it has never learnt; see
  /// untrained_markers.hpp.
  [[nodiscard]] ModelSource adapted_to_data(const megatrain::ChatSettings& chat,
                                            const std::map<Index, std::string>& markers,
                                            Listener& listener) const;

  /// Returns this model with its tower, for which its files are opened again. Throws `UsageError` unless it
  /// `takes_images`.
  [[nodiscard]] ModelSource with_tower(Listener& listener) const;
  /// Returns whether `language_model` has the tower.
  [[nodiscard]] bool has_tower() const { return origin().has_tower; }
  /// Returns whether it has a tower, or can be given one.
  [[nodiscard]] bool takes_images() const;
  /// Throws `UsageError` unless it `takes_images`.
  [[nodiscard]] ImageInput image_input() const;

  [[nodiscard]] const ModelRequest& request() const { return request_; }
  /// Returns the name by which messages call the model.
  [[nodiscard]] const std::string& name() const { return opened_.name; }
  [[nodiscard]] const ModelOrigin& origin() const { return opened_.origin; }
  [[nodiscard]] bool pretrained() const { return opened_.pretrained; }
  [[nodiscard]] bool is_of_checkpoint() const { return checkpoint_ != nullptr; }
  /// Returns the folder `origin().model`, or null if none of its weights are needed.
  [[nodiscard]] const megatrain::ModelFolder* base() const { return opened_.base.get(); }

  /// Includes the changes that the options and the adapter make: vocabulary, positions and an untied head.
  [[nodiscard]] const megatrain::Architecture& architecture() const { return *opened_.architecture; }
  /// Returns what a trainer takes: the layers, with their adapters, frozen tensors and router loss.
  [[nodiscard]] megatrain::LanguageModel language_model() const;
  /// Returns one layout for each tile of `language_model`.
  [[nodiscard]] const std::vector<megatrain::Layout>& layouts() const { return layouts_; }
  [[nodiscard]] const ModelShape& shape() const { return shape_; }
  /// Returns the weight of the experts' load-balancing loss.
  [[nodiscard]] float router_loss() const { return router_loss_; }
  [[nodiscard]] bool has_adapters() const { return origin().tuning.lora.has_value(); }
  [[nodiscard]] bool has_frozen_weights() const;

  /// Returns the folder with the tokenizer, the chat templates, the stop tokens and the image processor,
  /// which is empty for a preset. That folder need not hold the weights: `origin` says where those are.
  [[nodiscard]] const std::filesystem::path& folder() const { return opened_.tokenizer.path(); }
  /// Returns whether text must be tokenized. If not, its bytes are its tokens.
  [[nodiscard]] bool tokenizes() const { return opened_.tokenizer.tokenizes(); }
  /// Returns the template and the stop tokens that the training data teaches.
  [[nodiscard]] const megatrain::ChatSettings& chat() const { return chat_; }

  /// Gives every tensor's values before the first step. They are read from files, or drawn from the seed.
  [[nodiscard]] const megatrain::TensorSource& weights() const { return opened_.weights; }
  /// Gives the published bytes of a quantized base's matrices, which a store then takes in place of
  /// `weights`.
  [[nodiscard]] const megatrain::EncodedSource& encoded_weights() const { return opened_.encoded_weights; }
  /// Gives the values that a store has once it was filled with `weights`, which --frozen-format may round.
  [[nodiscard]] megatrain::TensorSource held_weights() const;
  /// Gives the tensors of `weights` for the base model alone: their adapters are new ones, which change
  /// nothing.
  [[nodiscard]] megatrain::TensorSource base_weights() const { return weights_of_base(opened_); }
  /// Returns what tells the weights of the base's text model from all others. The first call reads them all.
  [[nodiscard]] const std::string& base_fingerprint(Listener& listener) const;
  /// Returns the same for the base's tower. It is empty unless the model has a tower from a folder.
  [[nodiscard]] const std::string& tower_fingerprint(Listener& listener) const;

  /// Returns whether `fingerprint` was taken of this base's values, as it was of a quantized folder before
  /// runs had --frozen-format. For such a folder, this reads and expands all weights.
  [[nodiscard]] bool has_expanded_fingerprint(const std::string& fingerprint, Listener& listener) const;

  /// Returns whether a stored run goes on without the adapter that it began with. `weights` is then right
  /// only for the frozen tensors, and the checkpoint has all others.
  [[nodiscard]] bool adapter_is_gone() const { return !opened_.adapter_failure.empty(); }
  /// Throws if `adapter_is_gone`. Call this before computing with the model that the run began with.
  void require_starting_weights() const;

 private:
  [[nodiscard]] megatrain::Architecture published_with_tower() const;
  [[nodiscard]] float choose_router_loss() const;
  void derive_layouts();
  void require_matrices_for_format() const;
  void leave_overflows_plain(Listener& listener);
  void require_something_to_train() const;
  void require_frozen_tensors_of_adapter() const;
  [[nodiscard]] megatrain::TensorSource weights_with(const megatrain::Checkpoint& checkpoint) const;

  ModelRequest request_;
  const megatrain::Checkpoint* checkpoint_;
  OpenedModel opened_;
  std::vector<megatrain::Layout> layouts_;
  ModelShape shape_;
  float router_loss_ = 0;
  // Only frozen tensors are encoded, so a model that is not trained may need this.
  bool freezes_all_ = false;
  megatrain::ChatSettings chat_;
  // These caches are empty until they are needed. Copies share them, since they have the same base.
  std::shared_ptr<std::string> base_fingerprint_ = std::make_shared<std::string>();
  std::shared_ptr<std::string> tower_fingerprint_ = std::make_shared<std::string>();
};

}  // namespace command
