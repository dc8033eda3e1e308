// Hugging Face model folders, in and out. This header needs nlohmann/json. See docs/fine-tuning.md.
//
//   const ModelFolder folder(find_model("HuggingFaceTB/SmolLM2-135M"));
//   folder.check_weights();                                       // before memory is allocated
//   const ModelExport result(folder.architecture(), {.source = folder.path()});
//   result.check("run/model");                                    // before time is spent
//   ...                                                           // a trainer for its model()
//   folder.load(trainer.parameters());
//   ...
//   result.write(trainer.parameters(), "run/model");
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/io/models/adapter_folder.hpp"
#include "megatrain/io/models/architecture.hpp"
#include "megatrain/io/models/hub_cache.hpp"
#include "megatrain/io/models/model_export.hpp"
#include "megatrain/io/models/model_weights.hpp"

namespace megatrain {

class ModelFolder {
 public:
  /// It needs config.json alone, so a folder without weights still gives its shape.
  explicit ModelFolder(std::filesystem::path path, const std::vector<Family>& known = families())
      : path_(std::move(path)),
        architecture_(detail::tied_as_stored(
            Architecture(detail::read_config_file(path_), (path_ / detail::config_name).string(), known),
            path_)) {
    take_notes(architecture_.text_config());
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const Architecture& architecture() const { return architecture_; }

  [[nodiscard]] bool has_tokenizer() const { return detail::has_tokenizer(path_); }

  /// Where training this folder differs from what transformers would do: a sentence each, to show the user.
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }

  /// Throws unless the folder has exactly the model's tensors, in their shapes and in types that can be read.
  /// It reads the headers, and the values only of a tied weight that is stored twice.
  void check_weights() const { detail::ModelWeights(path_, architecture_).check_tied_copies(); }

  /// Checks likewise, then sets every tensor of the store but its adapters. Each of at most 16 threads holds
  /// 6 MiB at a time.
  void load(ParameterStore& store, int threads = 0) const {
    const detail::ModelWeights weights(path_, architecture_);
    weights.check_tied_copies();
    weights.load(store, threads);
  }

  /// Checks likewise. The result holds the files open, and gives each value as it is stored, however a run
  /// rounds it.
  [[nodiscard]] TensorSource weights() const {
    const auto weights = std::make_shared<detail::ModelWeights>(path_, architecture_);
    weights->check_tied_copies();
    return [weights](const Param& tensor, Index offset, HostView<float> values) {
      weights->read(tensor, offset, values);
    };
  }

 private:
  void take_notes(const detail::Json& root) {
    for (const char* key : {"attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop"}) {
      if (!detail::is_set(detail::member(root, key))) continue;
      notes_.push_back(detail::concat("config.json sets ", key, ", but training uses no dropout"));
      break;
    }
  }

  std::filesystem::path path_;
  Architecture architecture_;
  std::vector<std::string> notes_;
};

}  // namespace megatrain
