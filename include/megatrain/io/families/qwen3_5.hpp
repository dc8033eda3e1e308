// Qwen3.5 and 3.6. Every norm N is an RMSNorm with the gain 1 + w.
//
//   in three of every four layers:
//     x          = x + GatedDelta(N(x))
//   in the others:
//     q, g, k, v = q_proj (which gives q and g), k_proj and v_proj of N(x)
//     x          = x + o_proj(attention(RoPE(N(q)), RoPE(N(k)), v) * sigmoid(g))
//   then in all, with h = N(x):
//     x          = x + Llama's MLP(h)
//   or in the mixtures:
//     x          = x + routed experts(h) + sigmoid(shared_expert_gate(h)) * shared_expert(h)
//
// RoPE rotates only the first quarter of each head. layers/parts/gated_delta.hpp has the formula of that
// mixer, mixture_keys.hpp that of the routed experts, and towers/qwen.hpp that of the tower.
#pragma once

#include <string>
#include <vector>

#include "megatrain/io/families/mixture_keys.hpp"
#include "megatrain/io/families/towers/qwen.hpp"

namespace megatrain::detail {

inline GatedDelta read_gated_delta(const ConfigKeys& keys, const LlamaConfig& config) {
  const DeltaShape shape{.key_heads = keys.integer("linear_num_key_heads", 16, 1024),
                         .value_heads = keys.integer("linear_num_value_heads", 32, 1024),
                         .key_size = keys.integer("linear_key_head_dim", 128, 1024),
                         .value_size = keys.integer("linear_value_head_dim", 128, 1024)};
  keys.check(shape.value_heads % shape.key_heads == 0, "linear_num_key_heads",
             concat(shape.key_heads, " does not divide the ", shape.value_heads, " value heads"));
  // This is read outside the braces below. If it threw there, g++ 12 would destroy earlier members twice.
  const Index taps = keys.integer("linear_conv_kernel_dim", 4, most_conv_taps);
  const Index width = shape.value_width();
  const std::string name = "linear_attn.";
  const Linear in{.inputs = config.width,
                  .outputs = {{name + "in_proj_qkv", 2 * shape.key_width() + width},
                              {name + "in_proj_z", width},
                              {name + "in_proj_b", shape.value_heads},
                              {name + "in_proj_a", shape.value_heads}},
                  .init = Init::normal(config.init_deviation)};
  const Linear out{.inputs = width,
                   .outputs = {{name + "out_proj", config.width}},
                   .init = Init::normal(output_deviation(config.init_deviation, config.layers))};
  return {.shape = shape,
          .in = in,
          .conv_taps = taps,
          .norm = {name + "norm", shape.value_size, {NormKind::rms, config.norm_epsilon}},
          .out = out,
          .prefix = name};
}

inline LlamaConfig read_qwen3_5(const ConfigKeys& keys) {
  refuse_set(keys, {"mlp_bias", "use_sliding_window", "mlp_only_layers"});
  keys.check(keys.flag("attn_output_gate", true), "attn_output_gate", "transformers always has the gate");
  LlamaConfig config = read_decoder(keys.with_defaults(Json::parse(R"({
    "vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16, "num_key_value_heads": 4,
    "head_dim": 256, "max_position_embeddings": 32768})")));
  const double share = keys.has("partial_rotary_factor") ? 1 : 0.25;  // A null stands for whole heads.
  // Text has the same position along all three of an image's axes, so their sections change nothing.
  config.rope = read_partial_rope(with_rope_changes(keys, {{"mrope_section", nullptr}}), config, share);
  config.qk_norm = true;
  config.qkv_bias = config.output_bias = keys.flag("attention_bias", false);
  return config;
}

inline Composition compose_qwen3_5(const ConfigKeys& keys) {
  const LlamaConfig config = read_qwen3_5(keys);
  const Norm norm{NormKind::rms, config.norm_epsilon, /*gain_offset=*/1};
  Composition result = compose_decoder(config, [&](DenseBlock& block, Index /*layer*/) {
    block.before_mixer.norm = norm;
    block.before_feed_forward.norm = norm;
    block.mixer.q_norm.norm = norm;
    block.mixer.k_norm.norm = norm;
    block.mixer.gated = true;
    block.mixer.qkv.outputs[0].width *= 2;  // q_proj gives the gates too.
  });
  result.model.head.norm = norm;
  const GatedDelta delta = read_gated_delta(keys, config);
  const std::vector<bool> linear =
      read_layer_types(keys, config.layers, "linear_attention", keys.integer("full_attention_interval", 4));
  auto is_linear = linear.begin();
  for (AnyBlock& block : blocks_of(result.model)) {
    if (*is_linear++) block.mixer = delta;
  }
  return result;
}

/// Reads the routed experts, and the shared one with its gate.
inline Experts read_qwen3_5_experts(const ConfigKeys& keys, const LlamaConfig& config) {
  Experts experts = read_experts(keys, config, {"mlp", "gate_proj", "up_proj", "down_proj"},
                                 keys.integer("moe_intermediate_size", 512));
  const Index width = keys.integer("shared_expert_intermediate_size", 512);
  Mlp& shared = experts.shared.emplace(experts.expert);
  shared.up.outputs = {{"mlp.shared_expert.gate_proj", width}, {"mlp.shared_expert.up_proj", width}};
  shared.down.inputs = width;
  shared.down.outputs[0].name = "mlp.shared_expert.down_proj";
  experts.shared_gate =
      Linear{.inputs = config.width, .outputs = {{"mlp.shared_expert_gate", 1}}, .init = shared.up.init};
  return experts;
}

inline Composition compose_qwen3_5_moe(const ConfigKeys& given) {
  const ConfigKeys keys = given.with_defaults(Json::parse(R"({
    "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8})"));
  keys.check(keys.flag("norm_topk_prob", true), "norm_topk_prob", "transformers always renormalises");
  const Experts experts = read_qwen3_5_experts(keys, read_qwen3_5(keys));
  return with_experts(keys, compose_qwen3_5(keys), experts, [](Index /*layer*/) { return true; });
}

inline constexpr const char* qwen3_5_preset_keys = R"({
  "model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"], "vocab_size": 248320,
  "max_position_embeddings": 262144, "rope_parameters": {"rope_type": "default", "rope_theta": 1e7}})";

/// All presets have the tower of transformers' defaults. `width` is their text model's.
inline Family::Preset qwen3_5_preset(const char* name, Index width, const char* own = "{}") {
  Family::Preset preset = preset_of(name, qwen3_5_preset_keys, own);
  const bool has_experts = preset.config.at("model_type") == "qwen3_5_moe_text";
  const char* architecture =
      has_experts ? "Qwen3_5MoeForConditionalGeneration" : "Qwen3_5ForConditionalGeneration";
  preset.wrapper = {{"model_type", has_experts ? "qwen3_5_moe" : "qwen3_5"},
                    {"architectures", Json::array({architecture})},
                    {"vision_config", {{"out_hidden_size", width}}}};
  return preset;
}

inline Family qwen3_5_family() {
  return {.model_type = "qwen3_5_text",
          .compose = compose_qwen3_5,
          .presets = {qwen3_5_preset("qwen3.5-9b", 4096), qwen3_5_preset("qwen3.5-27b", 5120, R"({
    "hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64, "num_attention_heads": 24,
    "linear_num_value_heads": 48})")},
          .wrapper_type = "qwen3_5",
          .carried_prefix = "mtp.",
          .wrapper_ties = false,
          .add_tower = add_qwen3_5_tower};
}

inline Family qwen3_5_moe_family() {
  const char* mixture = R"({"model_type": "qwen3_5_moe_text", "architectures": ["Qwen3_5MoeForCausalLM"]})";
  const char* largest = R"({
    "model_type": "qwen3_5_moe_text", "architectures": ["Qwen3_5MoeForCausalLM"], "hidden_size": 4096,
    "num_hidden_layers": 60, "num_attention_heads": 32, "linear_num_value_heads": 64, "num_experts": 512,
    "num_experts_per_tok": 10, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024})";
  return {.model_type = "qwen3_5_moe_text",
          .compose = compose_qwen3_5_moe,
          .presets = {qwen3_5_preset("qwen3.5-35b-a3b", 2048, mixture),
                      qwen3_5_preset("qwen3.5-397b-a17b", 4096, largest)},
          .wrapper_type = "qwen3_5_moe",
          .has_experts = true,
          .stores_fused = true,
          .carried_prefix = "mtp.",
          .wrapper_ties = false,
          .add_tower = add_qwen3_5_tower};
}

}  // namespace megatrain::detail
