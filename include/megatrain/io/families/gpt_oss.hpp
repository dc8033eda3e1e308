// gpt-oss. Every projection in a layer has a bias.
//
//   for each layer:
//     q, k, v = q_proj, k_proj and v_proj of RMSNorm(x)
//     x       = x + o_proj(attention(YaRN(q), YaRN(k), v))
//     h       = RMSNorm(x)
//     w       = softmax over the top_k largest of router(h)
//     x       = x + sum over those experts e of w[e] down_proj[e](clamped SwiGLU(gate_up_proj[e](h)))
//
// Each head has a sink: a learned score that joins attention's softmax, and has no value. Every other layer
// sees only a sliding window. A softmax over the chosen experts equals one over all that is renormalised,
// which is what `Experts` computes. The embedding and the head are Llama's.
#pragma once

#include "megatrain/io/families/mixture_keys.hpp"

namespace megatrain::detail {

inline Composition compose_gpt_oss(const ConfigKeys& given) {
  // The keys are read as Mistral's, which refuses attention_bias. So that key is hidden, and read below.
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
  LlamaConfig config = read_llama(keys, "mistral");
  config.qkv_bias = config.output_bias = given.flag("attention_bias", true);
  if (keys["layer_types"].is_null()) {
    keys.check(!config.windows.empty(), "sliding_window",
               "every other layer needs one, unless layer_types says so");
    for (std::size_t i = 1; i < config.windows.size(); i += 2) config.windows[i] = 0;
  }

  Experts experts = read_experts(keys, config, {"mlp", "", "", "down_proj"}, config.mlp_width);
  Mlp& expert = experts.expert;
  experts.router.outputs[0].name = "mlp.router";
  expert.up.outputs = {{"gate_up_proj", 2 * config.mlp_width}};
  expert.activation = Activation::clamped_swiglu;
  expert.clamp.limit = static_cast<float>(keys.positive("swiglu_limit", 7));
  expert.clamp.alpha = static_cast<float>(keys.positive("swiglu_alpha", 1.702));
  experts.router.bias = true;
  for (Linear* projection : {&expert.up, &expert.down}) {
    projection->bias = true;
    projection->transposed = true;
  }
  Composition result = compose_mixture(keys, config, experts, [](Index) { return true; });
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
