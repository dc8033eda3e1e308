// Llama, and the families that differ from it only in defaults, biases and windows: Mistral, Qwen2 and Qwen3.
//
//   x       = embed(token)
//   for each layer:
//     q, k, v = q_proj, k_proj and v_proj of RMSNorm(x)
//     x       = x + o_proj(attention(RoPE(q), RoPE(k), v))
//     h       = RMSNorm(x)
//     x       = x + down_proj(SiLU(gate_proj(h)) * up_proj(h))
//   logits  = lm_head(RMSNorm(x))
//
// In Mistral and Qwen, attention may see only a sliding window. Qwen2 has biases on q, k and v. Qwen3 applies
// an RMSNorm to each head of q and k, before RoPE. The other families' formulas build on this one.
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

/// Returns each layer's sliding window, or nothing if no layer has one.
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
    if (qwen) {
      // Despite its name, this is the number of first layers that have no window.
      const Index full_layers = keys.integer("max_window_layers", 28, most_extent, 0);
      std::fill_n(windows.begin(), std::min(full_layers, layers), 0);
    }
  }
  if (std::ranges::count(windows, 0) == layers) windows.clear();
  return windows;
}

/// Returns the family's defaults that differ from Llama's, for the keys that are absent or null.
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
  LlamaConfig config = read_decoder(keys.with_changes(llama_defaults(keys, family)));
  config.rope = read_rope(keys, config.positions);
  config.windows = read_windows(keys, family, config.layers);
  config.qk_norm = family == "qwen3";

  const bool attention_bias = keys.flag("attention_bias", false);
  keys.check(!attention_bias || family == "llama" || family.starts_with("qwen"), "attention_bias",
             family + " has no such bias");
  config.qkv_bias = attention_bias || family == "qwen2";
  config.output_bias = attention_bias && family != "qwen2";
  config.mlp_bias = keys.flag("mlp_bias", false);
  keys.check(!config.mlp_bias || family == "llama", "mlp_bias", family + " has no such bias");
  return config;
}

/// Returns 0 if no layer has a sliding window.
inline Index widest_window(const LlamaConfig& config) {
  return config.windows.empty() ? 0 : std::ranges::max(config.windows);
}

/// Each family has its own keys for the windows.
inline void write_windows(Json& root, const LlamaConfig& config, const std::string& family) {
  const Index window = widest_window(config);
  erase_key(root, "layer_types");
  if (family == "llama") return;
  root["sliding_window"] = window > 0 ? Json(window) : Json();
  if (family == "mistral") return;
  for (const Index own : config.windows)
    root["layer_types"].push_back(own > 0 ? "sliding_attention" : "full_attention");
  if (family == "ministral") return;
  root["use_sliding_window"] = window > 0;
  const auto first = std::ranges::find(config.windows, window);
  root["max_window_layers"] = window > 0 ? static_cast<Index>(first - config.windows.begin()) : config.layers;
}

/// Writes the model's keys into `root`, spelled so that transformers 4 and 5 read the same model.
inline void write_llama(Json& root, const LlamaConfig& config, const std::string& family) {
  const std::string architecture =
      concat(static_cast<char>(std::toupper(family[0])), family.substr(1), "ForCausalLM");
  for (const char* key : {"rope_parameters", "original_max_position_embeddings"}) erase_key(root, key);
  root.update({{"model_type", family},
               {"architectures", Json::array({architecture})},
               {"vocab_size", config.vocabulary},
               {"hidden_size", config.width},
               {"num_hidden_layers", config.layers},
               {"num_attention_heads", config.heads},
               {"num_key_value_heads", config.kv_heads > 0 ? config.kv_heads : config.heads},
               {"head_dim", config.head_size > 0 ? config.head_size : config.width / config.heads},
               {"intermediate_size", config.mlp_width},
               {"hidden_act", "silu"},
               {"max_position_embeddings", config.positions},
               {"rope_theta", config.rope.theta},
               {"rope_scaling", rope_scaling_json(config.rope)},
               {"rms_norm_eps", shortest_decimal(config.norm_epsilon)},
               {"initializer_range", shortest_decimal(config.init_deviation)},
               {"tie_word_embeddings", config.tied}});
  if (family == "llama" || family == "qwen3") root["attention_bias"] = config.output_bias;
  if (family == "llama") root["mlp_bias"] = config.mlp_bias;
  if (config.padding_token) root["pad_token_id"] = *config.padding_token;
  write_windows(root, config, family);
}

inline void respell_llama(Json& root) {
  const std::string family = root.at("model_type");
  const LlamaConfig config = read_llama(ConfigKeys(root, "config.json: "), family);
  // Transformers takes a Mistral in which only some layers have a window for a Ministral.
  const bool layers_differ = widest_window(config) > 0 && std::ranges::min(config.windows) == 0;
  write_llama(root, config, family == "mistral" && layers_differ ? "ministral" : family);
}

/// `presets` are names that `llama_preset` knows.
inline Family llama_family(const std::string& model_type, const std::vector<std::string>& presets = {},
                           const std::string& wrapper_type = {}) {
  Family family{.model_type = model_type,
                .compose = [](const ConfigKeys& keys) -> Composition {
                  const LlamaConfig config = read_llama(keys, keys.text("model_type", ""));
                  return {language_model(make_model(config)), config.positions};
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
