// The text models of Qwen3-VL. On text they are Qwen3 and Qwen3-MoE, with other defaults: see llama.hpp and
// qwen3_moe.hpp. The mixture always renormalises its experts' weights.
//
// RoPE gives each of an image's three axes a section of a head. Text has the same position along all three,
// so the sections change nothing until towers/qwen.hpp adds the tower.
#pragma once

#include <string>

#include "megatrain/io/families/qwen3_moe.hpp"
#include "megatrain/io/families/towers/qwen.hpp"

namespace megatrain::detail {

/// Returns the defaults that differ from those of Qwen3, or of Qwen3-MoE.
inline Json qwen3_vl_defaults(bool has_experts) {
  Json defaults{{"max_position_embeddings", 128000}, {"rope_theta", 500000}};
  if (!has_experts) return defaults;
  defaults.update(Json::parse(R"({
    "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 16, "num_experts": 60,
    "num_experts_per_tok": 4, "moe_intermediate_size": 1408, "norm_topk_prob": true})"));
  return defaults;
}

inline Composition compose_qwen3_vl(const ConfigKeys& given) {
  const bool has_experts = given["model_type"] == "qwen3_vl_moe_text";
  refuse_set(given, {"use_sliding_window"});
  const ConfigKeys keys =
      with_rope_changes(given, {{"mrope_section", nullptr}}).with_defaults(qwen3_vl_defaults(has_experts));
  if (has_experts) {
    keys.check(keys.flag("norm_topk_prob", true), "norm_topk_prob", "transformers always renormalises");
    return compose_qwen3_moe(keys);
  }
  const LlamaConfig config = read_llama(keys, "qwen3");
  return {language_model(make_model(config)), config.positions};
}

/// Transformers has no causal language model of these types. So one that stands alone is exported as the
/// Qwen3 that it is.
inline void respell_qwen3_vl(Json& config) {
  const bool has_experts = config.at("model_type") == "qwen3_vl_moe_text";
  Json spelled = qwen3_vl_defaults(has_experts);
  if (config.contains("num_local_experts")) spelled.erase("num_experts");
  spelled.update(config);
  for (const char* section : {"rope_scaling", "rope_parameters"}) {
    if (!member(spelled, section).is_object()) continue;
    for (const char* key : {"mrope_section", "mrope_interleaved"}) spelled[section].erase(key);
  }
  spelled["model_type"] = has_experts ? "qwen3_moe" : "qwen3";
  spelled["architectures"] = Json::array({has_experts ? "Qwen3MoeForCausalLM" : "Qwen3ForCausalLM"});
  config = spelled;
}

inline Family qwen3_vl_family(const std::string& wrapper_type) {
  const bool has_experts = wrapper_type == "qwen3_vl_moe";
  return {.model_type = wrapper_type + "_text",
          .compose = compose_qwen3_vl,
          .wrapper_type = wrapper_type,
          .respell = respell_qwen3_vl,
          .has_experts = has_experts,
          .stores_fused = has_experts,
          .wrapper_ties = false,
          .wrapper_transposes_experts = has_experts,
          .add_tower = add_qwen3_vl_tower};
}

}  // namespace megatrain::detail
