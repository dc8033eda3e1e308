// The one folder from which a run takes its tokenizer, its chat templates and its stop tokens.
#pragma once

#include <filesystem>
#include <memory>

namespace command {

/// The folder is the model's own, unless an adapter brings other files. It is then a temporary folder with
/// the adapter's files laid over the model's, because transformers loads a tokenizer from a single folder.
/// The temporary folder holds no weights, and is removed with the last copy of this object.
class TokenizerFolder {
 public:
  /// `model` is empty for a preset. `adapter` is empty if there is none.
  explicit TokenizerFolder(std::filesystem::path model, const std::filesystem::path& adapter = {});
  TokenizerFolder() = default;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Returns whether text must be tokenized. If not, its bytes are its tokens.
  [[nodiscard]] bool tokenizes() const;

 private:
  class Temporary;

  std::filesystem::path path_;
  std::shared_ptr<const Temporary> temporary_;
};

}  // namespace command
