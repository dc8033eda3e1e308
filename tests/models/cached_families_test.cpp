// Every family generates with its cache what a whole forward pass gives. engine/generation_test.cpp tests the
// parts more closely, and tests/reference compares each family's greedy tokens with transformers.
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "engine/generation_fixtures.hpp"
#include "megatrain/io/models/architecture.hpp"
#include "support/backend.hpp"

namespace megatrain::test {
namespace {

/// Returns a small model of a family, with a window and with each kind of layer that the family can have.
Architecture small_model_of(const std::string& family) {
  const std::string sizes = R"("hidden_size": 24, "intermediate_size": 19, "num_hidden_layers": 2,
      "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 128,
      "initializer_range": 0.2, "pad_token_id": null)";
  const std::string window = R"("sliding_window": 7)";
  const std::string both = window + R"(, "layer_types": ["sliding_attention", "full_attention"])";
  const std::string qwen = both + R"(, "use_sliding_window": true)";
  const std::string gemma4 = both + R"(, "global_head_dim": 16, "hidden_size_per_layer_input": 0)";
  const std::string experts = R"("num_experts_per_tok": 2, "moe_intermediate_size": 11)";
  const std::string local_experts = experts + R"(, "num_local_experts": 4)";
  const std::string qwen_experts = experts + R"(, "num_experts": 4, "shared_expert_intermediate_size": 13)";
  const std::string routed =
      experts + R"(, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1)";
  const std::string latent = routed + R"(, "num_key_value_heads": 4, "head_dim": null, "q_lora_rank": 13,
      "kv_lora_rank": 9, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 7)";
  const std::string delta = R"("full_attention_interval": 2, "linear_num_key_heads": 2,
      "linear_num_value_heads": 4, "linear_key_head_dim": 7, "linear_value_head_dim": 5)";
  const std::string mamba = routed + R"(, "num_hidden_layers": 3, "hybrid_override_pattern": "M*E",
      "mamba_num_heads": 4, "mamba_head_dim": 5, "n_groups": 2, "ssm_state_size": 7,
      "moe_shared_expert_intermediate_size": 13)";
  const std::map<std::string, std::string> own_keys{
      {"deepseek_v3", latent},
      {"deepseek_v32", latent},
      {"gemma3_text", both},
      {"gemma4_text", gemma4 + ',' + qwen_experts + R"(, "enable_moe_block": true, "top_k_experts": 2)"},
      {"gemma4_unified_text", gemma4 + R"(, "attention_k_eq_v": true, "num_global_key_value_heads": 1)"},
      {"glm4_moe", routed},
      {"glm4_moe_lite", latent},
      {"glm_moe_dsa", latent},
      {"gpt_oss", both + ',' + local_experts},
      {"minimax_m2", local_experts},
      {"ministral", both},
      {"ministral3", window},
      {"mistral", window},
      {"mistral4", latent},
      {"mixtral", window + ',' + local_experts},
      {"nemotron_h", mamba},
      {"olmo3", both},
      {"phi3", window},
      {"qwen2", qwen},
      {"qwen3", qwen},
      {"qwen3_5_text", delta},
      {"qwen3_5_moe_text", delta + ',' + qwen_experts},
      {"qwen3_moe", qwen_experts},
      {"qwen3_next", delta + ',' + qwen_experts},
      {"qwen3_vl_moe_text", qwen_experts},
      {"smollm3", R"("no_rope_layer_interval": 2)"}};

  nlohmann::json config = nlohmann::json::parse('{' + sizes + '}');
  config.update({{"model_type", family}, {"vocab_size", mixed_vocabulary}});
  if (own_keys.contains(family)) config.update(nlohmann::json::parse('{' + own_keys.at(family) + '}'));
  return Architecture(config);
}

TEST_CASE("every family's cache gives the whole forward pass's logits, in a random placement") {
  // The first prompt is shorter than a convolution, and the second grows past a chunk. Both pass the window.
  constexpr Index longest = 68;
  const std::vector<Prompt> prompts = random_prompts({2, 60}, 8);
  for (const Family& family : families()) {
    CAPTURE(family.model_type);
    const Architecture architecture = small_model_of(family.model_type);
    const Random random = Random(3).fork(family.model_type);
    Plan plan = random_plan(random, 1);
    plan.tiles.resize(architecture.layouts().size());
    TrainerOptions options{.batch_size = 1, .seq_len = longest, .threads = 1};
    options.disk = std::filesystem::temp_directory_path();
    options.plan = plan;
    options.generation = random_generation(random.fork("generation"), longest);
    const auto backend = make_test_backend();
    MixedTrainer<float> trainer(*backend, architecture.model(), test_adamw, options);
    MixedTrainer<float> without_cache(*backend, architecture.model(), Frozen{},
                                      {.batch_size = 1, .seq_len = longest, .threads = 1});
    check_logits_against_whole_passes(without_cache, prompts,
                                      trainer.generate(prompts, {.return_logits = true}));
  }
}

}  // namespace
}  // namespace megatrain::test
