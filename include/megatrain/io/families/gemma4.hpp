// Gemma 4. Every norm N is an RMSNorm with the plain gain w, and N0 is one without a gain.
//
//   x       = embed(token) * sqrt(hidden_size)
//   for each layer:
//     q, k, v = q_proj, k_proj and v_proj of N(x)
//     x       = x + N(o_proj(attention(RoPE(N(q)), RoPE(N(k)), N0(v))))
//     h       = N(x)
//     x       = (x + N(down_proj(GELU(gate_proj(h)) * up_proj(h)))) * layer_scalar
//   logits  = cap * tanh(lm_head(N(x)) / cap), if final_logit_softcapping gives a cap
//
// Attention's scores are not scaled. Most layers see only a sliding window. The others have wider heads, of
// which RoPE rotates only some pairs, and with attention_k_eq_v they take v = k. gemma4_experts.hpp has the
// formula of the mixture, and towers/gemma4.hpp that of the tower.
#pragma once

#include <charconv>
#include <map>
#include <string>

#include "megatrain/io/families/gemma3.hpp"
#include "megatrain/io/families/gemma4_experts.hpp"
#include "megatrain/io/families/towers/gemma4.hpp"

namespace megatrain::detail {

inline Rope read_gemma4_rope(const ConfigKeys& top, const char* layer_type, Index positions) {
  const ConfigKeys keys = top.section("rope_parameters").section(layer_type);
  const double theta = keys.positive("rope_theta");
  if (keys.text("rope_type", "") != "proportional") return read_layer_rope(keys, top, theta, positions);
  return {.theta = theta,
          .scaling = RopeScaling::proportional,
          .factor = keys.positive("factor", 1),
          .share = read_turned_share(keys, read_turned_share(top, 1))};
}

/// Returns, by layer, the keys of each layer whose heads differ from the others'. Published folders have one
/// set of keys for all layers with full attention, and transformers saves them as `per_layer_config`.
inline std::map<Index, ConfigKeys> read_gemma4_layers(const ConfigKeys& keys, const LlamaConfig& config) {
  std::map<Index, ConfigKeys> layers;
  const ConfigKeys listed = keys.section("per_layer_config");
  for (const auto& entry : keys["per_layer_config"].items()) {
    const ConfigKeys own = listed.section(entry.key());
    Index layer = -1;
    std::from_chars(entry.key().data(), entry.key().data() + entry.key().size(), layer);
    listed.check(layer >= 0 && layer < config.layers, entry.key(), "there is no such layer");
    for (const auto& key : entry.value().items()) {
      own.check(key.key() == "head_dim" || key.key() == "num_key_value_heads", key.key(),
                "only head_dim and num_key_value_heads can differ between layers");
    }
    layers.emplace(layer, own);
  }
  if (keys.has("per_layer_config")) return layers;
  const Index kv_heads = keys.flag("attention_k_eq_v", false)
                             ? keys.integer("num_global_key_value_heads", config.kv_heads)
                             : config.kv_heads;
  const ConfigKeys global = keys.with_changes(
      {{"head_dim", keys.integer("global_head_dim", 512)}, {"num_key_value_heads", kv_heads}});
  for (Index i = 0; i < config.layers; ++i) {
    if (view_of(config.windows)[i] == 0) layers.emplace(i, global);
  }
  return layers;
}

/// Resizes the norms and projections of Llama's attention after its `shape` has changed.
inline void fit_to_shape(Attention& attention) {
  const AttentionShape& shape = attention.shape;
  attention.q_norm.width = shape.head_size;
  attention.k_norm.width = shape.head_size;
  attention.qkv.outputs[0].width = shape.query_width();
  attention.qkv.outputs[1].width = shape.kv_width();
  attention.qkv.outputs[2].width = shape.kv_width();
  attention.out.inputs = shape.query_width();
}

inline Composition compose_gemma4(const ConfigKeys& given) {
  const bool unified = given["model_type"] == "gemma4_unified_text";
  Json defaults = Json::parse(R"({"vocab_size": 262144, "num_hidden_layers": 30, "rope_parameters": {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})");
  defaults.update(unified ? Json{{"sliding_window", 1024}, {"max_position_embeddings", 262144}}
                          : Json{{"sliding_window", 512}, {"hidden_size_per_layer_input", 256}});
  const ConfigKeys keys = given.with_defaults(defaults);
  for (const char* key : {"hidden_size_per_layer_input", "num_kv_shared_layers"})
    keys.check(!is_set(keys[key]), key, "that is not implemented");
  keys.check(keys.text("use_bidirectional_attention", "vision") == "vision", "use_bidirectional_attention",
             "only causal attention is implemented");
  refuse_set(keys, {"rope_scaling", "sliding_window_pattern"});
  if (unified) refuse_set(keys, {"enable_moe_block"});

  LlamaConfig config = read_gemma(keys);
  config.windows.back() = 0;  // Transformers gives the last layer full attention, whatever the keys say.
  const TwoRopes ropes{read_gemma4_rope(keys, "full_attention", config.positions),
                       read_gemma4_rope(keys, "sliding_attention", config.positions)};
  const std::map<Index, ConfigKeys> differing = read_gemma4_layers(keys, config);
  Composition result = compose_gemma(config, 0, [&](DenseBlock& block, Index layer) {
    Attention& attention = block.mixer;
    if (const auto own = differing.find(layer); own != differing.end()) {
      attention.shape.head_size = own->second.integer("head_dim", config.head_size);
      attention.shape.kv_heads = own->second.integer("num_key_value_heads", config.kv_heads);
      check_heads(own->second, config.heads, attention.shape.kv_heads, attention.shape.head_size);
      fit_to_shape(attention);
    }
    attention.shape.score_scale = 1;
    attention.rope = attention.shape.window > 0 ? ropes.local : ropes.global;
    attention.v_norm = {.width = attention.shape.head_size, .norm = {NormKind::rms, config.norm_epsilon, 1}};
    attention.keys_as_values = attention.shape.window == 0 && keys.flag("attention_k_eq_v", false);
    if (attention.keys_as_values) attention.qkv.outputs.pop_back();
    block.output_scale = "layer_scalar";
  });
  result.model.head.logit_shape.cap = static_cast<float>(keys.positive("final_logit_softcapping", 0));
  return keys.flag("enable_moe_block", false) ? with_gemma4_experts(keys, config, result) : result;
}

inline Family gemma4_family(const std::string& wrapper_type) {
  const bool has_experts = wrapper_type == "gemma4";
  Family family{.model_type = wrapper_type + "_text",
                .compose = compose_gemma4,
                .wrapper_type = wrapper_type,
                .has_experts = has_experts,
                .stores_fused = has_experts,
                .rare_keys = {"final_logit_softcapping", "per_layer_config"}};
  if (!has_experts) return family;
  const char* text = R"({
    "model_type": "gemma4_text", "architectures": ["Gemma4ForCausalLM"], "vocab_size": 262144, "hidden_size": 2816,
    "intermediate_size": 2112, "num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2,
    "attention_k_eq_v": true, "sliding_window": 1024, "max_position_embeddings": 262144, "pad_token_id": null,
    "final_logit_softcapping": 30.0, "hidden_size_per_layer_input": 0, "enable_moe_block": true,
    "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704,
    "use_bidirectional_attention": "vision"})";
  const char* wrapper = R"({
    "model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"], "vision_config": {
      "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16,
      "num_key_value_heads": 16, "head_dim": 72, "standardize": true}})";
  family.presets = {wrapped_in(preset_of("gemma4-26b-a4b", text), wrapper)};
  family.add_tower = add_gemma4_tower;
  return family;
}

}  // namespace megatrain::detail
