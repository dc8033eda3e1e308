// A model folder's config.json.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "fuzz/target.hpp"
#include "megatrain/io/models/model_folder.hpp"

namespace megatrain::test::fuzz {

class ConfigTarget {
 public:
  TempDir dir{fast_folder()};

  static std::vector<std::string> seeds() {
    const LlamaConfig llama{
        .vocabulary = 11, .width = 24, .layers = 2, .heads = 4, .kv_heads = 2, .mlp_width = 9};
    std::vector<LlamaConfig> kinds(6, llama);
    kinds[0].rope = {.scaling = RopeScaling::llama3, .factor = 8, .original_length = 64, .fast_turns = 4};
    kinds[1].rope = {.scaling = RopeScaling::yarn, .factor = 4, .original_length = 64, .whole_pairs = false};
    kinds[1].qk_norm = true;
    kinds[2].rope = {.scaling = RopeScaling::linear, .factor = 2};
    kinds[2].qkv_bias = true;
    kinds[2].windows = kinds[3].windows = {0, 5};
    kinds[4].windows = {5, 5};
    kinds[5].padding_token = 3;

    const GptConfig gpt{.vocabulary = 11, .positions = 9, .width = 12, .layers = 2, .heads = 3};
    detail::Json gpt_keys = detail::blank_gpt_config();
    detail::write_gpt(gpt_keys, gpt);
    std::vector<std::string> seeds{gpt_keys.dump()};
    const std::array types{"llama", "qwen3", "qwen2", "ministral", "mistral", "llama"};
    for (std::size_t i = 0; i < kinds.size(); ++i) {
      detail::Json keys = detail::blank_config();
      detail::write_llama(keys, kinds[i], types.at(i));
      seeds.push_back(keys.dump());
    }
    for (const char* type : {"qwen3_vl", "gemma3", "idefics3"}) seeds.push_back(vision_language_seed(type));
    return seeds;
  }

  /// The keys that are read but never written.
  static std::vector<std::string> words() {
    return json_words({R"("rope_parameters":{"rope_type":"yarn","rope_theta":9,"factor":2},)",
                       R"("type":"linear",)", R"("mscale":2,)", R"("mscale_all_dim":3,)",
                       R"("partial_rotary_factor":1,)", R"("original_max_position_embeddings":8,)",
                       R"("auto_map":{"AutoModelForCausalLM":""},)", R"("quantization_config":{},)",
                       R"("is_causal":true,)", R"("scale_attn_weights":true,)", R"("num_experts":0,)",
                       R"("hidden_size":6,)", R"("Head-Dim":2,)"});
  }

  void use(std::string_view input) {
    dir.write(detail::config_name, input);
    const ModelFolder folder(dir.path());
    const Architecture& text = folder.architecture();
    const Architecture whole = text.takes_images() ? text.with_tower() : text;
    try {
      check_model(text);
      if (whole.has_tower()) promise(whole.model().parameters() > 0, "a tower that is accepted can be built");
    } catch (const Error& error) {
      throw BrokenPromise(error.what());
    }
  }

 private:
  /// The towers of these types each read their own among its keys.
  static std::string vision_language_seed(const char* type) {
    detail::Json keys = detail::Json::parse(R"({
      "image_token_id": 7, "mm_tokens_per_image": 4, "scale_factor": 2,
      "text_config": {"vocab_size": 11, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2,
                      "num_key_value_heads": 1, "head_dim": 12, "intermediate_size": 9},
      "vision_config": {"hidden_size": 8, "intermediate_size": 5, "depth": 2, "num_hidden_layers": 2,
                        "num_heads": 2, "num_attention_heads": 2, "patch_size": 2, "image_size": 8,
                        "num_position_embeddings": 9, "deepstack_visual_indexes": [1]}})");
    keys["model_type"] = type;
    return keys.dump();
  }

  /// What is accepted can be built, and exported so that it reads back alike.
  static void check_model(const Architecture& architecture) {
    const Architecture again(detail::Json::parse(architecture.export_config(DType::bf16).dump()));
    promise(again.settings() == architecture.settings(), "an export reads back alike");

    // Layers are alike but for their windows, and thousands would only slow the search.
    const Architecture shallow = architecture.with_layers(std::min<Index>(architecture.layers(), 2));
    const Index parameters = shallow.model().parameters();
    promise(parameters > 0 && parameters < Index{1} << 47, "no count of bytes can overflow");
  }
};

}  // namespace megatrain::test::fuzz
