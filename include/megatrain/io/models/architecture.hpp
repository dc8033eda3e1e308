// A model of any family, as its config.json describes it. This header needs nlohmann/json.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/io/families/families.hpp"
#include "megatrain/io/models/family_choice.hpp"
#include "megatrain/io/models/model_settings.hpp"

namespace megatrain {
namespace detail {

/// The first two words of a name, such as "model.visual".
inline std::string outer_module(const std::string& name) {
  return name.substr(0, name.find('.', name.find('.') + 1));
}

/// The outer modules in which the tensors of a model's tower lie.
template <class M>
std::set<std::string> tower_modules([[maybe_unused]] const M& model) {
  std::set<std::string> modules;
  if constexpr (HasTower<decltype(model.input)>) {
    for (const auto& [prefix, layer] : model.input.tower.layers) {
      for (const Param& tensor : layer.params()) {
        if (tensor.size() > 0) modules.insert(outer_module(prefix + tensor.name));
      }
    }
  }
  return modules;
}

}  // namespace detail

class Architecture {
 public:
  /// `name` says in messages where the JSON came from. Append to a copy of `families()` to add your own.
  explicit Architecture(nlohmann::json config, std::string name = "config.json",
                        const std::vector<Family>& known = families())
      : config_(std::move(config)),
        name_(std::move(name)),
        family_(detail::find_family(ConfigKeys(config_, name_ + ": "), known)),
        composed_(std::make_shared<const Composed>(compose())) {}

  static Architecture of_preset(const Family::Preset& preset) {
    Architecture result(preset.config, "the preset " + preset.name);
    result.wrapper_ = preset.wrapper;
    return result;
  }

  [[nodiscard]] const Family& family() const { return family_; }
  /// With random weights, and nothing frozen.
  [[nodiscard]] const LanguageModel& model() const { return composition().model; }
  [[nodiscard]] Index layers() const { return detail::count(blocks_of(model())); }
  [[nodiscard]] Index positions() const { return composition().positions; }
  [[nodiscard]] const Composition& composition() const { return composed_->composition; }
  /// The layouts of `model`. They are made at the first call, and all copies of this object share them.
  [[nodiscard]] const std::vector<Layout>& layouts() const {
    const std::scoped_lock lock(composed_->mutex);
    if (composed_->layouts.empty()) composed_->layouts = model().layouts();
    return composed_->layouts;
  }

  /// Whether it is the text model within a vision-language one.
  [[nodiscard]] bool wrapped() const { return config_.at("model_type") == family_.wrapper_type; }

  /// Whether `model` has the tower that takes images. Only the result of `with_tower` does.
  [[nodiscard]] bool has_tower() const { return has_tower_; }

  /// Whether the config, or the published model of a preset, has a tower of a kind that is implemented.
  [[nodiscard]] bool takes_images() const {
    return family_.add_tower != nullptr && detail::member(outer_keys(), "vision_config").is_object();
  }

  /// The whole vision-language model. Throws unless it `takes_images`, or if its tower has a setting that is
  /// not implemented.
  [[nodiscard]] Architecture with_tower() const {
    if (has_tower_) return *this;
    detail::require(detail::member(outer_keys(), "vision_config").is_object(), name_,
                    " describes no vision model, so the model takes no images");
    detail::require(takes_images(), name_, ": the vision model of ", outer_keys().at("model_type").dump(),
                    " is not implemented, so the model takes only text");
    nlohmann::json whole = outer_keys();
    if (!wrapped()) whole["text_config"] = config_;
    return changed(std::move(whole), true);
  }

  /// Whether its folder may hold tensors that are no part of the model, for an export to carry along.
  [[nodiscard]] bool carries() const {
    return wrapped() || !family_.carried_prefix.empty() || !composition().carried_modules.empty();
  }

  /// Returns the fused tensors that its published folders have with each matrix transposed, by the model's
  /// own names, in the shapes that transformers loads them into. Square matrices are never transposed, since
  /// no reader could tell.
  [[nodiscard]] std::map<std::string, std::vector<Index>> transposed_stacks() const {
    std::map<std::string, std::vector<Index>> shapes;
    if (!wrapped() || !family_.wrapper_transposes_experts) return shapes;
    for (const auto& [name, slice] : composition().fused) {
      if (slice.shape.size() == 3 && slice.shape[1] != slice.shape[2])
        shapes.try_emplace(slice.name, slice.shape);
    }
    return shapes;
  }

  /// Whether transformers would tie its head by a vision-language config's default, although the text
  /// model's own keys do not tie it.
  [[nodiscard]] bool leaves_tying_open() const {
    return wrapped() && family_.wrapper_ties && !config_.contains("tie_word_embeddings") &&
           !model().head.tied;
  }

  /// The keys of the text model.
  [[nodiscard]] nlohmann::json text_config() const {
    if (!wrapped()) return config_;
    nlohmann::json text = detail::member(config_, "text_config");
    text["model_type"] = family_.model_type;
    if (const auto& tied = detail::member(config_, "tie_word_embeddings"); tied.is_boolean())
      text["tie_word_embeddings"] = tied;
    return text;
  }

  /// The keys of the tower, or null if the model has none.
  [[nodiscard]] nlohmann::json tower_config() const {
    return has_tower_ ? config_.at("vision_config") : nlohmann::json();
  }

  /// What the config means: the effective value of each setting that decides the text model's mathematics or
  /// shapes. Two configs describe the same model if their settings are equal, however they spell it. A
  /// setting that does not apply to the model is absent.
  [[nodiscard]] std::map<std::string, std::string> settings() const {
    std::map<std::string, std::string> result =
        detail::ModelSettings(has_tower_ ? changed(config_, false).composition() : composition()).by_key();
    nlohmann::json text = text_config();
    if (family_.respell != nullptr) family_.respell(text);  // An export may name a kindred family.
    result["model_type"] = text.at("model_type").dump();
    return result;
  }

  /// The text model alone.
  [[nodiscard]] Architecture unwrapped() const { return Architecture(text_config(), name_, {family_}); }

  /// With these keys of the text model replaced.
  [[nodiscard]] Architecture with(const nlohmann::json& keys) const {
    nlohmann::json config = respelled();
    (wrapped() ? config["text_config"] : config).update(keys);
    // Transformers ties a vision-language model by the key beside `text_config`.
    const nlohmann::json& ties = detail::member(keys, "tie_word_embeddings");
    if (wrapped() && ties.is_boolean() && (ties == false || config.contains("tie_word_embeddings")))
      config["tie_word_embeddings"] = ties;
    // Respelling may have named a kindred family.
    if (config["model_type"] != config_["model_type"]) return Architecture(config, name_);
    return changed(std::move(config), has_tower_);
  }

  /// Where the config lists its layers, added ones are like the last.
  [[nodiscard]] Architecture with_layers(Index layers) const {
    nlohmann::json keys{{"num_hidden_layers", layers}};
    const nlohmann::json text = with(nlohmann::json::object()).text_config();
    for (const char* key :
         {"layer_types", "layers_block_type", "no_rope_layers", "mlp_layer_types", "indexer_types"}) {
      nlohmann::json list = detail::member(text, key);
      if (!list.is_array() || list.empty() || layers > detail::most_layers) continue;
      const nlohmann::json last = list.back();
      list.get_ref<nlohmann::json::array_t&>().resize(static_cast<std::size_t>(layers), last);
      keys[key] = list;
    }
    // Nemotron may have a letter for each layer.
    const auto* letters = detail::member(text, "hybrid_override_pattern").get_ptr<const std::string*>();
    if (letters != nullptr && !letters->empty() && layers <= detail::most_layers) {
      std::string resized = *letters;
      resized.resize(static_cast<std::size_t>(layers), letters->back());
      keys["hybrid_override_pattern"] = resized;
    }
    return with(keys);
  }

  /// The config's `quantization_config`, or null. A vision-language config may have it at either level.
  [[nodiscard]] const nlohmann::json& quantization_config() const {
    const nlohmann::json& outer = detail::member(config_, "quantization_config");
    return detail::is_set(outer)
               ? outer
               : detail::member(detail::member(config_, "text_config"), "quantization_config");
  }

  /// The config.json of an export whose plain weights have this type. `quantization` describes its other
  /// weights, and is null if there are none.
  [[nodiscard]] nlohmann::json export_config(DType type, const nlohmann::json& quantization = nullptr) const {
    nlohmann::json config = respelled();
    config.erase("_name_or_path");
    config.erase("quantization_config");
    if (wrapped()) config["text_config"].erase("quantization_config");
    if (!quantization.is_null()) config["quantization_config"] = quantization;
    const char* name = type == DType::fp32 ? "float32" : "bfloat16";
    config["dtype"] = config["torch_dtype"] = name;
    // Transformers ties a vision-language model by the top level's key alone.
    if (wrapped() && model().head.tied != family_.wrapper_ties)
      config["tie_word_embeddings"] = model().head.tied;
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (wrapped() && detail::member(config, "text_config").contains(key)) config["text_config"][key] = name;
      if (has_tower_ && config["vision_config"].contains(key)) config["vision_config"][key] = name;
    }
    return config;
  }

  /// The model's own name for what a vision-language folder, or an adapter for one, calls `name`. Empty if
  /// that is no part of the text model.
  [[nodiscard]] std::optional<std::string> text_name(std::string_view name) const {
    if (is_carried(name)) return std::nullopt;
    if (!family_.stored_root.empty() && name.starts_with("model."))
      return family_.stored_root + std::string(name.substr(6));
    if (!wrapped() || name.starts_with("lm_head")) return std::string(name);
    if (name.starts_with("model.")) name.remove_prefix(6);
    if (!name.starts_with(family_.text_module + '.')) return std::nullopt;
    name.remove_prefix(family_.text_module.size() + 1);
    // When transformers saves a Kimi K2.5, it gives the text model's layers the name of the vision tower's.
    constexpr std::string_view as_blocks = "model.blocks.";
    if (name.starts_with(as_blocks)) return "model.layers." + std::string(name.substr(as_blocks.size()));
    return (name.starts_with("model.") || name.starts_with("lm_head") ? "" : "model.") + std::string(name);
  }

  /// The same for the model's tower. Empty if that is no part of it, or if the model has none.
  [[nodiscard]] std::optional<std::string> tower_name(std::string_view name) const {
    if (!has_tower_) return std::nullopt;
    // Published folders may have the names of transformers 4, which lacked one level and had another.
    std::string own = (name.starts_with("model.") ? "" : "model.") + std::string(name);
    constexpr std::string_view old_tower = "model.vision_tower.vision_model.";
    if (own.starts_with(old_tower)) own.replace(0, old_tower.size(), "model.vision_tower.");
    if (!composed_->tower_modules.contains(detail::outer_module(own)) || is_carried(own)) return std::nullopt;
    return own;
  }

  /// The `text_name` or the `tower_name`.
  [[nodiscard]] std::optional<std::string> own_name(std::string_view name) const {
    const std::optional<std::string> of_text = text_name(name);
    return of_text ? of_text : tower_name(name);
  }

  /// What transformers calls a tensor or a module once the model is loaded.
  [[nodiscard]] std::string loaded_name(const std::string& name) const {
    const std::string& root = family_.stored_root;
    if (!root.empty() && name.starts_with(root)) return "model." + name.substr(root.size());
    if (!wrapped() || !name.starts_with("model.") || tower_name(name)) return name;
    return "model." + family_.text_module + name.substr(5);
  }

 private:
  /// What follows from the config. For a large mixture it describes 100,000 tensors, so copies share it.
  struct Composed {
    explicit Composed(Composition made)
        : composition(std::move(made)), tower_modules(detail::tower_modules(composition.model)) {}

    Composition composition;
    std::set<std::string> tower_modules;
    mutable std::mutex mutex;  // It guards the making of the layouts.
    mutable std::vector<Layout> layouts;
  };

  [[nodiscard]] Composition compose() const {
    const ConfigKeys top(config_, name_ + ": ");
    detail::refuse_other_mathematics(top, family_);
    if (!wrapped()) return family_.compose(top);
    top.check(top["text_config"].is_object(), "text_config", "it must describe the text model");
    const nlohmann::json text = text_config();
    const ConfigKeys keys(text, name_ + ": text_config.");
    detail::refuse_other_mathematics(keys, family_);
    Composition composition = family_.compose(keys);
    if (has_tower_) family_.add_tower(top, composition);
    return composition;
  }

  /// A model of the same family and preset with another config.
  [[nodiscard]] Architecture changed(nlohmann::json config, bool has_tower) const {
    Architecture result = *this;
    result.config_ = std::move(config);
    result.has_tower_ = has_tower;
    result.composed_ = std::make_shared<const Composed>(result.compose());
    return result;
  }

  /// The keys beside those of the text model. They are null for a model of text alone.
  [[nodiscard]] const nlohmann::json& outer_keys() const { return wrapped() ? config_ : wrapper_; }

  [[nodiscard]] bool is_carried(std::string_view name) const {
    if (!family_.carried_prefix.empty() && name.starts_with(family_.carried_prefix)) return true;
    return std::ranges::any_of(composition().carried_modules, [&](const std::string& module) {
      return name.find(module) != std::string_view::npos;
    });
  }

  [[nodiscard]] nlohmann::json respelled() const {
    nlohmann::json config = config_;
    if (family_.respell != nullptr && !wrapped()) family_.respell(config);
    return config;
  }

  nlohmann::json config_;
  std::string name_;
  Family family_;
  nlohmann::json wrapper_;  // See `Family::Preset::wrapper`.
  bool has_tower_ = false;
  std::shared_ptr<const Composed> composed_;
};

/// The presets of all families, first those of `preset_names`.
inline std::vector<std::string> architecture_names() {
  std::vector<std::string> names = preset_names();
  for (const Family& family : families()) {
    for (const Family::Preset& preset : family.presets) {
      if (std::ranges::count(names, preset.name) == 0) names.push_back(preset.name);
    }
  }
  return names;
}

inline Architecture preset_architecture(const std::string& name) {
  for (const Family& family : families()) {
    const auto found = std::ranges::find(family.presets, name, &Family::Preset::name);
    if (found != family.presets.end()) return Architecture::of_preset(*found);
  }
  std::string known;
  for (const std::string& each : architecture_names()) known += (known.empty() ? "" : ", ") + each;
  throw InvalidArgument(detail::concat("there is no preset '", name, "'; choose one of ", known));
}

}  // namespace megatrain
