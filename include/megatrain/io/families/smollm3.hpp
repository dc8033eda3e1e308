// SmolLM3: Llama, except that every fourth layer has no RoPE.
//
//   x       = x + o_proj(attention(RoPE(q), RoPE(k), v))    in most layers
//   x       = x + o_proj(attention(q, k, v))                in the others, which may have a sliding window
#pragma once

#include <vector>

#include "megatrain/io/families/decoder_keys.hpp"
#include "megatrain/io/families/rope_keys.hpp"

namespace megatrain::detail {

inline Composition compose_smollm3(const ConfigKeys& given) {
  const ConfigKeys keys = given.with_defaults(Json::parse(R"({
    "vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
    "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "pad_token_id": 128004,
    "tie_word_embeddings": true})"));
  LlamaConfig config = read_decoder(keys);
  config.rope = read_rope(keys, config.positions);
  config.qkv_bias = config.output_bias = keys.flag("attention_bias", false);
  config.mlp_bias = keys.flag("mlp_bias", false);
  const Index window =
      keys.flag("use_sliding_window", false) ? keys.integer("sliding_window", 0, most_positions) : 0;
  config.windows = read_layer_windows(keys, config.layers, window);

  const Json& listed = keys["no_rope_layers"];  // Despite its name, a 1 means RoPE.
  keys.check(listed.is_null() || (listed.is_array() && count(listed) >= config.layers), "no_rope_layers",
             concat("it must list ", config.layers, " layers"));
  const Index period = keys.integer("no_rope_layer_interval", 4);
  return compose_decoder(config, [&](DenseBlock& block, Index layer) {
    const bool has_rope = listed.is_null() ? (layer + 1) % period != 0 : is_set(*(listed.begin() + layer));
    if (has_rope) return;
    block.mixer.rope.reset();
    if (config.windows.empty()) block.mixer.shape.window = window;
  });
}

inline Family smollm3_family() {
  return {.model_type = "smollm3", .compose = compose_smollm3, .rare_keys = {"no_rope_layers"}};
}

}  // namespace megatrain::detail
