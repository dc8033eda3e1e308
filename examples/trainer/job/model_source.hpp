// The model that the options name: its shape, what of it is trained, and where its weights and its tokenizer
// come from.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "job/model_origin.hpp"
#include "megatrain/io/models/chat_settings.hpp"
#include "megatrain/memory/tensor_source.hpp"
#include "megatrain/models/language_model.hpp"
#include "options/options.hpp"

// Declared only: their headers take seconds to compile.
namespace megatrain {
class Architecture;
class Checkpoint;
}  // namespace megatrain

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

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const megatrain::Architecture& architecture() const { return *architecture_; }
  [[nodiscard]] const ModelOrigin& origin() const { return origin_; }
  /// With its adapters and frozen parameters.
  [[nodiscard]] megatrain::LanguageModel model() const;
  [[nodiscard]] const std::vector<megatrain::Layout>& layouts() const { return layouts_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] float router_loss() const { return router_loss_; }
  [[nodiscard]] bool pretrained() const { return pretrained_; }
  [[nodiscard]] bool has_adapters() const { return origin_.tuning.lora.has_value(); }
  [[nodiscard]] bool has_frozen_weights() const;
  /// Of its tokenizer. Empty for a preset.
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  /// Whether text must be tokenized. If not, its bytes are its tokens.
  [[nodiscard]] bool tokenizes() const;

  /// Of every tensor, before any step: read from files that it holds open, or drawn.
  [[nodiscard]] const megatrain::TensorSource& weights() const { return weights_; }

  megatrain::ChatSettings chat;  ///< What the training data teaches it, for its exports and checkpoints.

 private:
  void open(const Options& options);
  void open(const Options& options, const megatrain::Checkpoint& checkpoint);
  /// Lays `origin_.adapter` over the weights, and returns its tuning.
  megatrain::Tuning apply_adapter(bool warns);

  std::string name_;
  std::filesystem::path folder_;
  std::shared_ptr<const megatrain::Architecture> architecture_;
  ModelOrigin origin_;
  std::vector<megatrain::Layout> layouts_;
  megatrain::TensorSource weights_;
  Shape shape_;
  float router_loss_ = 0;
  bool pretrained_ = true;
  bool fp8_;
};

/// Of all families.
std::vector<std::string> preset_names();

/// Calls `use` with the checkpoint that `path` is, or with the newest sound one of the run that it is.
/// Returns false if it is neither.
bool use_checkpoint(const std::filesystem::path& path,
                    const std::function<void(const megatrain::Checkpoint&)>& use);

}  // namespace command
