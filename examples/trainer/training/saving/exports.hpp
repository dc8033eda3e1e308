// What a run or `export` writes of a model: a `megatrain::ModelExport`, and the weights that go into it.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "megatrain/memory/parameter_store.hpp"
#include "training/model/model_source.hpp"
#include "training/stored/provenance.hpp"

namespace megatrain {
class ModelExport;
}  // namespace megatrain

namespace command {

struct ExportChoices {
  std::string type = "bf16";  ///< As --export names it.
  bool adapter = false;       ///< The adapters alone, instead of the model with them merged.
  bool byte_level = false;    ///< The folder gets a tokenizer whose tokens are bytes.
  bool copies = false;        ///< The model is an export of this type already, so no tensor changes.
  int threads = 0;
};

class Export {
 public:
  /// `model` must outlive it.
  Export(const ModelSource& model, ExportChoices choices);

  /// Its `Provenance::kind`, which is also the name of its folder within a run's.
  [[nodiscard]] const char* name() const { return choices_.adapter ? "adapter" : "model"; }
  /// Its `Provenance::type`.
  [[nodiscard]] std::string type() const { return choices_.adapter ? "fp32" : choices_.type; }
  /// Of all files together, a little too high.
  [[nodiscard]] Index bytes() const;
  /// All but the weights and the record: content by name.
  [[nodiscard]] const std::map<std::string, std::string>& files() const;
  /// Throws if `write` would refuse the folder, or if its disk lacks the space.
  void check(const std::filesystem::path& folder) const;
  /// Without a store, it writes the weights that the model came with. Returns a line for the user. Weights
  /// that are not finite throw `NumericError`.
  [[nodiscard]] std::string write(const std::filesystem::path& folder, Provenance provenance,
                                  const megatrain::ParameterStore* store = nullptr) const;
  static void remove_leftovers(const std::filesystem::path& folder);

 private:
  [[nodiscard]] megatrain::TensorSource values(const megatrain::ParameterStore* store,
                                               megatrain::DType computed) const;

  const ModelSource* model_;
  ExportChoices choices_;
  std::set<std::string> unchanged_;  // The tensors that are still as the model's folder has them.
  std::shared_ptr<const megatrain::ModelExport> export_;
};

}  // namespace command
