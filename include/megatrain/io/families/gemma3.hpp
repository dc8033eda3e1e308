// Gemma 3. Every norm N is an RMSNorm with the gain 1 + w. On q and k it acts on each head.
//
//   x       = embed(token) * sqrt(hidden_size)
//   for each layer:
//     q, k, v = q_proj, k_proj and v_proj of N(x)
//     x       = x + N(o_proj(attention(RoPE(N(q)), RoPE(N(k)), v)))
//     h       = N(x)
//     x       = x + N(down_proj(GELU(gate_proj(h)) * up_proj(h)))
//   logits  = lm_head(N(x))
//
// Attention's scores are divided by sqrt(query_pre_attn_scalar). Five of every six layers see only a sliding
// window, and have a RoPE of their own. towers/siglip.hpp has the formula of the tower.
#pragma once

#include <cmath>

#include "megatrain/io/families/decoder_keys.hpp"
#include "megatrain/io/families/rope_keys.hpp"
#include "megatrain/io/families/towers/siglip.hpp"

namespace megatrain::detail {

/// Reads the keys that Gemma 3 and 4 share.
inline LlamaConfig read_gemma(const ConfigKeys& given) {
  given.check(given.text("hidden_activation", "gelu_pytorch_tanh") == "gelu_pytorch_tanh",
              "hidden_activation", "only gelu_pytorch_tanh is implemented");
  const ConfigKeys keys = given.with_changes({{"hidden_act", nullptr}}).with_defaults(Json::parse(R"({
    "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4,
    "head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": true, "pad_token_id": 0})"));
  LlamaConfig config = read_decoder(keys);
  config.qk_norm = true;
  config.qkv_bias = config.output_bias = keys.flag("attention_bias", false);
  config.windows = read_layer_windows(keys, config.layers, keys.integer("sliding_window", 0, most_positions),
                                      keys.integer("sliding_window_pattern", 6));
  return config;
}

/// Builds the model that Gemma 3 and 4 share, and calls `change(block, layer)` for each block. Its norms have
/// the gain `gain_offset` + w.
template <class Change>
Composition compose_gemma(const LlamaConfig& config, float gain_offset, Change change) {
  const Norm norm{NormKind::rms, config.norm_epsilon, gain_offset};
  Composition result = compose_decoder(config, [&](DenseBlock& block, Index layer) {
    block.before_mixer.norm = norm;
    block.mixer.q_norm.norm = norm;
    block.mixer.k_norm.norm = norm;
    block.after_mixer = {"post_attention_layernorm", config.width, norm};
    block.before_feed_forward = {"pre_feedforward_layernorm", config.width, norm};
    block.feed_forward.activation = Activation::geglu;
    block.after_feed_forward = {"post_feedforward_layernorm", config.width, norm};
    change(block, layer);
  });
  result.model.input.scale = std::sqrt(static_cast<float>(config.width));
  result.model.head.norm = norm;
  return result;
}

inline Composition compose_gemma3(const ConfigKeys& keys) {
  keys.check(!keys.flag("use_bidirectional_attention", false), "use_bidirectional_attention",
             "only causal attention is implemented");
  const LlamaConfig config = read_gemma(
      keys.with_defaults({{"vocab_size", 262208}, {"num_hidden_layers", 26}, {"sliding_window", 4096}}));
  const auto scale = static_cast<float>(1 / std::sqrt(keys.positive("query_pre_attn_scalar", 256)));
  const TwoRopes ropes =
      read_two_ropes(keys, config.positions, 1e6, keys.positive("rope_local_base_freq", 1e4));
  return compose_gemma(config, 1, [&](DenseBlock& block, Index /*layer*/) {
    block.mixer.shape.score_scale = scale;
    block.mixer.rope = block.mixer.shape.window > 0 ? ropes.local : ropes.global;
  });
}

inline Family gemma3_family() {
  const char* text = R"({
    "model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], "vocab_size": 262208,
    "hidden_size": 5376, "num_hidden_layers": 62, "intermediate_size": 21504, "num_attention_heads": 32,
    "num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168, "sliding_window": 1024,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "pad_token_id": null})";
  const char* wrapper = R"({
    "model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "vision_config": {
      "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16,
      "image_size": 896, "patch_size": 14, "vision_use_head": false}})";
  return {.model_type = "gemma3_text",
          .compose = compose_gemma3,
          .presets = {wrapped_in(preset_of("gemma3-27b", text), wrapper)},
          .wrapper_type = "gemma3",
          .add_tower = add_gemma3_tower};
}

}  // namespace megatrain::detail
