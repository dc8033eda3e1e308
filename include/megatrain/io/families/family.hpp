// What a family of Hugging Face models tells the library, and readers for keys that many families share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "megatrain/io/models/config_keys.hpp"
#include "megatrain/models/language_model.hpp"

namespace megatrain {

/// Says where a tensor lies in a larger one.
struct TensorSlice {
  std::string name;          ///< The larger tensor's name.
  std::vector<Index> shape;  ///< The larger tensor's shape.
  Index offset = 0;          ///< The place of the first element in the larger tensor.
  Index stride = 1;          ///< The distance there from each element to the next.
};

/// What a family makes of a config.json.
struct Composition {
  LanguageModel model;
  Index positions = 0;     ///< The length of context that the model is meant for.
  double router_loss = 0;  ///< The weight of its load-balancing loss in pretraining.
  /// Says, by the model's own names, where the tensors of routers and experts lie once transformers has
  /// loaded them. A folder may have them there, or under their own names.
  std::map<std::string, TensorSlice> fused{};
  /// The weight that transformers gives that loss when it trains the folder as it is: `router_loss` if the
  /// config sets `output_router_logits`, and otherwise 0.
  double fine_tuning_router_loss = 0;
  /// A tensor whose name contains one of these belongs to the published model, but has no part in its loss.
  /// Exports carry it along unchanged.
  std::vector<std::string> carried_modules{};
  /// The token that stands for a part of an image. `Family::add_tower` sets it.
  std::optional<Token> image_token{};
  /// The effective value of each key that `Family::add_tower` has read, as JSON.
  std::map<std::string, std::string> tower_settings{};
};

/// All that the library knows of one `model_type`. Most families need only the first two members:
///
///     std::vector<Family> known = families();
///     known.push_back({.model_type = "mine", .compose = compose_mine});
///     const ModelFolder folder("models/mine", known);
struct Family {
  using Compose = Composition (*)(const ConfigKeys& keys);
  using AddTower = void (*)(const ConfigKeys& whole_config, Composition& composition);
  using Respell = void (*)(nlohmann::json& config);

  struct Preset {
    std::string name;
    nlohmann::json config;
    /// If the published model has a tower, these are the keys that its config has beside `text_config`.
    nlohmann::json wrapper{};
  };

  std::string model_type;
  /// Reads config.json with the defaults of transformers, and composes the model, whose parts name the
  /// tensors. A key that would change the mathematics is honoured or refused.
  Compose compose = nullptr;
  std::vector<Preset> presets{};
  /// The `model_type` of the vision-language folders that hold such a model under `text_config`.
  std::string wrapper_type{};
  /// If given, it rewrites a config.json for export, so that transformers 4 and 5 read the same model.
  Respell respell = nullptr;
  bool has_experts = false;   ///< All others refuse the keys that count them.
  bool stores_fused = false;  ///< Its published folders have the experts fused, and so do its exports.
  /// These keys are refused in most families, but this one's `compose` honours them.
  std::vector<std::string> rare_keys{};
  /// Tensors whose names start with this do not belong to the model. Exports carry them along unchanged.
  std::string carried_prefix{};
  /// The default of `tie_word_embeddings` at the top level of its vision-language folders.
  bool wrapper_ties = true;
  std::string other_type{};  ///< Another `model_type` that means the same.
  /// Its vision-language folders have each matrix of the fused experts as [inputs, outputs], and so do their
  /// exports. Transformers also saves them the other way round, and tells the two apart by their shape.
  bool wrapper_transposes_experts = false;
  /// Its tensors' names start with this where transformers' loaded model has "model.". Empty means "model.".
  std::string stored_root{};
  /// If given, its vision-language folders can be trained on images. It reads their whole config.json, and
  /// completes what `compose` made of `text_config`: it adds the tower, and gives the text's layers the
  /// positions and masks that images need. The tower's tensors have the names of transformers' loaded model.
  AddTower add_tower = nullptr;
  std::string text_module = "language_model";  ///< What its vision-language model calls the text model.
};

namespace detail {

/// Starts the config.json of a model that came with none. If these ids were left out, they would default to
/// those of a tokenizer that the model was never trained with.
inline Json blank_config() { return {{"bos_token_id", nullptr}, {"eos_token_id", nullptr}}; }

/// A negative id counts from the end, as in PyTorch.
inline std::optional<Token> read_padding_token(const ConfigKeys& keys, Index vocabulary,
                                               std::optional<Token> fallback = {}) {
  if (keys["pad_token_id"].is_null()) return keys.has("pad_token_id") ? std::nullopt : fallback;
  const Index id = keys.integer("pad_token_id", 0, vocabulary - 1, -vocabulary);
  return static_cast<Token>(id < 0 ? id + vocabulary : id);
}

inline void check_heads(const ConfigKeys& keys, Index heads, Index kv_heads, Index head_size) {
  keys.check(heads % kv_heads == 0, "num_key_value_heads",
             concat(kv_heads, " does not divide the ", heads, " attention heads"));
  keys.check(head_size > 0 && head_size % 2 == 0 && head_size * heads <= most_extent,
             keys.has("head_dim") ? "head_dim" : "num_attention_heads",
             concat("RoPE cannot work on ", heads, " heads of size ", head_size));
}

}  // namespace detail

/// Reads `layer_types`, and returns for each layer whether it has the type `other` and not "full_attention".
/// Without that key, every `period`-th layer has full attention, and all others have the type `other`.
inline std::vector<bool> read_layer_types(const ConfigKeys& keys, Index layers, const std::string& other,
                                          Index period) {
  const nlohmann::json& types = keys["layer_types"];
  keys.check(types.is_null() || (types.is_array() && detail::count(types) == layers), "layer_types",
             detail::concat("it must list ", layers, " layers"));
  std::vector<bool> is_other;
  for (const nlohmann::json& type : types) {
    keys.check(type == other || type == "full_attention", "layer_types",
               "only full_attention and " + other + " are implemented");
    is_other.push_back(type == other);
  }
  for (Index layer = detail::count(is_other); layer < layers; ++layer)
    is_other.push_back((layer + 1) % period != 0);
  return is_other;
}

/// Returns `LlamaConfig::windows`: `window` for each layer of the type "sliding_attention", and 0 for the
/// others. Without `layer_types` and without a `period`, the result is empty.
inline std::vector<Index> read_layer_windows(const ConfigKeys& keys, Index layers, Index window,
                                             Index period = 0) {
  if (period == 0 && keys["layer_types"].is_null()) return {};
  std::vector<Index> windows;
  for (const bool slides : read_layer_types(keys, layers, "sliding_attention", period)) {
    keys.check(!slides || window > 0, "layer_types",
               "sliding layers need sliding_window to be set and in use");
    windows.push_back(slides ? window : 0);
  }
  return windows;
}

}  // namespace megatrain
