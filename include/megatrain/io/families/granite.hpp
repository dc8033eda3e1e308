// Granite: Llama with four multipliers.
//
//   x       = embed(token) * embedding_multiplier
//   for each layer:
//     x       = x + residual_multiplier * Llama's attention(RMSNorm(x))
//     x       = x + residual_multiplier * Llama's MLP(RMSNorm(x))
//   logits  = lm_head(RMSNorm(x)) / logits_scaling
//
// Attention's scores are multiplied by attention_multiplier, in place of 1 / sqrt(head_dim).
#pragma once

#include "megatrain/io/families/decoder_keys.hpp"
#include "megatrain/io/families/rope_keys.hpp"

namespace megatrain::detail {

inline Composition compose_granite(const ConfigKeys& keys) {
  refuse_set(keys, {"sliding_window"});
  LlamaConfig config = read_decoder(keys);
  config.rope = read_rope(keys, config.positions);
  config.qkv_bias = config.output_bias = keys.flag("attention_bias", false);
  config.mlp_bias = keys.flag("mlp_bias", false);
  const auto multiplier = [&](const char* key) { return static_cast<float>(keys.positive(key, 1)); };
  Composition result = compose_decoder(config, [&](DenseBlock& block, Index /*layer*/) {
    block.mixer.shape.score_scale = multiplier("attention_multiplier");
    block.after_mixer.scale = block.after_feed_forward.scale = multiplier("residual_multiplier");
  });
  result.model.input.scale = multiplier("embedding_multiplier");
  result.model.head.logit_shape.scale = 1 / multiplier("logits_scaling");
  return result;
}

inline Family granite_family() { return {.model_type = "granite", .compose = compose_granite}; }

}  // namespace megatrain::detail
