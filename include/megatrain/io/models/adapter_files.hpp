// What a tuned model's adapters are in PEFT's terms: an adapter_config.json, and tensors under PEFT's names.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "megatrain/encodings/builtin.hpp"
#include "megatrain/io/models/adapter_extras.hpp"
#include "megatrain/io/models/architecture.hpp"
#include "megatrain/io/models/export_options.hpp"
#include "megatrain/io/models/longer_context.hpp"

namespace megatrain::detail {

inline constexpr std::string_view peft_prefix = "base_model.model.";
inline constexpr std::string_view peft_base_layer = ".base_layer";

/// PEFT has no key for stretched positions or for a rounded base, and warns of keys that it does not know. So
/// these go into `auto_mapping`, an object of notes that it keeps, and does not read for a causal language
/// model.
inline constexpr const char* yarn_factor_key = "yarn_factor";
inline constexpr const char* yarn_positions_key = "max_position_embeddings";
inline constexpr const char* frozen_format_key = "frozen_format";
inline constexpr const char* frozen_type_key = "frozen_dtype";

inline std::vector<Param> tuned_tensors(const Architecture& architecture, const Tuning& tuning) {
  return tensors_of(tune(architecture.layouts(), tuning));
}

inline bool has_adapter(const Param& tensor) { return tensor.projection && tensor.projection->adapter; }

/// The arguments of `frozen_format` that round a model as its `tensors` are rounded. There are none if no
/// tensor is rounded, or if the caller has made a choice of its own.
inline std::optional<BaseRounding> base_rounding_of(const std::vector<Param>& tensors) {
  const auto rounded = std::ranges::find_if(tensors, is_rounded);
  if (rounded == tensors.end()) return std::nullopt;
  const std::string format = rounded->group.encoding.format();
  if (std::ranges::count(frozen_format_names, format) == 0) return std::nullopt;
  for (const DType type : {DType::bf16, DType::fp32}) {
    const EncodingChoice choice = frozen_format(format, type);
    const auto agrees = [&](const Param& tensor) {
      return !tensor.group.frozen || !tensor.projection || tensor.group.encoding == choice(tensor);
    };
    if (std::ranges::all_of(tensors, agrees)) return BaseRounding{format, type};
  }
  return std::nullopt;
}

/// Whether transformers holds the tensor within a larger one, as it does an expert's.
inline bool is_within_another(const Architecture& architecture, const Param& tensor) {
  const auto whole = architecture.composition().fused.find(tensor.name);
  return whole != architecture.composition().fused.end() && whole->second.shape != tensor.shape;
}

/// The tensor's own name, but for a router that transformers renames as it loads the model.
inline std::string unfused_name(const Architecture& architecture, const Param& tensor) {
  const auto whole = architecture.composition().fused.find(tensor.name);
  const bool renamed = whole != architecture.composition().fused.end() && whole->second.shape == tensor.shape;
  return renamed ? whole->second.name : tensor.name;
}

/// Where PEFT holds the adapters of routers and experts, which it reaches by `target_parameters`. It stacks
/// the experts' As, and interleaves their Bs. Each parameter of a module wraps those before it, as its
/// `base_layer`. The slices have the text model's names, without PEFT's prefix.
inline std::map<std::string, TensorSlice> parameter_adapters(const Architecture& architecture,
                                                             const std::vector<Param>& adapted,
                                                             const Lora& lora) {
  const auto& fused = architecture.composition().fused;
  std::map<std::string, std::string> wrappers;   // By parameter.
  std::map<std::string, Index> ranks;            // Likewise.
  std::map<std::string, std::string> innermost;  // By module.
  std::map<std::string, TensorSlice> slices;
  for (auto weight = adapted.rbegin(); weight != adapted.rend(); ++weight) {
    const TensorSlice& whole = fused.at(weight->name);
    const std::string module = module_of(whole.name);
    if (!wrappers.contains(whole.name)) {
      std::string& path = innermost[module];
      path += path.empty() ? module : std::string(peft_base_layer);
      wrappers[whole.name] = path;
      ranks[whole.name] = lora.of(*weight).rank;
    }
    const Index rank = ranks[whole.name];
    const Index experts = whole.shape.size() == 3 ? whole.shape[0] : 1;
    const Index each = Param{{}, whole.shape}.size() / experts;
    const Index inputs = weight->shape.at(weight->projection->transposed ? 0 : 1);
    const Index expert = whole.offset / each;
    const Index first_output = whole.offset % each / inputs;
    const auto [a, b] = adapter_names(weight->name);
    const auto [all_a, all_b] = adapter_names(wrappers[whole.name] + ".weight");
    if (first_output == 0) slices[a] = {all_a, {experts * rank, inputs}, expert * rank * inputs};
    slices[b] = {all_b, {each / inputs, rank * experts}, first_output * rank * experts + expert, experts};
  }
  return slices;
}

class AdapterFiles {
 public:
  /// `base_name` is empty if the base has random weights, which nobody could load.
  AdapterFiles(const Architecture& architecture, const Tuning& tuning, const std::string& base_name,
               const AdapterExtras& extras = {})
      : model_(extras.text_names && !architecture.has_tower() ? architecture.unwrapped() : architecture) {
    require(tuning.lora.has_value(), "the model has no adapters to export");
    const std::vector<Param> all = tuned_tensors(model_, tuning);
    config = {{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", base_name.empty() ? Json() : Json(base_name)},
              {"r", tuning.lora->rank},
              {"lora_alpha", number(tuning.lora->alpha_or_default())},
              {"use_rslora", tuning.lora->rank_stabilized},
              {"lora_dropout", 0.0},
              {"bias", "none"},
              {"inference_mode", true}};
    describe_adapters(all, *tuning.lora);
    warn_if_peft_refuses(all);
    describe_rows(all);
    store_tensors(all, extras);
    if (const auto rope = widest_rope(model_); rope && rope->scaling == RopeScaling::yarn) {
      config["auto_mapping"] = {{yarn_factor_key, shortest_decimal(static_cast<float>(rope->factor))},
                                {yarn_positions_key, model_.positions()}};
    }
    if (const std::optional<BaseRounding> rounding = base_rounding_of(all)) {
      config["auto_mapping"][frozen_format_key] = rounding->format;
      config["auto_mapping"][frozen_type_key] = rounding->type == DType::fp32 ? "float32" : "bfloat16";
    }
  }

  std::vector<Param> tensors;
  std::map<std::string, std::string> names;   ///< As they are stored.
  std::map<std::string, Param> copies;        ///< Those of `tensors` that have the values of another.
  std::map<std::string, TensorSlice> slices;  ///< Those that are stored within another.
  Json config;

 private:
  static Json number(double value) {
    return value == std::floor(value) && value < 1e15 ? Json(static_cast<Index>(value)) : Json(value);
  }

  /// The regular expression that matches just this name.
  static std::string pattern_for(const std::string& name) {
    std::string pattern;
    for (const char c : name) pattern += c == '.' ? R"(\.)" : std::string(1, c);
    return pattern;
  }

  [[nodiscard]] std::string stored_name(const std::string& name) const {
    return concat(peft_prefix, model_.loaded_name(name));
  }

  void describe_adapters(const std::vector<Param>& all, const Lora& lora) {
    const auto& fused = model_.composition().fused;
    std::set<std::string> modules;
    std::set<std::string> parameters;
    std::vector<Param> adapted_parameters;
    bool transposed = false;
    for (const Param& weight : all) {
      if (!has_adapter(weight)) continue;
      wrappers_[module_of(weight.name)] = peft_base_layer;
      const bool is_parameter = fused.contains(weight.name);
      const std::string target =
          model_.loaded_name(is_parameter ? fused.at(weight.name).name : module_of(weight.name));
      if (is_parameter) {
        adapted_parameters.push_back(weight);
        if (!parameters.insert(target).second) continue;
      } else {
        modules.insert(module_of(weight.name));
        transposed = transposed || weight.projection->transposed;
      }
      const Lora own = lora.of(weight);
      if (own.rank != lora.rank) config["rank_pattern"][pattern_for(target)] = own.rank;
      if (own.alpha != lora.alpha_or_default())
        config["alpha_pattern"][pattern_for(target)] = number(own.alpha);
    }
    slices = parameter_adapters(model_, adapted_parameters, lora);
    for (auto& slice : slices) slice.second.name = stored_name(slice.second.name);
    config["target_modules"] = targets(all, modules);
    config["fan_in_fan_out"] = transposed;
    if (!parameters.empty()) config["target_parameters"] = parameters;
  }

  /// Such an adapter exists only where a target has named its module. Other programs load it.
  static void warn_if_peft_refuses(const std::vector<Param>& all) {
    const auto refused = std::ranges::find_if(
        all, [](const Param& weight) { return has_adapter(weight) && !weight.projection->peft_adapts; });
    if (refused == all.end()) return;
    warn(concat("PEFT does not load an adapter on '", module_of(refused->name),
                "'; use the merged model there, or leave that module out of the targets"));
  }

  /// Short names, unless one would also take a module that has no adapter, or one of a vision model.
  [[nodiscard]] std::set<std::string> targets(const std::vector<Param>& all,
                                              const std::set<std::string>& adapted) const {
    const auto last_part = [](const std::string& module) { return module.substr(module.rfind('.') + 1); };
    std::set<std::string> ambiguous;
    for (const Param& tensor : all) {
      if (!adapted.contains(module_of(tensor.name))) ambiguous.insert(last_part(module_of(tensor.name)));
    }
    std::set<std::string> targets;
    for (const std::string& module : adapted) {
      const bool whole = model_.wrapped() || ambiguous.contains(last_part(module));
      targets.insert(whole ? model_.loaded_name(module) : last_part(module));
    }
    return targets;
  }

  /// PEFT makes a tied head follow the embedding's rows by itself.
  void describe_rows(const std::vector<Param>& all) {
    for (const Param& tensor : all) {
      if (!tensor.rows_of) continue;
      const std::string table = module_of(tensor.rows_of->table);
      wrappers_[table] = concat(".token_adapter", peft_base_layer);
      Json& indices = config["trainable_token_indices"];
      (model_.model().head.tied ? indices : indices[model_.loaded_name(table)]) = tensor.rows_of->ids;
    }
  }

  /// Returns the modules of a tower that have a tensor of their own beside other modules, as Gemma 3's
  /// projector does, and whose tensors are all trained without adapters. PEFT can copy those whole.
  static std::set<std::string> trained_outer_modules(const std::vector<Param>& all,
                                                     const AdapterExtras& extras) {
    std::set<std::string> modules;
    for (const Param& tensor : all) {
      if (!tensor.is_in_tower || is_of_leaf(tensor)) continue;
      const std::string module = module_of(tensor.name);
      const auto allows_copy = [&](const Param& other) {
        return !other.name.starts_with(module + '.') || is_changed(other, extras);
      };
      if (std::ranges::all_of(all, allows_copy)) modules.insert(module);
    }
    return modules;
  }

  static bool is_of_leaf(const Param& tensor) {
    return tensor.name.ends_with(".weight") || tensor.name.ends_with(".bias");
  }

  static bool is_changed(const Param& tensor, const AdapterExtras& extras) {
    return !tensor.is_adapter && (!tensor.group.frozen || extras.saved.contains(tensor.name));
  }

  /// A module that is trained whole goes among `modules_to_save`, with all its tensors. PEFT cannot do that
  /// for a module that has an adapter, or for a tensor such as `sinks` whose module holds other modules. Such
  /// a tensor is stored alone, and PEFT loads it over the base's.
  void store_tensors(const std::vector<Param>& all, const AdapterExtras& extras) {
    std::set<std::string> saved;
    for (const Param& tensor : all) {
      if (is_changed(tensor, extras) && is_of_leaf(tensor) && !wrappers_.contains(module_of(tensor.name)))
        saved.insert(module_of(tensor.name));
    }
    const LossHead& head = model_.model().head;
    std::set<std::string> saved_names;
    for (const Param& tensor : all) {
      const std::string module = module_of(tensor.name);
      if (!tensor.is_adapter && !is_changed(tensor, extras) && !saved.contains(module) &&
          !extras.replaced.contains(tensor.name))
        continue;
      require(!is_within_another(model_, tensor), "transformers holds '", tensor.name,
              "' within another tensor, so an adapter for PEFT cannot train it whole; leave it frozen");
      require(
          !extras.untied || tensor.name != head.name || tensor.group.frozen || saved.contains(module),
          "PEFT would load '", head.name,
          "' into the embedding too, since the base ties them and the head has an adapter; leave it frozen");
      tensors.push_back(tensor);
      if (slices.contains(tensor.name)) continue;
      const std::string loaded = module_of(unfused_name(model_, tensor));
      const std::string wrapper = wrappers_.contains(module) ? wrappers_.at(module) : "";
      names[tensor.name] = stored_name(loaded + wrapper + tensor.name.substr(module.size()));
      if (saved.contains(module)) saved_names.insert(model_.loaded_name(loaded));
    }
    for (const std::string& module : trained_outer_modules(all, extras)) {
      std::erase_if(saved_names, [&](const std::string& name) { return name.starts_with(module + '.'); });
      saved_names.insert(module);
    }
    // PEFT's copy of the embedding is not tied to the head, which therefore needs one too.
    if (head.tied && saved.contains(module_of(all.front().name))) {
      tensors.push_back({head.name, all.front().shape});
      names[head.name] = stored_name(head.name);
      copies.emplace(head.name, all.front());
      saved_names.insert(module_of(head.name));
    }
    config["modules_to_save"] = saved_names.empty() ? Json() : Json(saved_names);
  }

  Architecture model_;
  /// What stands between the name of a module that PEFT wraps and the names of its own tensors.
  std::map<std::string, std::string> wrappers_;
};

}  // namespace megatrain::detail
