// config.json to a `ModelConfig`, with the defaults and the precedence of transformers. A key that would
// change the mathematics is honoured or refused by name.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <string>
#include <vector>

#include "megatrain/io/models/config_keys.hpp"
#include "megatrain/models/presets.hpp"

namespace megatrain::detail {

inline double yarn_amplitude(double factor, double weight = 1) {
  return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor);
}

inline void read_yarn(Rope& rope, const ConfigKeys& keys, Index positions) {
  const auto nonzero = [&](const char* key, double fallback) {
    return is_set(keys[key]) ? keys.positive(key) : fallback;
  };
  rope.scaling = RopeScaling::yarn;
  rope.factor = keys.positive("factor", static_cast<double>(positions) / rope.original_length);
  rope.fast_turns = nonzero("beta_fast", 32);
  rope.slow_turns = nonzero("beta_slow", 1);
  rope.whole_pairs = keys.flag("truncate", true);
  const double above = nonzero("mscale", 0);
  const double below = nonzero("mscale_all_dim", 0);
  rope.amplitude = keys.positive("attention_factor",
                                 above > 0 && below > 0
                                     ? yarn_amplitude(rope.factor, above) / yarn_amplitude(rope.factor, below)
                                     : yarn_amplitude(rope.factor));
}

/// transformers 4 writes `rope_theta` and `rope_scaling`; transformers 5 writes `rope_parameters`.
inline Rope read_rope(const ConfigKeys& top, Index positions) {
  const bool old_spelling = is_set(top["rope_scaling"]);
  const ConfigKeys keys = top.section(old_spelling ? "rope_scaling" : "rope_parameters");
  for (const char* key : {"full_attention", "sliding_attention", "mrope_section"})
    keys.check(!keys.has(key), key, "only one plain RoPE for all layers is implemented");
  for (const ConfigKeys& level : {top, keys}) {
    level.check(level.positive("partial_rotary_factor", 1) == 1, "partial_rotary_factor",
                "only 1 is implemented");
  }

  Rope rope{.theta = keys.positive("rope_theta", top.positive("rope_theta", 10000))};
  (keys.has("rope_theta") ? keys : top).check(rope.theta > 1, "rope_theta", "it must be above 1");
  // Adding rope_scaling to a newer file makes transformers forget the file's own rope_theta.
  const ConfigKeys hidden = top.section("rope_parameters");
  hidden.check(!old_spelling || hidden.positive("rope_theta", rope.theta) == rope.theta, "rope_theta",
               "rope_scaling hides it, so move the scaling into rope_parameters");

  const char* type_key = keys.has("rope_type") ? "rope_type" : "type";
  const std::string type = keys.text(type_key, "default");
  keys.check(keys.has(type_key) || !keys.has("factor"), "rope_type", "a factor needs one");
  if (type == "default") return rope;
  if (type == "linear") {
    rope.scaling = RopeScaling::linear;
    rope.factor = keys.positive("factor");
    return rope;
  }
  keys.check(type == "llama3" || type == "yarn", type_key,
             "only default, linear, llama3 and yarn are implemented");
  const char* original = "original_max_position_embeddings";
  rope.original_length = static_cast<double>(
      top.integer(original, keys.integer(original, positions, most_positions), most_positions));
  if (type == "yarn") {
    read_yarn(rope, keys, positions);
    return rope;
  }
  rope.scaling = RopeScaling::llama3;
  rope.factor = keys.positive("factor");
  rope.slow_turns = keys.positive("low_freq_factor");
  rope.fast_turns = keys.positive("high_freq_factor");
  keys.check(rope.fast_turns > rope.slow_turns, "high_freq_factor", "it must be above low_freq_factor");
  return rope;
}

inline std::vector<Index> read_windows(const ConfigKeys& keys, const std::string& family, Index layers) {
  const bool qwen = family.starts_with("qwen");
  keys.check(family != "llama" || !is_set(keys["sliding_window"]), "sliding_window",
             "Llama has none, so remove the key or make model_type \"mistral\"");
  const bool enabled = qwen ? keys.flag("use_sliding_window", false) : family != "llama";
  Index window = 0;
  if (enabled) window = keys.has("sliding_window") ? keys.integer("sliding_window", 0, most_positions) : 4096;

  std::vector<Index> windows(static_cast<std::size_t>(layers), window);
  if (const Json& types = keys["layer_types"]; !types.is_null()) {
    keys.check(types.is_array() && count(types) == layers, "layer_types",
               concat("it must list ", layers, " layers"));
    for (std::size_t i = 0; i < windows.size(); ++i) {
      const bool slides = types[i] == "sliding_attention";
      keys.check(slides || types[i] == "full_attention", "layer_types",
                 "only full_attention and sliding_attention are implemented");
      keys.check(!slides || window > 0, "layer_types",
                 "sliding layers need sliding_window to be set and in use");
      if (!slides) windows[i] = 0;
    }
  } else if (qwen) {
    const Index full = keys.integer("max_window_layers", 28, most_extent, 0);
    std::fill_n(windows.begin(), std::min(full, layers), 0);
  }
  if (std::ranges::count(windows, 0) == layers) windows.clear();
  return windows;
}

inline LlamaConfig read_llama_sizes(const ConfigKeys& keys, const std::string& family) {
  const bool llama = family == "llama";
  const bool qwen = family.starts_with("qwen");
  const auto by_family = [&](Index for_llama, Index for_mistral, Index for_qwen) {
    if (qwen) return for_qwen;
    return llama ? for_llama : for_mistral;
  };
  LlamaConfig c{
      .vocabulary = keys.integer("vocab_size", by_family(32000, 32000, 151936), most_table_rows),
      .width = keys.integer("hidden_size", 4096),
      .layers = keys.integer("num_hidden_layers", 32, most_layers),
      .heads = keys.integer("num_attention_heads", 32),
      .mlp_width = keys.integer("intermediate_size", by_family(11008, 14336, 22016)),
      .positions = keys.integer("max_position_embeddings", by_family(2048, 131072, 32768), most_positions)};
  c.kv_heads = keys.has("num_key_value_heads") ? keys.integer("num_key_value_heads", c.heads)
                                               : by_family(c.heads, 8, 32);
  keys.check(c.heads % c.kv_heads == 0, "num_key_value_heads",
             concat(c.kv_heads, " does not divide the ", c.heads, " attention heads"));
  keys.check(keys.has("head_dim") || family == "qwen3" || c.width % c.heads == 0, "num_attention_heads",
             concat(c.heads, " heads do not divide the width ", c.width, ", and there is no head_dim"));
  c.head_size = keys.integer("head_dim", family == "qwen3" ? 128 : c.width / c.heads);
  keys.check(c.head_size > 0 && c.head_size % 2 == 0 && c.head_size * c.heads <= most_extent,
             keys.has("head_dim") ? "head_dim" : "num_attention_heads",
             concat("RoPE cannot work on ", c.heads, " heads of size ", c.head_size));
  if (!keys["pad_token_id"].is_null()) {
    // A negative id counts from the end, as in PyTorch.
    const Index id = keys.integer("pad_token_id", 0, c.vocabulary - 1, -c.vocabulary);
    c.padding_token = static_cast<Token>(id < 0 ? id + c.vocabulary : id);
  }
  return c;
}

inline LlamaConfig read_llama(const ConfigKeys& keys, const std::string& family) {
  LlamaConfig c = read_llama_sizes(keys, family);
  const std::string activation = keys.text("hidden_act", "silu");
  keys.check(activation == "silu" || activation == "swish", "hidden_act", "only silu is implemented");
  c.rope = read_rope(keys, c.positions);
  c.windows = read_windows(keys, family, c.layers);
  c.norm_epsilon = static_cast<float>(keys.positive("rms_norm_eps", 1e-6));
  c.init_deviation = static_cast<float>(keys.positive("initializer_range", 0.02));
  c.tied = keys.flag("tie_word_embeddings", false);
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

inline GptConfig read_gpt(const ConfigKeys& keys) {
  const std::string activation = keys.text("activation_function", "gelu_new");
  keys.check(activation == "gelu_new" || activation == "gelu_pytorch_tanh" || activation == "gelu_fast",
             "activation_function", "only GELU's tanh form (gelu_new) is implemented");
  keys.check(keys.flag("scale_attn_weights", true), "scale_attn_weights", "only true is implemented");
  // transformers lets the names that other families use override GPT-2's own.
  const auto size = [&](const char* common, const char* own, Index fallback, Index most = most_extent) {
    return keys.integer(common, keys.integer(own, fallback, most), most);
  };
  const GptConfig c{.vocabulary = keys.integer("vocab_size", 50257, most_table_rows),
                    .positions = size("max_position_embeddings", "n_positions", 1024, most_table_rows),
                    .width = size("hidden_size", "n_embd", 768),
                    .layers = size("num_hidden_layers", "n_layer", 12, most_layers),
                    .heads = size("num_attention_heads", "n_head", 12),
                    .mlp_width = keys.integer("n_inner", 0),
                    .norm_epsilon = static_cast<float>(keys.positive("layer_norm_epsilon", 1e-5)),
                    .tied = keys.flag("tie_word_embeddings", true),
                    .init_deviation = static_cast<float>(keys.positive("initializer_range", 0.02))};
  keys.check(c.width % c.heads == 0, "n_head", concat(c.heads, " does not divide the width ", c.width));
  return c;
}

inline void refuse_other_mathematics(const ConfigKeys& keys) {
  for (const char* key : {"quantization_config", "quantization", "compression_config"})
    keys.check(!is_set(keys[key]), key, "quantized weights cannot be trained, so use the unquantized model");
  keys.check(!is_set(member(keys["auto_map"], "AutoModelForCausalLM")), "auto_map",
             "a model with code of its own cannot be trained; remove the key if the model is the plain one");
  keys.check(keys["is_causal"] != false, "is_causal", "only causal attention is implemented");
  for (const char* key : {"add_cross_attention", "attention_chunk_size", "attn_logit_softcapping", "clip_qkv",
                          "final_logit_softcapping", "is_encoder_decoder", "no_rope_layers", "num_experts",
                          "num_local_experts", "per_layer_config", "pruned_heads", "rope_interleaved",
                          "scale_attn_by_inverse_layer_idx", "transformers_weights"}) {
    keys.check(!is_set(keys[key]), key, "that is not implemented");
  }
}

/// `name` says in messages where the JSON came from.
inline ModelConfig read_config(const Json& root, const std::string& name) {
  const ConfigKeys keys(root, name + ": ");
  const std::string family = keys.text("model_type", "");
  keys.check(family == "gpt2" || family == "llama" || family == "mistral" || family == "ministral" ||
                 family == "qwen2" || family == "qwen3",
             "model_type", "the supported ones are gpt2, llama, mistral, ministral, qwen2 and qwen3");
  refuse_other_mathematics(keys);
  if (family == "gpt2") return read_gpt(keys);
  return read_llama(keys, family);
}

}  // namespace megatrain::detail
