// A `ModelConfig` to config.json, spelled so that transformers 4 and 5 read the same model.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <iterator>
#include <string>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "megatrain/io/models/config_reader.hpp"

namespace megatrain::detail {

/// 1e-05 rather than 9.999999747378752e-06.
inline double shortest_decimal(float value) {
  std::array<char, 32> text{};
  double result = 0;
  std::from_chars(text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr, result);
  return result;
}

/// With its other spellings, which the reader passes over only beside the right one.
inline void erase_key(Json& root, const std::string& key) {
  for (auto entry = root.begin(); entry != root.end();)
    entry = is_spelling_of(entry.key(), key) ? root.erase(entry) : std::next(entry);
}

inline Json rope_scaling_json(const Rope& rope) {
  if (rope.scaling == RopeScaling::none) return nullptr;
  Json keys = {{"rope_type", "linear"}, {"factor", rope.factor}};
  if (rope.scaling != RopeScaling::linear)
    keys["original_max_position_embeddings"] = static_cast<Index>(rope.original_length);
  if (rope.scaling == RopeScaling::llama3) {
    keys.update({{"rope_type", "llama3"},
                 {"low_freq_factor", rope.slow_turns},
                 {"high_freq_factor", rope.fast_turns}});
  } else if (rope.scaling == RopeScaling::yarn) {
    keys.update({{"rope_type", "yarn"}, {"beta_slow", rope.slow_turns}, {"beta_fast", rope.fast_turns}});
    if (rope.amplitude != yarn_amplitude(rope.factor)) keys["attention_factor"] = rope.amplitude;
    if (!rope.whole_pairs) keys["truncate"] = false;
  }
  return keys;
}

/// 0 if no layer slides.
inline Index widest_window(const LlamaConfig& c) {
  return c.windows.empty() ? 0 : std::ranges::max(c.windows);
}

/// The `model_type` and the class that go with a shape. `given` breaks the one tie.
inline std::pair<std::string, std::string> family_of(const LlamaConfig& c, const Json& given) {
  if (c.qk_norm) return {"qwen3", "Qwen3ForCausalLM"};
  if (c.qkv_bias && !c.output_bias) return {"qwen2", "Qwen2ForCausalLM"};
  const bool slides = widest_window(c) > 0;
  if (given == "ministral" || (slides && std::ranges::min(c.windows) == 0))
    return {"ministral", "MinistralForCausalLM"};
  if (given == "mistral" || slides) return {"mistral", "MistralForCausalLM"};
  return {"llama", "LlamaForCausalLM"};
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

inline void write_shape(Json& root, const LlamaConfig& c) {
  const auto [family, architecture] = family_of(c, member(root, "model_type"));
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

  const auto traits = [](const LlamaConfig& x) {
    return std::tuple(x.qkv_bias, x.output_bias, x.mlp_bias,
                      widest_window(x) > 0 ? x.windows : std::vector<Index>{}, x.rope.amplitude);
  };
  require(traits(read_llama(ConfigKeys(root, "the export's config.json: "), family)) == traits(c),
          "no Hugging Face model has this combination of biases, sliding windows and RoPE, so it cannot be "
          "exported");
}

inline void write_shape(Json& root, const GptConfig& c) {
  for (const char* alias :
       {"hidden_size", "max_position_embeddings", "num_attention_heads", "num_hidden_layers"})
    erase_key(root, alias);
  root.update({{"model_type", "gpt2"},
               {"architectures", Json::array({"GPT2LMHeadModel"})},
               {"vocab_size", c.vocabulary},
               {"n_positions", c.positions},
               {"n_embd", c.width},
               {"n_layer", c.layers},
               {"n_head", c.heads},
               {"n_inner", c.mlp_width > 0 ? Json(c.mlp_width) : Json()},
               {"activation_function", "gelu_new"},
               {"layer_norm_epsilon", shortest_decimal(c.norm_epsilon)},
               {"initializer_range", shortest_decimal(c.init_deviation)},
               {"tie_word_embeddings", c.tied}});
}

/// `root` is the config.json that the model came with, whose other keys stay, or null.
inline Json write_config(const ModelConfig& config, DType type, Json root = nullptr) {
  if (root.is_null()) {
    // Left out, these would default to the ids of a tokenizer that the model has never met, and to dropout.
    root = {{"bos_token_id", nullptr}, {"eos_token_id", nullptr}};
    if (std::holds_alternative<GptConfig>(config))
      root.update({{"attn_pdrop", 0.0}, {"embd_pdrop", 0.0}, {"resid_pdrop", 0.0}});
  }
  root.erase("_name_or_path");
  root["dtype"] = root["torch_dtype"] = type == DType::fp32 ? "float32" : "bfloat16";
  std::visit([&](const auto& shape) { write_shape(root, shape); }, config);
  return root;
}

}  // namespace megatrain::detail
