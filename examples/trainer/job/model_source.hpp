// The model that the options name: its shape, and where its weights and its tokenizer come from.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "megatrain/io/models/chat_settings.hpp"
#include "megatrain/memory/parameter_store.hpp"
#include "megatrain/models/presets.hpp"
#include "options/options.hpp"

// Declared only: their header takes seconds to compile.
namespace megatrain {
class ModelExport;
class ModelFolder;
}  // namespace megatrain

namespace command {

/// What all families of models have.
struct Shape {
  Index parameters = 0;
  Index layers = 0;
  Index width = 0;
  Index vocabulary = 0;
  Index positions = 0;
};

class ModelSource {
 public:
  /// Checks the shape and, unless the verb is `plan`, the names and sizes of pretrained weights.
  explicit ModelSource(const Options& options);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const megatrain::ModelConfig& config() const { return config_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] bool pretrained() const { return pretrained_; }
  /// Empty for a preset.
  [[nodiscard]] std::filesystem::path folder() const;
  /// Whether text must be tokenized. If not, its bytes are its tokens.
  [[nodiscard]] bool tokenizes() const;

  /// What tells it from other models, wherever its folder lies: its shape, and a sample of its weights.
  [[nodiscard]] std::map<std::string, std::string> traits() const;

  /// Reads the pretrained weights, or draws random ones.
  void set_weights(megatrain::ParameterStore& store, std::uint64_t seed, int threads) const;

  megatrain::ChatSettings chat;  ///< What the training data teaches it, for its exports and checkpoints.

 private:
  std::string name_;
  std::shared_ptr<const megatrain::ModelFolder> folder_;
  megatrain::ModelConfig config_;
  Shape shape_;
  bool pretrained_;
};

/// A `megatrain::ModelExport`.
class Export {
 public:
  /// With `byte_level`, the folder gets a tokenizer whose tokens are bytes.
  Export(const ModelSource& model, megatrain::DType type, bool byte_level, int threads);

  [[nodiscard]] Index bytes() const;
  /// All but the weights: content by name.
  [[nodiscard]] const std::map<std::string, std::string>& files() const;
  /// Throws if `write` would refuse the folder, or if its disk lacks the space.
  void check(const std::filesystem::path& folder) const;
  void write(const megatrain::ParameterStore& store, const std::filesystem::path& folder) const;
  static void remove_leftovers(const std::filesystem::path& folder);

 private:
  std::shared_ptr<const megatrain::ModelExport> export_;
};

}  // namespace command
