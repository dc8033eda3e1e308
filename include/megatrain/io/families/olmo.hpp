// OLMo 2 and 3: Llama with its norms behind the branches. Every norm N is an RMSNorm.
//
//   for each layer:
//     q, k, v = q_proj, k_proj and v_proj of x
//     x       = x + N(o_proj(attention(RoPE(N(q)), RoPE(N(k)), v)))
//     x       = x + N(down_proj(SiLU(gate_proj(x)) * up_proj(x)))
//
// The norms of q and k each span all heads together. In OLMo 3, three of every four layers see only a sliding
// window, and their RoPE is not stretched.
#pragma once

#include <string>

#include "megatrain/io/families/decoder_keys.hpp"
#include "megatrain/io/families/rope_keys.hpp"

namespace megatrain::detail {

inline Composition compose_olmo(const ConfigKeys& given) {
  const ConfigKeys keys =
      given.with_defaults({{"vocab_size", 50304}, {"rms_norm_eps", 1e-5}, {"pad_token_id", 1}});
  refuse_set(keys, {"mlp_bias"});
  LlamaConfig config = read_decoder(keys);
  config.qk_norm = true;
  config.qkv_bias = config.output_bias = keys.flag("attention_bias", false);
  TwoRopes ropes;
  if (keys["model_type"] == "olmo3") {
    const Index window =
        keys.has("sliding_window") ? keys.integer("sliding_window", 0, most_positions) : 4096;
    config.windows = read_layer_windows(keys, config.layers, window, 4);
    ropes = read_two_ropes(keys, config.positions, 5e5, 5e5);
  } else {
    refuse_set(keys, {"sliding_window"});
    ropes.global = read_rope(keys, config.positions);
  }
  return compose_decoder(config, [&](DenseBlock& block, Index /*layer*/) {
    Attention& attention = block.mixer;
    attention.q_norm.width = attention.shape.query_width();
    attention.k_norm.width = attention.shape.kv_width();
    attention.rope = attention.shape.window > 0 ? ropes.local : ropes.global;
    block.after_mixer = {"post_attention_layernorm", config.width, attention.q_norm.norm};
    block.after_feed_forward = {"post_feedforward_layernorm", config.width, attention.q_norm.norm};
    block.before_mixer = block.before_feed_forward = {};
  });
}

inline Family olmo_family(const std::string& model_type) {
  return {.model_type = model_type, .compose = compose_olmo};
}

}  // namespace megatrain::detail
