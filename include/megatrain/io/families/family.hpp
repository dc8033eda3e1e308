// What a family of Hugging Face models tells the library. One file holds all of it, and `families` lists it.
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

using ConfigKeys = detail::ConfigKeys;

/// Part of a larger tensor.
struct TensorSlice {
  std::string name;
  std::vector<Index> shape;
  Index offset = 0;  ///< Of its first element,
  Index stride = 1;  ///< and from each to the next.
};

struct Composition {
  LanguageModel model;
  Index positions = 0;     ///< The context that it is meant for.
  double router_loss = 0;  ///< The weight that its load-balancing loss has in pretraining.
  /// Where routers' and experts' tensors lie once transformers has loaded them. Folders may have them there,
  /// or under their own names.
  std::map<std::string, TensorSlice> fused{};
  /// The weight that transformers gives that loss when it trains the folder as it is: `router_loss` if the
  /// config sets `output_router_logits`, and otherwise 0.
  double fine_tuning_router_loss = 0;
};

struct Family {
  using Compose = Composition (*)(const ConfigKeys& keys);
  using Respell = void (*)(nlohmann::json& config);

  struct Preset {
    std::string name;
    nlohmann::json config;
  };

  std::string model_type;
  /// Reads config.json with the defaults of transformers, and composes the model, whose parts name the
  /// tensors. A key that would change the mathematics is honoured or refused.
  Compose compose = nullptr;
  std::vector<Preset> presets{};
  /// The `model_type` of the vision-language folders that hold such a model under `text_config`.
  std::string wrapper_type{};
  /// Rewrites a config.json for export, where versions of transformers would not read it alike.
  Respell respell = nullptr;
  bool has_experts = false;   ///< All others refuse the keys that count them.
  bool stores_fused = false;  ///< Its published folders have the experts fused, and so do its exports.
  /// Keys that `compose` honours, and that all other families refuse.
  std::vector<std::string> rare_keys{};
  /// Of tensors that are no part of the model, and that exports carry along.
  std::string carried_prefix{};
  /// The default of `tie_word_embeddings` at the top level of its vision-language folders.
  bool wrapper_ties = true;
};

namespace detail {

/// The config.json of a model that came with none. Left out, these ids would default to those of a tokenizer
/// that the model has never met.
inline Json blank_config() { return {{"bos_token_id", nullptr}, {"eos_token_id", nullptr}}; }

/// A negative id counts from the end, as in PyTorch.
inline std::optional<Token> read_padding_token(const ConfigKeys& keys, Index vocabulary,
                                               std::optional<Token> fallback = {}) {
  if (keys["pad_token_id"].is_null()) return keys.has("pad_token_id") ? std::nullopt : fallback;
  const Index id = keys.integer("pad_token_id", 0, vocabulary - 1, -vocabulary);
  return static_cast<Token>(id < 0 ? id + vocabulary : id);
}

/// Whether each layer has the type `other`, and not full attention. Without `layer_types`, all but the last
/// of each `period` have.
inline std::vector<bool> read_layer_types(const ConfigKeys& keys, Index layers, const std::string& other,
                                          Index period) {
  const Json& types = keys["layer_types"];
  keys.check(types.is_null() || (types.is_array() && count(types) == layers), "layer_types",
             concat("it must list ", layers, " layers"));
  std::vector<bool> result;
  for (const Json& type : types) {
    keys.check(type == other || type == "full_attention", "layer_types",
               "only full_attention and " + other + " are implemented");
    result.push_back(type == other);
  }
  while (count(result) < layers) result.push_back((count(result) + 1) % period != 0);
  return result;
}

/// Each layer's window, or 0. Without `layer_types`, only the last of each `period` sees all; and with no
/// period either, the result is empty.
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

inline void check_heads(const ConfigKeys& keys, Index heads, Index kv_heads, Index head_size) {
  keys.check(heads % kv_heads == 0, "num_key_value_heads",
             concat(kv_heads, " does not divide the ", heads, " attention heads"));
  keys.check(head_size > 0 && head_size % 2 == 0 && head_size * heads <= most_extent,
             keys.has("head_dim") ? "head_dim" : "num_attention_heads",
             concat("RoPE cannot work on ", heads, " heads of size ", head_size));
}

}  // namespace detail
}  // namespace megatrain
