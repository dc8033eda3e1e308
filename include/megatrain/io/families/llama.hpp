// Llama, and the families that differ from it in defaults, biases and windows: Mistral, Qwen2 and Qwen3.
#pragma once

#include <algorithm>
#include <cctype>
#include <cstddef>
#include <iterator>
#include <string>
#include <vector>

#include "megatrain/io/families/decoder_keys.hpp"
#include "megatrain/io/families/rope_keys.hpp"
#include "megatrain/models/presets.hpp"

namespace megatrain::detail {

inline std::vector<Index> read_windows(const ConfigKeys& keys, const std::string& family, Index layers) {
  const bool qwen = family.starts_with("qwen");
  keys.check(family != "llama" || !is_set(keys["sliding_window"]), "sliding_window",
             "Llama has none, so remove the key or make model_type \"mistral\"");
  const bool enabled = qwen ? keys.flag("use_sliding_window", false) : family != "llama";
  Index window = 0;
  if (enabled) window = keys.has("sliding_window") ? keys.integer("sliding_window", 0, most_positions) : 4096;

  std::vector<Index> windows = read_layer_windows(keys, layers, window);
  if (windows.empty()) {
    windows.assign(static_cast<std::size_t>(layers), window);
    if (qwen)
      std::fill_n(windows.begin(), std::min(keys.integer("max_window_layers", 28, most_extent, 0), layers),
                  0);
  }
  if (std::ranges::count(windows, 0) == layers) windows.clear();
  return windows;
}

/// Where they are not Llama's.
inline Json llama_defaults(const ConfigKeys& keys, const std::string& family) {
  if (family == "llama") return Json::object();
  const bool qwen = family.starts_with("qwen");
  Json defaults{{"vocab_size", qwen ? 151936 : 32000},
                {"intermediate_size", qwen ? 22016 : 14336},
                {"max_position_embeddings", qwen ? 32768 : 131072}};
  if (family == "qwen3") defaults["head_dim"] = 128;
  for (auto entry = defaults.begin(); entry != defaults.end();)
    entry = keys[entry.key()].is_null() ? std::next(entry) : defaults.erase(entry);
  if (!keys.has("num_key_value_heads")) defaults["num_key_value_heads"] = qwen ? 32 : 8;
  return defaults;
}

inline LlamaConfig read_llama(const ConfigKeys& keys, const std::string& family) {
  LlamaConfig c = read_decoder(keys.with_changes(llama_defaults(keys, family)));
  c.rope = read_rope(keys, c.positions);
  c.windows = read_windows(keys, family, c.layers);
  c.qk_norm = family == "qwen3";

  const bool attention_bias = keys.flag("attention_bias", false);
  keys.check(!attention_bias || family == "llama" || family.starts_with("qwen"), "attention_bias",
             family + " has no such bias");
  c.qkv_bias = attention_bias || family == "qwen2";
  c.output_bias = attention_bias && family != "qwen2";
  c.mlp_bias = keys.flag("mlp_bias", false);
  keys.check(!c.mlp_bias || family == "llama", "mlp_bias", family + " has no such bias");
  return c;
}

/// 0 if no layer slides.
inline Index widest_window(const LlamaConfig& c) {
  return c.windows.empty() ? 0 : std::ranges::max(c.windows);
}

inline void write_windows(Json& root, const LlamaConfig& c, const std::string& family) {
  const Index window = widest_window(c);
  erase_key(root, "layer_types");
  if (family == "llama") return;
  root["sliding_window"] = window > 0 ? Json(window) : Json();
  if (family == "mistral") return;
  for (const Index own : c.windows)
    root["layer_types"].push_back(own > 0 ? "sliding_attention" : "full_attention");
  if (family == "ministral") return;
  root["use_sliding_window"] = window > 0;
  const auto first = std::ranges::find(c.windows, window);
  root["max_window_layers"] = window > 0 ? static_cast<Index>(first - c.windows.begin()) : c.layers;
}

/// Spelled so that transformers 4 and 5 read the same model.
inline void write_llama(Json& root, const LlamaConfig& c, const std::string& family) {
  const std::string architecture =
      concat(static_cast<char>(std::toupper(family[0])), family.substr(1), "ForCausalLM");
  for (const char* key : {"rope_parameters", "original_max_position_embeddings"}) erase_key(root, key);
  root.update({{"model_type", family},
               {"architectures", Json::array({architecture})},
               {"vocab_size", c.vocabulary},
               {"hidden_size", c.width},
               {"num_hidden_layers", c.layers},
               {"num_attention_heads", c.heads},
               {"num_key_value_heads", c.kv_heads > 0 ? c.kv_heads : c.heads},
               {"head_dim", c.head_size > 0 ? c.head_size : c.width / c.heads},
               {"intermediate_size", c.mlp_width},
               {"hidden_act", "silu"},
               {"max_position_embeddings", c.positions},
               {"rope_theta", c.rope.theta},
               {"rope_scaling", rope_scaling_json(c.rope)},
               {"rms_norm_eps", shortest_decimal(c.norm_epsilon)},
               {"initializer_range", shortest_decimal(c.init_deviation)},
               {"tie_word_embeddings", c.tied}});
  if (family == "llama" || family == "qwen3") root["attention_bias"] = c.output_bias;
  if (family == "llama") root["mlp_bias"] = c.mlp_bias;
  if (c.padding_token) root["pad_token_id"] = *c.padding_token;
  write_windows(root, c, family);
}

inline void respell_llama(Json& config) {
  const std::string family = config.at("model_type");
  const LlamaConfig c = read_llama(ConfigKeys(config, "config.json: "), family);
  // transformers takes a Mistral whose layers differ for a Ministral.
  write_llama(
      config, c,
      family == "mistral" && widest_window(c) > 0 && std::ranges::min(c.windows) == 0 ? "ministral" : family);
}

inline Family llama_family(const std::string& model_type, const std::vector<std::string>& presets = {},
                           const std::string& wrapper_type = {}) {
  Family family{.model_type = model_type,
                .compose = [](const ConfigKeys& keys) -> Composition {
                  const LlamaConfig c = read_llama(keys, keys.text("model_type", ""));
                  return {language_model(make_model(c)), c.positions};
                },
                .wrapper_type = wrapper_type,
                .respell = respell_llama};
  for (const std::string& name : presets) {
    family.presets.push_back({name, blank_config()});
    write_llama(family.presets.back().config, llama_preset(name), model_type);
  }
  return family;
}

}  // namespace megatrain::detail
