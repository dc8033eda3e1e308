// What Gemma 3's keys compose. tests/reference compares its mathematics with transformers.
#include <cstddef>
#include <string>
#include <variant>
#include <vector>

#include "io/model_files.hpp"

namespace megatrain::test {
namespace {

const Attention& gemma_attention(const Architecture& gemma, std::size_t layer) {
  return std::get<Attention>(blocks_of(gemma.model()).at(layer).mixer);
}

TEST_CASE("gemma3-27b has five local layers to each global one, each kind with its own RoPE") {
  const Architecture gemma = preset_architecture("gemma3-27b");
  CHECK(gemma.model().parameters() == 27'009'346'304);
  CHECK(gemma_attention(gemma, 4).shape.window == 1024);
  CHECK(gemma_attention(gemma, 4).rope->theta == 1e4);
  CHECK(gemma_attention(gemma, 4).rope->factor == 1);
  CHECK(gemma_attention(gemma, 5).shape.window == 0);
  CHECK(gemma_attention(gemma, 5).rope->theta == 1e6);
  CHECK(gemma_attention(gemma, 5).rope->factor == 8);
  CHECK(gemma_attention(gemma, 5).shape.scale() == doctest::Approx(0.0771517));
}

TEST_CASE("Gemma 3's RoPEs are read in the spellings of transformers 4 and 5") {
  for (
      const char* spelling :
      {R"("rope_theta":500,"rope_local_base_freq":50,"rope_scaling":{"rope_type":"linear","factor":2},"sliding_window_pattern":2)",
       R"("_sliding_window_pattern":6,"layer_types":["sliding_attention","full_attention"],"rope_parameters":{"sliding_attention":{"rope_theta":50},)"
       R"("full_attention":{"rope_type":"linear","factor":2,"rope_theta":500}})"}) {
    const Architecture gemma(
        small_config("gemma3_text", std::string(R"("num_hidden_layers":2,)") + spelling));
    CHECK(gemma_attention(gemma, 0).rope->theta == 50);
    CHECK(gemma_attention(gemma, 1).rope->theta == 500);
    CHECK(gemma_attention(gemma, 1).rope->factor == 2);
  }
}

TEST_CASE("Gemma 3 refuses by name what it does not implement, in a vision-language folder too") {
  for (const std::string key :
       {"final_logit_softcapping", "use_bidirectional_attention", "hidden_activation"}) {
    Json text = small_config("gemma3_text");
    text[key] = key == "hidden_activation" ? Json("relu") : Json(true);
    CHECK_THROWS_WITH_AS(Architecture(Json(text)), doctest::Contains(key.c_str()), InvalidArgument);
    CHECK_THROWS_WITH(Architecture(Json{{"model_type", "gemma3"}, {"text_config", text}}),
                      doctest::Contains(("text_config." + key).c_str()));
  }
}

}  // namespace
}  // namespace megatrain::test
