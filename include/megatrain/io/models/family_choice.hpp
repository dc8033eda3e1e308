// Finds the family of a config.json, and refuses the keys that no family honours. This header needs
// nlohmann/json.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "megatrain/io/families/family.hpp"

namespace megatrain::detail {

inline void refuse_other_mathematics(const ConfigKeys& keys, const Family& family) {
  const auto honours = [&](const char* key) { return std::ranges::count(family.rare_keys, key) > 0; };
  for (const char* key : {"num_experts", "num_local_experts"})
    keys.check(family.has_experts || !is_set(keys[key]), key, family.model_type + " has no experts");
  // Whether the method is implemented matters only once weights are read, so `ModelFolder` checks that.
  const Json& quantization = keys["quantization_config"];
  keys.check(
      !is_set(quantization) || quantization.contains("quant_method") || quantization.contains("quant_algo"),
      "quantization_config", "it names no quant_method");
  for (const char* key : {"quantization", "compression_config"})
    keys.check(!is_set(keys[key]), key, "that quantization is not implemented, so use the unquantized model");
  keys.check(honours("auto_map") || !is_set(member(keys["auto_map"], "AutoModelForCausalLM")), "auto_map",
             "a model with code of its own cannot be trained; remove the key if the model is the plain one");
  keys.check(keys["is_causal"] != false, "is_causal", "only causal attention is implemented");
  for (const char* key :
       {"add_cross_attention", "attention_chunk_size", "attn_logit_softcapping", "clip_qkv",
        "final_logit_softcapping", "is_encoder_decoder", "no_rope_layers", "per_layer_config", "pruned_heads",
        "rope_interleaved", "scale_attn_by_inverse_layer_idx", "transformers_weights"}) {
    keys.check(honours(key) || !is_set(keys[key]), key, "that is not implemented");
  }
}

/// A vision-language type may hold several families. Unless its text model says which, it is the first.
inline const Family& find_family(const ConfigKeys& keys, const std::vector<Family>& known) {
  const std::string type = keys.text("model_type", "");
  const Json& inner = member(keys["text_config"], "model_type");
  std::vector<std::string> names;
  bool wraps = false;
  for (const Family& family : known) {
    const bool wrapped = !type.empty() && type == family.wrapper_type;
    const auto is_own = [&](const Json& name) {
      return name == family.model_type || (!family.other_type.empty() && name == family.other_type);
    };
    if (is_own(Json(type)) || (wrapped && (inner.is_null() || is_own(inner)))) return family;
    wraps = wraps || wrapped;
    for (const std::string& name : {family.model_type, family.other_type, family.wrapper_type}) {
      if (!name.empty() && std::ranges::count(names, name) == 0) names.push_back(name);
    }
  }
  for (const char* family : {"deepseek_v4", "glm5_next", "qwen4"}) {
    keys.check(!type.starts_with(family), "model_type",
               "its layers pass on several residual streams, and only one is implemented");
  }
  std::string listed;
  for (const std::string& name : names)
    listed += (listed.empty() ? "" : &name == &names.back() ? " and " : ", ") + name;
  (wraps ? keys.section("text_config") : keys).check(false, "model_type", "the supported ones are " + listed);
  return known.front();
}

}  // namespace megatrain::detail
