#include "megatrain/models/presets.hpp"

#include <doctest/doctest.h>

#include <map>

namespace megatrain::test {
namespace {

using Shape = std::vector<Index>;

template <class Config>
std::map<std::string, Param> tensors_of(const Config& config) {
  std::map<std::string, Param> tensors;
  for (const Layout& layout : make_model(config).layouts()) {
    for (const Param& param : layout.params()) {
      if (param.size() > 0) tensors.emplace(param.name, param);
    }
  }
  return tensors;
}

}  // namespace

// tests/reference checks one of each family against transformers' own model.
TEST_CASE("every preset has its model's number of parameters") {
  const std::map<std::string, Index> counts{{"tiny", 885'888},
                                            {"gpt2", 124'439'808},
                                            {"gpt-120b", 120'241'287'168},
                                            {"qwen2.5-3b", 3'085'938'688},
                                            {"qwen2.5-7b", 7'615'616'512},
                                            {"qwen2.5-14b", 14'770'033'664},
                                            {"qwen2.5-32b", 32'763'876'352},
                                            {"qwen2.5-72b", 72'706'203'648},
                                            {"llama3.1-8b", 8'030'261'248},
                                            {"llama3.1-70b", 70'553'706'496},
                                            {"qwen3-8b", 8'190'735'360},
                                            {"qwen3-32b", 32'762'123'264}};
  REQUIRE(preset_names().size() == counts.size());
  for (const std::string& name : preset_names()) {
    CAPTURE(name);
    const Index parameters = name.starts_with("gpt") ? make_model(gpt_preset(name)).parameters()
                                                     : make_model(llama_preset(name)).parameters();
    CHECK(parameters == counts.at(name));
  }
}

TEST_CASE("the Qwen and Llama presets have their models' shapes") {
  struct Row {
    const char* name;
    Index width, layers, heads, kv_heads, mlp_width, vocabulary;
    bool tied;
  };
  for (const Row& row : {Row{"qwen2.5-3b", 2048, 36, 16, 2, 11008, 151936, true},
                         Row{"qwen2.5-7b", 3584, 28, 28, 4, 18944, 152064, false},
                         Row{"qwen2.5-14b", 5120, 48, 40, 8, 13824, 152064, false},
                         Row{"qwen2.5-32b", 5120, 64, 40, 8, 27648, 152064, false},
                         Row{"qwen2.5-72b", 8192, 80, 64, 8, 29568, 152064, false},
                         Row{"llama3.1-8b", 4096, 32, 32, 8, 14336, 128256, false},
                         Row{"llama3.1-70b", 8192, 80, 64, 8, 28672, 128256, false}}) {
    const std::string name = row.name;
    CAPTURE(name);
    const auto tensors = tensors_of(llama_preset(name));
    const std::string last = "model.layers." + std::to_string(row.layers - 1);
    CHECK(llama_preset(name).layers == row.layers);
    CHECK(llama_preset(name).heads == row.heads);
    CHECK(tensors.at("model.embed_tokens.weight").shape == Shape{row.vocabulary, row.width});
    CHECK(tensors.at(last + ".self_attn.k_proj.weight").shape == Shape{128 * row.kv_heads, row.width});
    CHECK(tensors.at(last + ".mlp.down_proj.weight").shape == Shape{row.width, row.mlp_width});
    CHECK(tensors.contains(last + ".self_attn.q_proj.bias") == name.starts_with("qwen"));
    CHECK(tensors.contains("lm_head.weight") != row.tied);
  }
}

TEST_CASE("GPT-2's matrices are inputs by outputs, and those into the residual stream start smaller") {
  const auto tensors = tensors_of(gpt_preset("gpt2"));
  CHECK(tensors.size() == 148);
  CHECK(tensors.at("transformer.wpe.weight").shape == Shape{1024, 768});
  CHECK(tensors.at("transformer.h.11.attn.c_attn.weight").shape == Shape{768, 2304});
  CHECK(tensors.at("transformer.h.11.mlp.c_proj.weight").shape == Shape{3072, 768});
  CHECK(tensors.at("transformer.h.0.mlp.c_fc.weight").init.deviation == 0.02F);
  CHECK(24 * std::pow(tensors.at("transformer.h.0.mlp.c_proj.weight").init.deviation / 0.02F, 2) ==
        doctest::Approx(1));
  CHECK(tensors.at("transformer.ln_f.weight").init.mean == 1);
  CHECK(tensors_of(gpt_preset("gpt-120b")).at("transformer.wpe.weight").shape == Shape{2048, 12288});
}

TEST_CASE("an unknown preset or an impossible shape is refused") {
  using doctest::Contains;
  CHECK_THROWS_WITH_AS(gpt_preset("gpt3"), Contains("choose one of gpt2, gpt-120b"), InvalidArgument);
  CHECK_THROWS_WITH_AS(llama_preset("gpt2"), Contains("choose one of tiny, qwen"), InvalidArgument);
  CHECK_THROWS_WITH_AS(tensors_of(GptConfig{.layers = 0}), Contains("at least one layer"), InvalidArgument);
  CHECK_THROWS_WITH_AS(tensors_of(GptConfig{.heads = 7}), Contains("7 heads do not divide"), InvalidArgument);
  auto tiny = llama_preset("tiny");
  tiny.windows = {8};
  CHECK_THROWS_WITH_AS(tensors_of(tiny), Contains("4 layers, but 1 sliding windows"), InvalidArgument);
}

}  // namespace megatrain::test
