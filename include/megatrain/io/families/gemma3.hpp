// Gemma 3: Llama's block with a norm behind each branch too, norms of the form (1 + w), GeGLU, scaled
// embeddings, and layers that see a window, with a RoPE of their own, between those that see all.
#pragma once

#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/io/families/family.hpp"
#include "megatrain/io/families/rope_keys.hpp"

namespace megatrain::detail {

/// The global layers' and the local ones'. `rope_scaling` is laid over the first alone.
inline std::pair<Rope, Rope> read_gemma3_ropes(const ConfigKeys& keys, Index positions) {
  const ConfigKeys both = keys.section("rope_parameters");
  keys.check(!both.has("rope_type") && !both.has("rope_theta"), "rope_parameters",
             "it must have a section for each type of layer");
  const ConfigKeys global = both.section("full_attention");
  const double theta = global.positive("rope_theta", keys.positive("rope_theta", 1e6));
  return {read_rope_keys(is_set(keys["rope_scaling"]) ? keys.section("rope_scaling") : global, keys, theta,
                         positions),
          read_rope_keys(both.section("sliding_attention"), keys, keys.positive("rope_local_base_freq", 1e4),
                         positions)};
}

inline Composition compose_gemma3(const ConfigKeys& keys) {
  keys.check(keys.text("hidden_activation", "gelu_pytorch_tanh") == "gelu_pytorch_tanh", "hidden_activation",
             "only gelu_pytorch_tanh is implemented");
  keys.check(!keys.flag("use_bidirectional_attention", false), "use_bidirectional_attention",
             "only causal attention is implemented");
  const Index vocabulary = keys.integer("vocab_size", 262208, most_table_rows);
  const Index width = keys.integer("hidden_size", 2304);
  const Index layers = keys.integer("num_hidden_layers", 26, most_layers);
  const Index positions = keys.integer("max_position_embeddings", 131072, most_positions);
  const auto deviation = static_cast<float>(keys.positive("initializer_range", 0.02));
  const Norm norm{NormKind::rms, static_cast<float>(keys.positive("rms_norm_eps", 1e-6)), /*gain_offset=*/1};
  const AttentionShape shape{
      .heads = keys.integer("num_attention_heads", 8),
      .kv_heads = keys.integer("num_key_value_heads", 4),
      .head_size = keys.integer("head_dim", 256),
      .score_scale = static_cast<float>(1 / std::sqrt(keys.positive("query_pre_attn_scalar", 256)))};
  check_heads(keys, shape.heads, shape.kv_heads, shape.head_size);
  const bool bias = keys.flag("attention_bias", false);

  DenseBlock block = LlamaBlock{.width = width,
                                .attention = shape,
                                .mlp_width = keys.integer("intermediate_size", 9216),
                                .qkv_bias = bias,
                                .output_bias = bias,
                                .qk_norm = true,
                                .init_deviation = deviation,
                                .output_init_deviation = deviation}
                         .block();
  block.before_mixer.norm = block.mixer.q_norm.norm = block.mixer.k_norm.norm = norm;
  block.after_mixer = {"post_attention_layernorm", width, norm};
  block.before_feed_forward = {"pre_feedforward_layernorm", width, norm};
  block.feed_forward.activation = Activation::geglu;
  block.after_feed_forward = {"post_feedforward_layernorm", width, norm};

  const Index window = keys.integer("sliding_window", 4096, most_positions);
  const Index period = keys.integer("sliding_window_pattern", 6);
  const std::vector<Index> listed = read_layer_windows(keys, layers, window);
  const auto [global, local] = read_gemma3_ropes(keys, positions);
  Stack<AnyBlock> blocks{"model.layers.{}.", {}};
  for (Index i = 0; i < layers; ++i) {
    const bool slides = listed.empty() ? (i + 1) % period != 0 : view_of(listed)[i] > 0;
    block.mixer.shape.window = slides ? window : 0;
    block.mixer.rope = slides ? local : global;
    blocks.layers.emplace_back(block);
  }
  const TokenEmbedding embedding{.vocabulary = vocabulary,
                                 .width = width,
                                 .init_deviation = deviation,
                                 .padding_token = read_padding_token(keys, vocabulary, 0),
                                 .scale = std::sqrt(static_cast<float>(width))};
  const LossHead head{.vocabulary = vocabulary,
                      .width = width,
                      .norm = norm,
                      .tied = keys.flag("tie_word_embeddings", true),
                      .init_deviation = deviation};
  return {{embedding, head, {}, std::move(blocks)}, positions};
}

inline Family gemma3_family() {
  Json large = blank_config();
  large.update(Json::parse(R"({
    "model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], "vocab_size": 262208,
    "hidden_size": 5376, "num_hidden_layers": 62, "intermediate_size": 21504, "num_attention_heads": 32,
    "num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168, "sliding_window": 1024,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "pad_token_id": null})"));
  return {.model_type = "gemma3_text",
          .compose = compose_gemma3,
          .presets = {{"gemma3-27b", large}},
          .wrapper_type = "gemma3"};
}

}  // namespace megatrain::detail
