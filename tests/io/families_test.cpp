// What holds for all families, and what the newer ones refuse. tests/reference compares their mathematics.
#include <cstddef>
#include <fstream>
#include <set>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "io/model_files.hpp"
#include "megatrain/io/models/longer_context.hpp"
#include "megatrain/io/python_numbers.hpp"

namespace megatrain::test {
namespace {

/// The words in backquotes, in one column of the manual's table of families.
std::set<std::string> documented(int column) {
  std::ifstream page("docs/models.md");
  std::set<std::string> words;
  // It is the page's first table, which an empty line ends.
  for (std::string line; std::getline(page, line) && (words.empty() || !line.empty());) {
    int bars = 0;
    for (std::size_t at = 0; line.starts_with("| `") && at < line.size(); ++at) {
      bars += line[at] == '|' ? 1 : 0;
      if (line[at] != '`') continue;
      const std::size_t end = line.find('`', at + 1);
      if (bars == column) words.insert(line.substr(at + 1, end - at - 1));
      at = end;
    }
  }
  return words;
}

Json config_with(const char* family, const std::string& keys) {
  Json config{{"model_type", family}, {"num_hidden_layers", 2}, {"hidden_size_per_layer_input", 0}};
  config.update(Json::parse('{' + keys + '}'));
  return config;
}

TEST_CASE("the manual lists exactly the families and presets that exist") {
  std::set<std::string> types;
  for (const Family& family : families())
    types.insert({family.model_type, family.wrapper_type, family.other_type});
  types.erase("");
  const std::vector<std::string> presets = architecture_names();
  CHECK(documented(1) == types);
  CHECK(documented(3) == std::set(presets.begin(), presets.end()));
}

TEST_CASE("an unknown family is refused with the list of known ones, within a vision-language folder too") {
  const Json inner{{"model_type", "mistral3"}, {"text_config", {{"model_type", "mistral5"}}}};
  CHECK_THROWS_WITH(Architecture(Json(inner)), doctest::Contains("text_config.model_type is \"mistral5\""));
  for (const Family& family : families())
    CHECK_THROWS_WITH(Architecture(config_with("mamba", "")), doctest::Contains(family.model_type.c_str()));
}

TEST_CASE("a key that would change a family's mathematics is honoured or refused by name") {
  const std::vector<std::tuple<const char*, const char*, const char*>> cases{
      {"deepseek_v3", R"("scoring_func": "softmax")", "scoring_func"},
      {"deepseek_v3", R"("topk_method": "greedy")", "topk_method"},
      {"deepseek_v3", R"("moe_layer_freq": 2)", "moe_layer_freq"},
      {"deepseek_v3", R"("n_group": 3)", "n_group is 3"},
      {"deepseek_v3", R"("n_group": 64, "topk_group": 1)", "topk_group is 1"},
      {"deepseek_v3", R"("n_shared_experts": 0)", "n_shared_experts"},
      {"deepseek_v3", R"("num_key_value_heads": 8)", "num_key_value_heads"},
      {"deepseek_v3", R"("head_dim": 56)", "head_dim is 56"},
      {"deepseek_v3", R"("v_head_dim": null)", "v_head_dim"},
      {"deepseek_v3", R"("qk_rope_head_dim": 63)", "qk_rope_head_dim"},
      {"deepseek_v3", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"deepseek_v3", R"("q_lora_rank": null, "attention_bias": true)", "attention_bias"},
      {"deepseek_v3", R"("mlp_layer_types": ["dense", "sparse"])", "first_k_dense_replace decides"},
      {"deepseek_v32", R"("rope_interleave": false)", "rope_interleave"},
      {"deepseek_v32", R"("layer_types": ["sliding_attention"])", "layer_types"},
      {"deepseek_v4", "", "several residual streams"},
      {"qwen4_exp", "", "several residual streams"},
      {"glm4_moe_lite", R"("first_k_dense_replace": 3)", "first_k_dense_replace"},
      {"glm_moe_dsa", R"("mlp_layer_types": ["dense"])", "must list 2 layers"},
      {"minimax_m2", R"("rotary_dim": 64, "partial_rotary_factor": 1)", "rotary_dim is 64"},
      {"minimax_m2", R"("qk_norm_type": "per_head")", "qk_norm_type"},
      {"minimax_m2", R"("attn_type_list": [0, 1])", "attn_type_list"},
      {"minimax_m2", R"("output_router_logits": true)", "output_router_logits"},
      {"mistral4", R"("scoring_func": "sigmoid")", "scoring_func"},
      {"gemma4_text", R"("hidden_size_per_layer_input": 256)", "hidden_size_per_layer_input is 256"},
      {"gemma3_text", R"("rope_scaling": {"type": "linear", "factor": 2})", "rename the key to rope_type"},
      {"qwen3_moe", R"("num_hidden_layers": 74, "num_experts": 4096)", "limit of 300000 experts"},
      {"gemma4_text", R"("num_kv_shared_layers": 1)", "num_kv_shared_layers"},
      {"gemma4_text", R"("enable_moe_block": true)", "num_experts is missing; enable_moe_block needs it"},
      {"gemma4_text",
       R"("enable_moe_block": true, "num_experts": 2, "top_k_experts": 3, "moe_intermediate_size": 4)",
       "top_k_experts is 3"},
      {"gemma4_unified_text", R"("enable_moe_block": true)", "enable_moe_block is true"},
      {"gemma4_text", R"("use_bidirectional_attention": "all")", "use_bidirectional_attention"},
      {"gemma4_text", R"("per_layer_config": {"1": {"sliding_window": 3}})",
       "per_layer_config.1.sliding_window"},
      {"gemma4_text", R"("per_layer_config": {"2": {}})", "no such layer"},
      {"gemma4_text", R"("rope_parameters": {"rope_theta": 5})", "full_attention.rope_theta is missing"},
      {"granite", R"("residual_multiplier": 0)", "residual_multiplier"},
      {"granite", R"("no_rope_layers": [1, 0])", "no_rope_layers"},
      {"ministral3", R"("rope_parameters": {"rope_theta": 5})", "llama_4_scaling_beta is missing"},
      {"nemotron_h", R"("hybrid_override_pattern": "MX")", "hybrid_override_pattern"},
      {"nemotron_h", R"("hybrid_override_pattern": "M*-")", "hybrid_override_pattern has 3 layers"},
      {"nemotron_h", R"("layers_block_type": ["mamba", 3])", "layers_block_type"},
      {"nemotron_h", R"("hybrid_override_pattern": "ME", "n_shared_experts": 2)", "n_shared_experts"},
      {"nemotron_h", R"("hybrid_override_pattern": "ME", "n_groups": 3)", "n_groups is 3"},
      {"nemotron_h", R"("hybrid_override_pattern": "ME", "conv_kernel": 5)", "conv_kernel"},
      {"nemotron_h", R"("hybrid_override_pattern": "ME", "time_step_limit": [0, 1])", "time_step_limit"},
      {"nemotron_h", R"("hybrid_override_pattern": "ME", "mlp_hidden_act": "gelu")", "mlp_hidden_act"},
      {"nemotron_h", R"("hybrid_override_pattern": "ME", "mamba_hidden_act": "relu")", "mamba_hidden_act"},
      {"nemotron_h", R"("hybrid_override_pattern": "ME", "attention_bias": true)", "attention_bias"},
      {"nemotron_h", R"("hybrid_override_pattern": "ME", "tie_word_embeddings": true)",
       "tie_word_embeddings"},
      {"qwen3_next", R"("use_sliding_window": true)", "use_sliding_window"},
      {"qwen3_vl_text", R"("use_sliding_window": true)", "use_sliding_window"},
      {"qwen3_vl_moe_text", R"("norm_topk_prob": false)", "norm_topk_prob"},
      {"olmo2", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"olmo2", R"("sliding_window": 5)", "olmo2 has no such setting"},
      {"olmo3", R"("rope_parameters": {"rope_theta": 5})", "a section for each type"},
      {"phi3", R"("rope_scaling": {"type": "longrope", "short_factor": [1]})", "short_factor"},
      {"phi3", R"("rope_scaling": {"type": "linear", "factor": 2})", "only default and longrope"},
      {"phi3", R"("partial_rotary_factor": 0.74)", "cannot turn 71"},
      {"qwen3_5_text", R"("linear_conv_kernel_dim": 5)", "linear_conv_kernel_dim"},
      {"qwen3_5_text", R"("linear_num_key_heads": 5)", "linear_num_key_heads"},
      {"qwen3_5_text", R"("layer_types": ["sliding_attention", "full_attention"])", "linear_attention"},
      {"qwen3_5_text", R"("attn_output_gate": false)", "attn_output_gate"},
      {"qwen3_5_moe_text", R"("quantization_config": {"bits": 4})", "quantization_config"},
      {"smollm3", R"("no_rope_layers": [1])", "must list 2 layers"}};
  for (const auto& [family, keys, cause] : cases) {
    CHECK_THROWS_WITH_AS(Architecture(config_with(family, keys)), doctest::Contains(cause), InvalidArgument);
  }
}

TEST_CASE("the newer families take another depth, and a longer context where their RoPE allows") {
  CHECK(Architecture(config_with("smollm3", R"("no_rope_layers": [0, 1])")).with_layers(5).layers() == 5);
  const Architecture nemotron(config_with("nemotron_h", R"("hybrid_override_pattern": "*M")"));
  CHECK(std::holds_alternative<Mamba2>(blocks_of(nemotron.with_layers(3).model())[2].mixer));
  CHECK(yarn_base(nemotron) == 0);
  const Architecture qwen = with_yarn(preset_architecture("qwen3.5-9b").with_layers(4), 2);
  CHECK(context_length(qwen) == 2 * 262144);
  const auto& blocks = blocks_of(qwen.model());
  CHECK(std::holds_alternative<GatedDelta>(blocks[2].mixer));
  CHECK(std::get<Attention>(blocks[3].mixer).rope->share == 0.25);
  CHECK(yarn_base(Architecture(config_with("gemma4_text", ""))) == 0);
  CHECK(yarn_base(Architecture(config_with("ministral3", ""))) == 16384);
  CHECK(context_length(with_yarn(Architecture(config_with("kimi_k2", "")), 3)) == 3 * 4096);
  const Json listed = config_with("glm_moe_dsa", R"("mlp_layer_types": ["dense", "dense"])");
  CHECK(Architecture(listed).with_layers(3).layers() == 3);
}

TEST_CASE("Python's bare numbers in a config become JSON, and the same words in strings stay text") {
  const Json parsed =
      Json::parse(detail::with_python_numbers_as_json(R"(["a \" NaN \\", -Infinity, "Infinity"])"));
  CHECK(parsed == Json::array({"a \" NaN \\", Json{{"__float__", "-Infinity"}}, "Infinity"}));
}

}  // namespace
}  // namespace megatrain::test
