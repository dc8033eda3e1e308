// The tensors in PEFT's adapter_model.safetensors, under the model's own names. This header needs
// nlohmann/json.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/core/recent.hpp"
#include "megatrain/io/models/adapter_files.hpp"
#include "megatrain/io/models/folder_files.hpp"

namespace megatrain::detail {

/// A tensor of the model whose values an adapter has. It holds the adapter's file open.
struct AdapterTensor {
  std::string stored;  ///< The name in the file, for messages.
  std::vector<Index> shape;
  std::function<void(Index offset, HostView<float> values)> read;

  [[nodiscard]] std::vector<float> values() const {
    std::vector<float> all(static_cast<std::size_t>(Param{{}, shape}.size()));
    read(0, view_of(all));
    return all;
  }
};

/// The file's tensors by the model's names. Whoever reads the adapter rearranges them until they are exactly
/// the tensors of the tuned model.
class AdapterTensors {
 public:
  AdapterTensors(const std::filesystem::path& folder, const Architecture& architecture)
      : folder_(folder.string()) {
    require<IoError>(is_present(folder / adapter_weights_name), folder_, " has no ", adapter_weights_name,
                     "; a pickle is not read, so save it with PEFT again");
    const auto reader = std::make_shared<const SafetensorsReader>(folder / adapter_weights_name);
    for (const StoredTensor& stored : reader->tensors()) {
      if (!stored.name.starts_with(peft_prefix)) refuse_extra(stored.name);
      require(is_readable_type(stored.type), folder_, ": tensor ", excerpt(stored.name), " is ", stored.type,
              ", where the model calls for real numbers");
      const auto read = [reader, name = stored.name, folder = folder_](Index offset, HostView<float> values) {
        reader->read(name, offset, values);
        require(std::ranges::all_of(values, [](float x) { return std::isfinite(x); }), folder, ": tensor '",
                name, "' is infinite or NaN");
      };
      add(architecture, {stored.name, stored.shape, read});
    }
  }

  /// Null if the adapter has no such tensor.
  [[nodiscard]] const AdapterTensor* find(const std::string& name) const {
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? nullptr : &found->second;
  }

  /// Refuses the adapter unless it has this tensor, in this shape.
  [[nodiscard]] const AdapterTensor& get(const std::string& name, const std::vector<Index>& shape) const {
    const AdapterTensor* tensor = find(name);
    require(tensor != nullptr, folder_, " has no tensor '", peft_prefix, name,
            "', which its config calls for; is it an adapter of another model?");
    require(tensor->shape == shape, folder_, ": tensor '", tensor->stored, "' has the shape ",
            excerpt(tensor->shape), ", where the model calls for ", excerpt(shape),
            "; is it an adapter of another model?");
    return *tensor;
  }

  void set(const std::string& name, AdapterTensor tensor) { tensors_[name] = std::move(tensor); }
  void erase(const std::string& name) { tensors_.erase(name); }

  /// Refuses a tensor that is not among `wanted`.
  void refuse_all_but(const std::vector<Param>& wanted) const {
    std::set<std::string> names;
    for (const Param& tensor : wanted) names.insert(tensor.name);
    for (const auto& [name, tensor] : tensors_) {
      if (!names.contains(name)) refuse_extra(tensor.stored);
    }
  }

  /// Replaces the tensors that stack the adapters of a layer's experts by those of each expert. `slices` says
  /// where each lies, and `shapes` what shape it has.
  void unstack(const std::map<std::string, TensorSlice>& slices,
               const std::map<std::string, std::vector<Index>>& shapes) {
    const auto recent = std::make_shared<Recent<std::vector<float>>>();
    std::map<std::string, AdapterTensor> parts;
    for (const auto& [name, slice] : slices) {
      const AdapterTensor& whole = get(slice.name, slice.shape);
      const auto read = [recent, whole, first = slice.offset, stride = slice.stride](Index offset,
                                                                                     HostView<float> values) {
        const auto all = recent->get(whole.stored, [&] { return whole.values(); });
        for (Index i = 0; i < values.size; ++i) values[i] = view_of(*all)[first + (offset + i) * stride];
      };
      parts[name] = {whole.stored, shapes.at(name), read};
    }
    for (const auto& slice : slices) erase(slice.second.name);
    for (auto& [name, part] : parts) set(name, std::move(part));
  }

  /// Gives two weights one A, as the gate and the up projection of an expert have here. An adapter from
  /// transformers 4 has an A for each. The two are stacked, and each B gets zeros for the other's half, which
  /// leaves both products as they were at twice the rank.
  void share_a(const Param& first, const Param& second, Index rank) {
    const Index inputs = first.shape.at(1);
    const AdapterTensor upper = get(adapter_names(first.name).first, {rank, inputs});
    const AdapterTensor lower = get(adapter_names(second.name).first, {rank, inputs});
    const auto read_both = [upper, lower, half = rank * inputs](Index offset, HostView<float> values) {
      const Index above = std::clamp<Index>(half - offset, 0, values.size);
      if (above > 0) upper.read(offset, values.first(above));
      if (above < values.size) lower.read(offset + above - half, values.slice(above, values.size - above));
    };
    set(adapter_names(first.name).first, {upper.stored, {2 * rank, inputs}, read_both});
    erase(adapter_names(second.name).first);
    widen_b(first, rank, 0);
    widen_b(second, rank, rank);
  }

  /// Whether its names are those of a text model, with no `language_model` in them.
  [[nodiscard]] bool has_text_names() const { return !has_wrapped_names_; }

  /// The name of a tensor that changes a part which the model goes without, such as its tower, or empty. On
  /// text, such a part's adapters get no gradient, so their Bs stay zero and they change nothing.
  [[nodiscard]] std::string change_beside_text() const {
    for (const AdapterTensor& tensor : others_) {
      if (tensor.stored.ends_with(".lora_A.weight")) continue;
      if (!tensor.stored.ends_with(".lora_B.weight") ||
          std::ranges::any_of(tensor.values(), [](float x) { return x != 0; }))
        return tensor.stored;
    }
    return "";
  }

 private:
  [[noreturn]] void refuse_extra(const std::string& stored) const {
    throw InvalidArgument(concat(folder_, " has the tensor ", excerpt(stored),
                                 ", for which the model has no place; is it an adapter of another model?"));
  }

  static bool replace(std::string& name, std::string_view part, std::string_view by) {
    const auto at = name.find(part);
    if (at != std::string::npos) name.replace(at, part.size(), by);
    return at != std::string::npos;
  }

  /// Takes away the prefixes of a vision-language model and the names of PEFT's wrappers.
  void add(const Architecture& architecture, AdapterTensor tensor) {
    std::string name = tensor.stored.substr(peft_prefix.size());
    const std::string text_module = architecture.family().text_module + '.';
    const std::optional<std::string> in_tower = architecture.tower_name(name);
    if (in_tower) {
      name = *in_tower;
    } else if (name.starts_with("model." + text_module) || name.starts_with(text_module)) {
      has_wrapped_names_ = true;
      name = architecture.text_name(name).value_or(name);
      replace(name, text_module, "");  // The folder may hold the text model alone.
    }
    if (!architecture.family().stored_root.empty()) name = architecture.text_name(name).value_or(name);
    const bool is_text = name.starts_with("model.layers.") || name.starts_with("model.embed_tokens.") ||
                         name.starts_with("model.norm.");
    // A preset's text model takes all names for its own, although its adapter may have a tower's.
    const bool is_beside_text =
        architecture.takes_images() ? !name.starts_with("lm_head") : !architecture.text_name(name);
    if (!is_text && !in_tower && is_beside_text) return others_.push_back(std::move(tensor));

    // After a resize, PEFT stores a module that it trains whole three times: under its plain name, as
    // `modules_to_save` with the same values, and as the `original_module` that it no longer uses.
    if (name.find(".original_module.") != std::string::npos) return;
    const bool is_copy = replace(name, ".modules_to_save.", ".");
    // Between a module and its adapter, `base_layer` tells apart the adapters of several parameters.
    if (name.find(".lora_") == std::string::npos) {
      replace(name, ".token_adapter.base_layer.", ".");
      replace(name, ".base_layer.", ".");
    }
    const AdapterTensor* earlier = find(name);
    if (earlier != nullptr && is_copy) return;
    if (earlier != nullptr && earlier->stored.find(".modules_to_save.") == std::string::npos)
      refuse_extra(tensor.stored);
    set(name, std::move(tensor));
  }

  /// Makes a weight's B twice as wide, with its own columns from `first_column` on.
  void widen_b(const Param& weight, Index rank, Index first_column) {
    const std::string name = adapter_names(weight.name).second;
    const AdapterTensor narrow = get(name, {weight.shape.at(0), rank});
    const auto read = [narrow, rank, first_column](Index offset, HostView<float> values) {
      const std::vector<float> own = narrow.values();
      for (Index i = 0; i < values.size; ++i) {
        const Index row = (offset + i) / (2 * rank);
        const Index column = (offset + i) % (2 * rank) - first_column;
        values[i] = column >= 0 && column < rank ? view_of(own)[row * rank + column] : 0;
      }
    };
    set(name, {narrow.stored, {weight.shape.at(0), 2 * rank}, read});
  }

  std::string folder_;
  std::map<std::string, AdapterTensor> tensors_;
  std::vector<AdapterTensor> others_;  // Those that are no part of the model.
  bool has_wrapped_names_ = false;
};

}  // namespace megatrain::detail
