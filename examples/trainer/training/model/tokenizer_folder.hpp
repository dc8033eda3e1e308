// The one folder from which a run takes its tokenizer, its chat templates and its stop tokens.
#pragma once

#include <filesystem>
#include <memory>

namespace command {

/// It is the model's own folder, unless an adapter brings other files. Then it is a temporary folder with the
/// adapter's files laid over the model's, because transformers loads a tokenizer from one folder. That folder
/// holds no weights, and is removed with the last copy of this object.
class TokenizerFolder {
 public:
  /// `model` is empty for a preset, and `adapter` if there is none.
  explicit TokenizerFolder(std::filesystem::path model, const std::filesystem::path& adapter = {});
  TokenizerFolder() = default;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Whether text must be tokenized. If not, its bytes are its tokens.
  [[nodiscard]] bool tokenizes() const;

 private:
  class Temporary;

  std::filesystem::path path_;
  std::shared_ptr<const Temporary> temporary_;
};

}  // namespace command
