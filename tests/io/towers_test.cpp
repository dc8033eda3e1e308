// What the families make of a vision_config. tests/reference/test_images.py compares their mathematics.
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "io/model_files.hpp"

namespace megatrain::test {
namespace {

/// `changes` are keys of a JSON object, which are merged into a config that has little but defaults.
Architecture vision_language_model(const char* type, const std::string& changes = "") {
  Json config{{"model_type", type},
              {"text_config", {{"num_hidden_layers", 6}, {"hidden_size_per_layer_input", 0}}},
              {"vision_config", {{"image_size", 256}}}};
  config.merge_patch(Json::parse('{' + changes + '}'));
  return Architecture(config);
}

std::vector<AttentionMask> masks_of_text(const Architecture& architecture) {
  std::vector<AttentionMask> masks;
  for (const AnyBlock& block : blocks_of(architecture.model()))
    masks.push_back(std::get<Attention>(block.mixer).shape.mask);
  return masks;
}

TEST_CASE("a key that would change a tower's mathematics is refused by name, but only with images") {
  const std::vector<std::tuple<const char*, const char*, const char*>> cases{
      {"qwen3_5", R"("vision_config": {"hidden_act": "silu"})", "vision_config.hidden_act"},
      {"qwen3_5", R"("vision_config": {"in_channels": 4})", "vision_config.in_channels"},
      {"qwen3_5", R"("vision_config": {"out_hidden_size": 7})", "out_hidden_size"},
      {"qwen3_5", R"("vision_config": {"num_heads": 7})", "num_heads"},
      {"qwen3_5", R"("vision_config": {"num_heads": 64})", "RoPE on two axes"},
      {"qwen3_5", R"("vision_config": {"num_position_embeddings": 24})", "num_position_embeddings"},
      {"qwen3_5", R"("vision_config": {"rope_parameters": {"rope_type": "yarn"}})", "rope_type"},
      {"qwen3_5", R"("text_config": {"rope_parameters": {"mrope_section": [16, 16]}})", "mrope_section"},
      {"qwen3_5", R"("text_config": {"rope_parameters": {"mrope_interleaved": false}})", "mrope_interleaved"},
      {"qwen3_vl", R"("vision_config": {"depth": 24})", "deepstack_visual_indexes"},
      {"qwen3_vl", R"("text_config": {"num_hidden_layers": 2})", "too few layers"},
      {"gemma3", R"("mm_tokens_per_image": 9)", "mm_tokens_per_image"},
      {"gemma3", R"("vision_config": {"patch_size": [16, 8]})", "patch_size"},
      {"gemma4", R"("vision_config": {"use_clipped_linears": true})", "use_clipped_linears"},
      {"gemma4", R"("vision_config": {"attention_bias": true})", "attention_bias"},
      {"idefics3", R"("scale_factor": 3)", "scale_factor"},
      {"smolvlm", R"("vision_config": {"image_size": 31})", "image_size"}};
  for (const auto& [type, changes, message] : cases) {
    CHECK(vision_language_model(type).with_tower().model().tower_layers() > 0);
    const Architecture on_text = vision_language_model(type, changes);
    CHECK(on_text.model().tower_layers() == 0);
    CHECK_THROWS_WITH(static_cast<void>(on_text.with_tower()), doctest::Contains(message));
  }
}

TEST_CASE("an image is seen whole in all of Gemma 3's layers, and on request in Gemma 4's sliding ones") {
  const std::vector causal(6, AttentionMask::causal);
  std::vector whole(6, AttentionMask::whole_images);
  CHECK(masks_of_text(vision_language_model("gemma3")) == causal);
  CHECK(masks_of_text(vision_language_model("gemma3").with_tower()) == whole);
  CHECK(masks_of_text(vision_language_model("gemma4").with_tower()) == causal);
  whole.back() = AttentionMask::causal;
  const char* asked = R"("text_config": {"use_bidirectional_attention": "vision"})";
  CHECK(masks_of_text(vision_language_model("gemma4", asked).with_tower()) == whole);
}

TEST_CASE("the presets' towers have as many parameters as transformers gives them") {
  const auto tower_parameters = [](const char* preset) {
    const Architecture text = preset_architecture(preset).with_layers(1);
    return text.with_tower().model().parameters() - text.model().parameters();
  };
  CHECK(tower_parameters("qwen3.5-9b") == 456'010'480);
  CHECK(tower_parameters("gemma3-27b") == 423'060'336);
  CHECK(tower_parameters("gemma4-26b-a4b") == 572'794'416);  // These include the two constant vectors.
}

}  // namespace
}  // namespace megatrain::test
