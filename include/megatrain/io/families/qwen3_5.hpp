// Qwen3.5 and 3.6: the gated delta rule in most layers, and in the others attention with a gate behind it and
// RoPE on a part of each head. Norms have the form (1 + w). The mixtures have a shared expert with a gate of
// its own.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "megatrain/io/families/mixture_keys.hpp"

namespace megatrain::detail {

inline GatedDelta read_gated_delta(const ConfigKeys& keys, const LlamaConfig& c) {
  const DeltaShape shape{.key_heads = keys.integer("linear_num_key_heads", 16, 1024),
                         .value_heads = keys.integer("linear_num_value_heads", 32, 1024),
                         .key_size = keys.integer("linear_key_head_dim", 128, 1024),
                         .value_size = keys.integer("linear_value_head_dim", 128, 1024)};
  keys.check(shape.value_heads % shape.key_heads == 0, "linear_num_key_heads",
             concat(shape.key_heads, " does not divide the ", shape.value_heads, " value heads"));
  // Not within the braces below: if it throws there, g++ 12 destroys the members before it twice.
  const Index taps = keys.integer("linear_conv_kernel_dim", 4, most_conv_taps);
  const Index width = shape.value_width();
  const std::string name = "linear_attn.";
  return {.shape = shape,
          .in = {c.width,
                 {{name + "in_proj_qkv", 2 * shape.key_width() + width},
                  {name + "in_proj_z", width},
                  {name + "in_proj_b", shape.value_heads},
                  {name + "in_proj_a", shape.value_heads}},
                 false,
                 Init::normal(c.init_deviation)},
          .conv_taps = taps,
          .norm = {name + "norm", shape.value_size, {NormKind::rms, c.norm_epsilon}},
          .out = {width,
                  {{name + "out_proj", c.width}},
                  false,
                  Init::normal(output_deviation(c.init_deviation, c.layers))},
          .prefix = name};
}

inline LlamaConfig read_qwen3_5(const ConfigKeys& keys) {
  refuse_set(keys, {"mlp_bias", "use_sliding_window", "mlp_only_layers"});
  keys.check(keys.flag("attn_output_gate", true), "attn_output_gate", "transformers always has the gate");
  LlamaConfig c = read_decoder(keys.with_defaults(Json::parse(R"({
    "vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16, "num_key_value_heads": 4,
    "head_dim": 256, "max_position_embeddings": 32768})")));
  const double share = keys.has("partial_rotary_factor") ? 1 : 0.25;  // A null stands for whole heads.
  // Text has the same position along all three of an image's axes, so their sections change nothing.
  c.rope = read_partial_rope(with_rope_changes(keys, {{"mrope_section", nullptr}}), c, share);
  c.qk_norm = true;
  c.qkv_bias = c.output_bias = keys.flag("attention_bias", false);
  return c;
}

inline Composition compose_qwen3_5(const ConfigKeys& keys) {
  const LlamaConfig c = read_qwen3_5(keys);
  const Norm norm{NormKind::rms, c.norm_epsilon, /*gain_offset=*/1};
  Composition result = compose_decoder(c, [&](DenseBlock& block, Index /*layer*/) {
    block.before_mixer.norm = block.before_feed_forward.norm = block.mixer.q_norm.norm =
        block.mixer.k_norm.norm = norm;
    block.mixer.gated = true;
    block.mixer.qkv.outputs[0].width *= 2;
  });
  result.model.head.norm = norm;
  const GatedDelta delta = read_gated_delta(keys, c);
  const std::vector<bool> linear =
      read_layer_types(keys, c.layers, "linear_attention", keys.integer("full_attention_interval", 4));
  auto is_linear = linear.begin();
  for (AnyBlock& block : blocks_of(result.model)) {
    if (*is_linear++) block.mixer = delta;
  }
  return result;
}

inline Composition compose_qwen3_5_moe(const ConfigKeys& given) {
  const ConfigKeys keys = given.with_defaults(Json::parse(R"({
    "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8})"));
  keys.check(keys.flag("norm_topk_prob", true), "norm_topk_prob", "transformers always renormalises");
  const LlamaConfig c = read_qwen3_5(keys);
  Experts experts = read_experts(keys, c, {"mlp", "gate_proj", "up_proj", "down_proj"},
                                 keys.integer("moe_intermediate_size", 512));
  const Index width = keys.integer("shared_expert_intermediate_size", 512);
  Mlp& shared = experts.shared.emplace(experts.expert);
  shared.up.outputs = {{"mlp.shared_expert.gate_proj", width}, {"mlp.shared_expert.up_proj", width}};
  shared.down.inputs = width;
  shared.down.outputs[0].name = "mlp.shared_expert.down_proj";
  experts.shared_gate = Linear{c.width, {{"mlp.shared_expert_gate", 1}}, false, shared.up.init};
  return with_experts(keys, compose_qwen3_5(keys), experts, [](Index /*layer*/) { return true; });
}

inline constexpr const char* qwen3_5_preset_keys = R"({
  "model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"], "vocab_size": 248320,
  "max_position_embeddings": 262144, "rope_parameters": {"rope_type": "default", "rope_theta": 1e7}})";

inline Family qwen3_5_family() {
  return {.model_type = "qwen3_5_text",
          .compose = compose_qwen3_5,
          .presets = {preset_of("qwen3.5-9b", qwen3_5_preset_keys),
                      preset_of("qwen3.5-27b", qwen3_5_preset_keys, R"({
    "hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64, "num_attention_heads": 24,
    "linear_num_value_heads": 48})")},
          .wrapper_type = "qwen3_5",
          .carried_prefix = "mtp.",
          .wrapper_ties = false};
}

inline Family qwen3_5_moe_family() {
  return {.model_type = "qwen3_5_moe_text",
          .compose = compose_qwen3_5_moe,
          .presets = {preset_of(
              "qwen3.5-35b-a3b", qwen3_5_preset_keys,
              R"({"model_type": "qwen3_5_moe_text", "architectures": ["Qwen3_5MoeForCausalLM"]})")},
          .wrapper_type = "qwen3_5_moe",
          .has_experts = true,
          .stores_fused = true,
          .carried_prefix = "mtp.",
          .wrapper_ties = false};
}

}  // namespace megatrain::detail
