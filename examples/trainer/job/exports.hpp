// What a run or `export` writes of a model: a `megatrain::ModelExport`, and the weights that go into it.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "job/model_source.hpp"
#include "megatrain/memory/parameter_store.hpp"

namespace megatrain {
class ModelExport;
}  // namespace megatrain

namespace command {

struct ExportChoices {
  std::string type = "bf16";  ///< As --export names it.
  bool adapter = false;       ///< The adapters alone, instead of the model with them merged.
  bool byte_level = false;    ///< The folder gets a tokenizer whose tokens are bytes.
  int threads = 0;
};

class Export {
 public:
  /// `model` must outlive it.
  Export(const ModelSource& model, ExportChoices choices);

  /// Of its folder within a run's.
  [[nodiscard]] const char* name() const { return choices_.adapter ? "adapter" : "model"; }
  [[nodiscard]] Index bytes() const;
  /// All but the weights: content by name.
  [[nodiscard]] const std::map<std::string, std::string>& files() const;
  /// Throws if `write` would refuse the folder, or if its disk lacks the space.
  void check(const std::filesystem::path& folder) const;
  /// Without a store, it writes the weights that the model came with. Returns a line for the user.
  [[nodiscard]] std::string write(const std::filesystem::path& folder,
                                  const megatrain::ParameterStore* store = nullptr) const;
  static void remove_leftovers(const std::filesystem::path& folder);

 private:
  const ModelSource* model_;
  ExportChoices choices_;
  std::shared_ptr<const megatrain::ModelExport> export_;
};

}  // namespace command
