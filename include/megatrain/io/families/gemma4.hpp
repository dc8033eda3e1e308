// Gemma 4: Gemma 3 with plain gains, normalised values, unscaled scores, a constant behind each layer and
// capped logits. Layers that see all have wider heads, of which only some pairs turn, and may use their keys
// as values.
#pragma once

#include <charconv>
#include <map>
#include <string>

#include "megatrain/io/families/gemma3.hpp"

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

/// The keys of the layers that differ. The published folders give those of all global layers, and
/// transformers rewrites them layer by layer.
inline std::map<Index, ConfigKeys> read_gemma4_layers(const ConfigKeys& keys, const LlamaConfig& c) {
  std::map<Index, ConfigKeys> layers;
  const ConfigKeys listed = keys.section("per_layer_config");
  for (const auto& entry : keys["per_layer_config"].items()) {
    const ConfigKeys own = listed.section(entry.key());
    Index layer = -1;
    std::from_chars(entry.key().data(), entry.key().data() + entry.key().size(), layer);
    listed.check(layer >= 0 && layer < c.layers, entry.key(), "there is no such layer");
    for (const auto& key : entry.value().items()) {
      own.check(key.key() == "head_dim" || key.key() == "num_key_value_heads", key.key(),
                "only head_dim and num_key_value_heads can differ between layers");
    }
    layers.emplace(layer, own);
  }
  if (keys.has("per_layer_config")) return layers;
  const Index kv_heads = keys.flag("attention_k_eq_v", false)
                             ? keys.integer("num_global_key_value_heads", c.kv_heads)
                             : c.kv_heads;
  const ConfigKeys global = keys.with_changes(
      {{"head_dim", keys.integer("global_head_dim", 512)}, {"num_key_value_heads", kv_heads}});
  for (Index i = 0; i < c.layers; ++i) {
    if (view_of(c.windows)[i] == 0) layers.emplace(i, global);
  }
  return layers;
}

inline Composition compose_gemma4(const ConfigKeys& given) {
  const bool unified = given["model_type"] == "gemma4_unified_text";
  Json defaults = Json::parse(R"({"vocab_size": 262144, "num_hidden_layers": 30, "rope_parameters": {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})");
  defaults.update(unified ? Json{{"sliding_window", 1024}, {"max_position_embeddings", 262144}}
                          : Json{{"sliding_window", 512}, {"hidden_size_per_layer_input", 256}});
  const ConfigKeys keys = given.with_defaults(defaults);
  for (const char* key : {"hidden_size_per_layer_input", "num_kv_shared_layers", "enable_moe_block"})
    keys.check(!is_set(keys[key]), key, "that is not implemented");
  keys.check(keys.text("use_bidirectional_attention", "vision") == "vision", "use_bidirectional_attention",
             "only causal attention is implemented");
  refuse_set(keys, {"rope_scaling", "sliding_window_pattern"});

  LlamaConfig c = read_gemma(keys);
  c.windows.back() = 0;  // As transformers forces it.
  const TwoRopes ropes{read_gemma4_rope(keys, "full_attention", c.positions),
                       read_gemma4_rope(keys, "sliding_attention", c.positions)};
  const std::map<Index, ConfigKeys> differing = read_gemma4_layers(keys, c);
  Composition result = compose_gemma(c, 0, [&](DenseBlock& block, Index layer) {
    Attention& a = block.mixer;
    if (const auto own = differing.find(layer); own != differing.end()) {
      a.shape.head_size = a.q_norm.width = a.k_norm.width = own->second.integer("head_dim", c.head_size);
      a.shape.kv_heads = own->second.integer("num_key_value_heads", c.kv_heads);
      check_heads(own->second, c.heads, a.shape.kv_heads, a.shape.head_size);
      a.qkv.outputs[0].width = a.out.inputs = a.shape.query_width();
      a.qkv.outputs[1].width = a.qkv.outputs[2].width = a.shape.kv_width();
    }
    a.shape.score_scale = 1;
    a.rope = a.shape.window > 0 ? ropes.local : ropes.global;
    a.v_norm = {.width = a.shape.head_size, .norm = {NormKind::rms, c.norm_epsilon, 1}};
    a.keys_as_values = a.shape.window == 0 && keys.flag("attention_k_eq_v", false);
    if (a.keys_as_values) a.qkv.outputs.pop_back();
    block.output_scale = "layer_scalar";
  });
  result.model.head.logit_shape.cap = static_cast<float>(keys.positive("final_logit_softcapping", 0));
  return result;
}

inline Family gemma4_family(const std::string& wrapper_type) {
  return {.model_type = wrapper_type + "_text",
          .compose = compose_gemma4,
          .wrapper_type = wrapper_type,
          .rare_keys = {"final_logit_softcapping", "per_layer_config"}};
}

}  // namespace megatrain::detail
