// What an export keeps of the folder that the model's weights came from: its names, the types and the
// quantized bytes of unchanged tensors, and the tensors that are no part of the model. This header needs
// nlohmann/json.
#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/io/models/export_options.hpp"
#include "megatrain/io/models/folder_files.hpp"
#include "megatrain/io/models/model_weights.hpp"
#include "megatrain/io/safetensors_writer.hpp"

namespace megatrain::detail {

/// It holds the base's files open, so the folder may change or go. Without a base it keeps nothing.
class ExportBase {
 public:
  ExportBase() = default;

  ExportBase(const Architecture& architecture, const ExportOptions& options) {
    if (architecture.has_tower() && options.base.empty() &&
        (options.from_scratch || options.source.empty())) {
      use_loaded_names(architecture);
      return;
    }
    const bool carries = architecture.carries() && (architecture.wrapped() || !options.base.empty());
    const bool has_unchanged = !options.base.empty() && !options.unchanged.empty();
    if (!carries && !has_unchanged) return;
    const bool is_open =
        options.opened_base && options.opened_base->architecture().has_tower() == architecture.has_tower();
    weights_ = is_open ? options.opened_base : open(architecture, options);
    writer_options_.carried_from = weights_->stored().reader();

    const Architecture& stored = weights_->architecture();
    const TensorList tensors = tensors_in(architecture.layouts());
    if (has_unchanged && !options.all_plain) keep_quantized(stored, tensors, options.unchanged);
    if (has_unchanged && options.type == DType::bf16) keep_types(architecture, tensors, options.unchanged);
    if (carries || is_quantized()) keep_names(architecture);
    if (carries) carry_others();
  }

  /// Hands the names, the types and the copied tensors over to the writer of the export's weights.
  [[nodiscard]] SafetensorsOptions take_writer_options() { return std::move(writer_options_); }

  /// The export's `quantization_config`. It is null if all weights are written plain.
  [[nodiscard]] const Json& quantization_config() const { return quantization_config_; }

  /// The tensors that are written from values: the model's own without those whose bytes are copied,
  /// and the base's other weights if they are quantized and the export is not.
  [[nodiscard]] std::vector<Param> written(const TensorList& of_model) const {
    std::vector<Param> tensors;
    for (const Param& tensor : of_model) {
      if (!copied_.contains(tensor.name)) tensors.push_back(tensor);
    }
    for (const auto& [name, weight] : expanded_others_) tensors.push_back({name, weight->shape()});
    return tensors;
  }

  /// Reads one of the `written` tensors. The model's own come from `model`.
  void read(const TensorSource& model, const Param& tensor, Index offset, HostView<float> values) const {
    const auto other = expanded_others_.find(tensor.name);
    if (other == expanded_others_.end()) {
      model(tensor, offset, values);
    } else {
      weights_->stored().read(*other->second, offset, values);
    }
  }

 private:
  /// The folder's own config describes its weights, since the export's tables may have grown.
  static std::shared_ptr<const ModelWeights> open(const Architecture& exported,
                                                  const ExportOptions& options) {
    const std::filesystem::path& folder = options.base.empty() ? options.source : options.base;
    const Architecture stored(read_config_file(folder), (folder / config_name).string(), {exported.family()});
    return std::make_shared<const ModelWeights>(
        folder, tied_as_stored(exported.has_tower() ? stored.with_tower() : stored, folder));
  }

  /// A vision-language model without a base is written as transformers holds it.
  void use_loaded_names(const Architecture& architecture) {
    const auto rename = [&, this](const std::string& name) {
      writer_options_.renamed[name] = architecture.loaded_name(name);
    };
    for (const Param& tensor : tensors_in(architecture.layouts())) rename(tensor.name);
    for (const auto& slice : architecture.composition().fused) rename(slice.second.name);
  }

  [[nodiscard]] bool is_quantized() const { return !copied_.empty(); }

  void copy(const StoredWeight& weight) {
    for (const StoredTensor* component : weight.components) writer_options_.carried.push_back(*component);
  }

  /// Copies the quantized weights that have not changed, if transformers can then load the folder.
  void keep_quantized(const Architecture& stored, const TensorList& tensors,
                      const std::set<std::string>& unchanged) {
    const Quantization& quantization = weights_->stored().quantization();
    if (!is_set(stored.quantization_config()) || !quantization.loads_in_transformers) return;
    // Where transformers may transpose experts as it loads them, it drops their scales when it expands them.
    if (stored.wrapped() && stored.family().wrapper_transposes_experts) return;

    // 1. Sort the quantized tensors into those that keep their bytes, and those that become plain.
    std::set<std::string> copied;
    std::set<const StoredWeight*> kept;
    std::vector<std::string> plain_modules;  // As transformers names them.
    std::set<std::string> stored_plain_modules;
    for (const Param& tensor : tensors) {
      const auto found = weights_->sources().find(tensor.name);
      if (found == weights_->sources().end() || !found->second.stored->quantized) continue;
      if (unchanged.contains(tensor.name) && found->second.shape == tensor.shape) {
        copied.insert(tensor.name);
        kept.insert(found->second.stored);
        continue;
      }
      // transformers converts the experts of all layers alike, so no config can say that some are plain.
      if (quantization.plain_module_keys.empty() || stored.composition().fused.contains(tensor.name)) return;
      plain_modules.push_back(stored.loaded_name(module_of(tensor.name)));
      stored_plain_modules.insert(module_of(found->second.stored->name));
    }
    if (kept.empty()) return;

    // 2. Copy them in the folder's order, with the activations' scales that their modules expect.
    copied_ = std::move(copied);
    for (const StoredWeight& weight : weights_->stored().weights()) {
      if (kept.contains(&weight)) copy(weight);
    }
    for (const StoredTensor* scale : weights_->stored().activation_scales()) {
      if (!stored_plain_modules.contains(module_of(scale->name))) writer_options_.carried.push_back(*scale);
    }

    // 3. Say in the config which modules are now plain.
    quantization_config_ = stored.quantization_config();
    if (!plain_modules.empty()) list_as_plain(plain_modules, stored.model().head.name);
  }

  void list_as_plain(const std::vector<std::string>& modules, const std::string& head) {
    const std::vector<std::string>& keys = weights_->stored().quantization().plain_module_keys;
    const auto is_listed = [&](const std::string& key) {
      return member(quantization_config_, key).is_array();
    };
    const auto key = std::ranges::find_if(keys, is_listed);
    Json& list = quantization_config_[key == keys.end() ? keys.front() : *key];
    // Without a list, transformers leaves the head plain by itself. With one, the list must say so.
    const bool has_plain_head = weights_->head() == nullptr || !weights_->head()->quantized;
    if (key == keys.end() && has_plain_head) list.push_back(module_of(head));
    for (const std::string& module : modules) list.push_back(module);
  }

  /// Gives unchanged plain tensors the types that the base has them in. A fused tensor counts as unchanged if
  /// all its slices are.
  void keep_types(const Architecture& architecture, const TensorList& tensors,
                  const std::set<std::string>& unchanged) {
    const auto& fused = architecture.composition().fused;
    for (const Param& tensor : tensors) {
      const auto source = weights_->sources().find(tensor.name);
      const StoredWeight* stored =
          source == weights_->sources().end() ? weights_->head() : source->second.stored;
      const bool keeps = unchanged.contains(tensor.name) && stored != nullptr && !stored->quantized;
      const char* const usual_type = tensor.keeps_fp32 ? "F32" : "BF16";
      const std::string type = keeps ? stored->components.front()->type : usual_type;
      const auto slice = architecture.family().stores_fused ? fused.find(tensor.name) : fused.end();
      const std::string& written_name = slice == fused.end() ? tensor.name : slice->second.name;
      std::string& entry = writer_options_.types.emplace(written_name, type).first->second;
      if (entry != type) entry = "BF16";
    }
  }

  /// Gives the model's tensors the names that they have in the base.
  void keep_names(const Architecture& architecture) {
    const auto& fused = architecture.composition().fused;
    const std::string& head = architecture.model().head.name;
    for (const auto& [name, source] : weights_->sources()) {
      const std::string& stored = source.stored->name;
      const bool is_slice = source.stored->shape().size() != source.shape.size();
      const bool is_table_under_heads_name = source.stored == weights_->head() && name != head;
      if (!is_slice && !is_table_under_heads_name && stored != name) writer_options_.renamed[name] = stored;
      // An export may fuse experts that the base has one by one. The fused tensor gets the base's prefix.
      const auto slice = fused.find(name);
      if (slice == fused.end() || !architecture.family().stores_fused) continue;
      const std::string& own = slice->second.name;
      writer_options_.renamed[own] =
          stored.substr(0, stored.rfind("layers.")) + own.substr(own.find("layers."));
    }
  }

  void carry_others() {
    for (const StoredWeight* weight : weights_->others()) {
      if (weight->quantized && !is_quantized()) {
        expanded_others_[weight->name] = weight;
      } else {
        copy(*weight);
      }
    }
  }

  std::shared_ptr<const ModelWeights> weights_;
  SafetensorsOptions writer_options_;
  Json quantization_config_;
  std::set<std::string> copied_;  // The model's tensors that keep their quantized bytes.
  std::map<std::string, const StoredWeight*> expanded_others_;
};

}  // namespace megatrain::detail
