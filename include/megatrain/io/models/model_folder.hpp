// Hugging Face model folders, in and out, plain or quantized. This header needs nlohmann/json. See
// docs/library.md.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/encodings/builtin.hpp"
#include "megatrain/io/models/adapter_folder.hpp"
#include "megatrain/io/models/architecture.hpp"
#include "megatrain/io/models/hub_cache.hpp"
#include "megatrain/io/models/model_export.hpp"
#include "megatrain/io/models/model_weights.hpp"
#include "megatrain/io/models/published_encodings.hpp"
#include "megatrain/io/models/weights_fingerprint.hpp"

namespace megatrain {

/// A folder's weights, for `ParameterStore::fill`. Both sources hold its files open.
struct FolderWeights {
  /// Gives each value as it is stored, however a run rounds it. A quantized weight is expanded exactly.
  TensorSource values;
  /// Gives the codes and scales of the quantized weights, without expanding them.
  EncodedSource encoded;
};

/// A model's folder. The same calls serve a plain folder and a quantized one, whose frozen matrices then stay
/// in their published format. The object holds only the config, and each call opens the weights anew. Opening
/// takes seconds for the largest models, so `opened` gives a folder that does it once.
///
///     const ModelFolder folder(find_model("HuggingFaceTB/SmolLM2-135M"));
///     folder.check_weights();                                  // before memory is allocated
///     const LanguageModel model = folder.model<Backend>({.lora = Lora{.rank = 16}});
///     const ModelExport result(folder.architecture(), folder.export_options(model));
///     result.check("run/model");                               // before time is spent
///     ...                                                      // a trainer for that model
///     folder.load(trainer.parameters());
///     ...
///     result.write(trainer.parameters(), "run/model");
class ModelFolder {
 public:
  /// It needs config.json alone, so a folder without weights still gives its shape. A quantization that is
  /// not implemented is refused here.
  explicit ModelFolder(std::filesystem::path path, const std::vector<Family>& known = families())
      : path_(std::move(path)),
        architecture_(detail::tied_as_stored(
            Architecture(detail::read_config_file(path_), (path_ / detail::config_name).string(), known),
            path_)),
        quantization_(detail::folder_quantization(path_, architecture_)) {}

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const Architecture& architecture() const { return architecture_; }
  [[nodiscard]] bool has_tokenizer() const { return detail::has_tokenizer(path_); }

  /// The same folder, whose model has its tower and so takes images: see `Architecture::with_tower`. Without
  /// this, the model is the text's alone, and exports carry the tower along. Call it before `opened`.
  [[nodiscard]] ModelFolder with_tower() const {
    if (architecture_.has_tower()) return *this;
    ModelFolder folder = *this;
    folder.architecture_ = architecture_.with_tower();
    folder.held_weights_ = nullptr;
    return folder;
  }

  /// The same folder, with its weights checked as by `check_weights` and held open. Its calls, and exports
  /// that are made with its `export_options`, all read those same files.
  [[nodiscard]] ModelFolder opened(const ByteProgress& progress = {}) const {
    ModelFolder folder = *this;
    folder.held_weights_ = open();
    folder.held_weights_->check_values(0, progress);
    return folder;
  }

  /// For `ExportOptions::opened_base`. It is null unless the folder is `opened`.
  [[nodiscard]] const std::shared_ptr<const detail::ModelWeights>& held_weights() const {
    return held_weights_;
  }

  /// Where training this folder differs from what transformers would do: a sentence each, to show the user.
  [[nodiscard]] std::vector<std::string> notes() const {
    std::vector<std::string> notes;
    const detail::Json config = architecture_.text_config();
    for (const char* key : {"attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop"}) {
      if (!detail::is_set(detail::member(config, key))) continue;
      notes.push_back(detail::concat("config.json sets ", key, ", but training uses no dropout"));
      break;
    }
    const detail::Json tower = architecture_.tower_config();
    if (detail::is_set(detail::member(tower, "attention_dropout")))
      notes.emplace_back("config.json sets attention_dropout for the tower, but training uses no dropout");
    if (const std::string scale = first_activation_scale(); !scale.empty()) {
      notes.push_back(
          detail::concat("the folder's scales for activations, such as '", scale,
                         "', are unused: they are for inference, and only weights are read quantized"));
    }
    return notes;
  }

  /// The model with this tuning, for a trainer that computes in `T` on a backend `B`. Its frozen matrices
  /// have the folder's `encoding`, and `tuning.encoding` decides only about those that the folder has plain.
  /// `extras` are those of an adapter that the model starts from.
  template <Backend B, class T = bf16>
  [[nodiscard]] LanguageModel model(Tuning tuning = {}, const AdapterExtras& extras = {}) const {
    tuning.encoding = encoding(std::move(tuning.encoding), extras);
    if (tuning.encoding && tuning.expanders.empty()) tuning.expanders = builtin_expanders<B, T>();
    LanguageModel tuned = adapted_architecture(architecture_, extras).model();
    tuned.tuning = std::move(tuning);
    return tuned;
  }

  /// A `Tuning::encoding` that keeps each quantized matrix in the format that it is stored in, and leaves the
  /// plain ones to `otherwise`. For a plain folder it is `otherwise` itself. If the weights are not there, it
  /// follows config.json, which is enough for a plan.
  [[nodiscard]] EncodingChoice encoding(EncodingChoice otherwise = {},
                                        const AdapterExtras& extras = {}) const {
    if (quantization_.method.empty()) return otherwise;
    const TensorList tensors = tensors_in(architecture_.layouts());
    try {
      const auto weights = open();
      return detail::choice_of_published(tensors, detail::stored_encodings(*weights, extras), otherwise);
    } catch (const IoError&) {
      const EncodingChoice expected = detail::expected_encodings(quantization_);
      const auto published = [&](const Param& tensor) { return expected(tensor).as_published(); };
      return detail::choice_of_published(tensors, published, otherwise);
    }
  }

  /// The options with which an export of `tuned` keeps this folder's tokenizer, and the bytes of all tensors
  /// that training leaves as they are.
  [[nodiscard]] ExportOptions export_options(const LanguageModel& tuned,
                                             const AdapterExtras& extras = {}) const {
    return {.source = path_,
            .base = path_,
            .unchanged = unchanged_tensors(tuned.layouts(), extras),
            .extras = extras,
            .opened_base = held_weights_};
  }

  /// Throws unless the folder has exactly the model's tensors, in their shapes and in types that can be read.
  /// It reads the headers, the scales of quantized weights, and a tied weight if that is stored twice.
  void check_weights() const { open()->check_values(); }

  /// Checks likewise, then sets every tensor of the store but its adapters. Each of at most 16 threads holds
  /// a few MiB at a time. AWQ and GPTQ also hold the codes of the matrices that are being read.
  void load(ParameterStore& store, int threads = 0) const {
    const auto weights = open();
    weights->check_values(threads);
    weights->load(store, threads);
  }

  /// Checks likewise, and opens the weights for reading.
  [[nodiscard]] FolderWeights open_weights() const {
    const auto weights = open();
    weights->check_values();
    return {.values = std::bind_front(&detail::ModelWeights::read, weights),
            .encoded = std::bind_front(&detail::ModelWeights::read_encoded, weights)};
  }

  /// The `values` of `open_weights`.
  [[nodiscard]] TensorSource weights() const { return open_weights().values; }

  /// Reads all of the text model's weights, and gives a hash that changes with each of their bits. For a
  /// plain folder it is their `exact_fingerprint`. A quantized weight counts by its stored bytes.
  [[nodiscard]] std::uint64_t fingerprint(int threads = 0, const ByteProgress& progress = {}) const {
    return fingerprint_of(/*tower=*/false, threads, progress);
  }

  /// The same for the weights of the tower. It is 0 unless the folder is `with_tower`.
  [[nodiscard]] std::uint64_t tower_fingerprint(int threads = 0, const ByteProgress& progress = {}) const {
    return fingerprint_of(/*tower=*/true, threads, progress);
  }

 private:
  [[nodiscard]] std::uint64_t fingerprint_of(bool tower, int threads, const ByteProgress& progress) const {
    // 1. Sort the tensors by how they are stored. Several may lie in one quantized weight.
    const auto weights = open();
    const auto element_bytes = [&](const Param& tensor) {
      return detail::element_bytes(weights->sources().at(tensor.name).stored->components.front()->type);
    };
    std::vector<Param> plain;
    std::set<const detail::StoredWeight*> quantized;
    Index bytes = 0;
    for (const Param& tensor : tensors_in(architecture_.layouts())) {
      if (tensor.is_in_tower != tower) continue;
      const detail::StoredWeight* stored = weights->sources().at(tensor.name).stored;
      if (!stored->quantized) {
        plain.push_back(tensor);
        bytes += tensor.size() * element_bytes(tensor);
      } else if (quantized.insert(stored).second) {
        for (const StoredTensor* component : stored->components) bytes += component->bytes;
      }
    }

    // 2. Read each of their bytes once.
    detail::ProgressCounter counter(progress, bytes);
    const auto read = [&](const Param& tensor, Index offset, HostView<float> values) {
      weights->read(tensor, offset, values);
      counter.add(values.size * element_bytes(tensor));
    };
    const std::uint64_t sum =
        exact_fingerprint(plain, read, threads) + weights->stored().fingerprint(quantized, threads, counter);
    counter.finish();
    return sum;
  }

  [[nodiscard]] std::shared_ptr<const detail::ModelWeights> open() const {
    return held_weights_ ? held_weights_ : std::make_shared<const detail::ModelWeights>(path_, architecture_);
  }

  /// Empty if there is none, or if the weights cannot be read. Whatever needs them will report that.
  [[nodiscard]] std::string first_activation_scale() const {
    if (quantization_.method.empty()) return "";
    try {
      const auto reader = held_weights_
                              ? held_weights_->stored().reader()
                              : std::make_shared<const SafetensorsReader>(detail::weights_file(path_));
      for (const StoredTensor& tensor : reader->tensors()) {
        if (detail::is_activation_scale(tensor.name)) return tensor.name;
      }
      return "";
    } catch (const Error&) {
      return "";
    }
  }

  std::filesystem::path path_;
  Architecture architecture_;
  detail::Quantization quantization_;
  std::shared_ptr<const detail::ModelWeights> held_weights_;
};

}  // namespace megatrain
