// gpt-oss: Llama's attention with biases, sinks, YaRN and a window on every other layer; and experts with
// biases and a clamped activation. Its softmax over the chosen experts is that over all, renormalised.
#pragma once

#include "megatrain/io/families/mixture_keys.hpp"

namespace megatrain::detail {

inline Composition compose_gpt_oss(const ConfigKeys& given) {
  Json changes{{"attention_bias", false}};
  if (!is_set(given["rope_scaling"]) && given["rope_parameters"].is_null()) {
    changes["rope_parameters"] = {{"rope_type", "yarn"},
                                  {"factor", 32},
                                  {"truncate", false},
                                  {"original_max_position_embeddings", 4096}};
  }
  const ConfigKeys keys = given
                              .with_defaults(Json::parse(R"({
    "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
    "num_attention_heads": 64, "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150000,
    "num_experts": 128, "num_experts_per_tok": 4})"))
                              .with_changes(changes);
  LlamaConfig c = read_llama(keys, "mistral");
  c.qkv_bias = c.output_bias = given.flag("attention_bias", true);
  if (keys["layer_types"].is_null()) {
    keys.check(!c.windows.empty(), "sliding_window",
               "every other layer needs one, unless layer_types says so");
    for (std::size_t i = 1; i < c.windows.size(); i += 2) c.windows[i] = 0;
  }

  Experts experts = read_experts(keys, c, {"mlp", "", "", "down_proj"}, c.mlp_width);
  Mlp& expert = experts.expert;
  experts.router.outputs[0].name = "mlp.router";
  expert.up.outputs = {{"gate_up_proj", 2 * c.mlp_width}};
  expert.activation = Activation::clamped_swiglu;
  expert.clamp.limit = static_cast<float>(keys.positive("swiglu_limit", 7));
  expert.clamp.alpha = static_cast<float>(keys.positive("swiglu_alpha", 1.702));
  experts.router.bias = expert.up.bias = expert.down.bias = expert.up.transposed = expert.down.transposed =
      true;
  Composition result = compose_mixture(keys, c, experts, [](Index) { return true; });
  for (AnyBlock& block : blocks_of(result.model)) std::get<Attention>(block.mixer).sinks = "self_attn.sinks";
  return result;
}

inline Family gpt_oss_family() {
  const auto preset = [](const char* name, Index layers, Index experts) {
    Json config = blank_config();
    config.update({{"model_type", "gpt_oss"},
                   {"architectures", Json::array({"GptOssForCausalLM"})},
                   {"vocab_size", 201088},
                   {"num_hidden_layers", layers},
                   {"num_local_experts", experts},
                   {"quantization_config", {{"quant_method", "mxfp4"}}}});
    return Family::Preset{name, config};
  };
  return {.model_type = "gpt_oss",
          .compose = compose_gpt_oss,
          .presets = {preset("gpt-oss-20b", 24, 32), preset("gpt-oss-120b", 36, 128)},
          .has_experts = true,
          .stores_fused = true};
}

}  // namespace megatrain::detail
