#include "model_files.hpp"

namespace megatrain::test {
namespace {

using Windows = std::vector<Index>;

Architecture parse(const std::string& family, const std::string& changes) {
  return Architecture(small_config(family, changes));
}

LlamaConfig llama_of(const Json& config) {
  const Architecture checked(config);
  return detail::read_llama(ConfigKeys(config, "config.json: "), checked.family().model_type);
}

LlamaConfig llama(const std::string& family, const std::string& changes = "") {
  return llama_of(small_config(family, changes));
}

Index parameters_of(const Json& config) { return Architecture(config).model().parameters(); }

auto fields(const Rope& r) {
  return std::tuple(r.theta, r.scaling, r.factor, r.original_length, r.slow_turns, r.fast_turns,
                    r.whole_pairs, r.amplitude);
}

}  // namespace

TEST_CASE("config.json: each family has the defaults and the biases of transformers") {
  const auto bare = [](const char* family) { return Json{{"model_type", family}}; };
  CHECK(parameters_of(bare("gpt2")) == 124'439'808);
  CHECK(parameters_of(bare("llama")) == 6'738'415'616);
  CHECK(parameters_of(bare("mistral")) == 7'241'732'096);
  CHECK(llama("llama").norm_epsilon == 1e-6F);
  CHECK(llama("mistral", R"("num_key_value_heads": null)").kv_heads == 4);

  const auto biases = [](const LlamaConfig& c) {
    return std::vector{c.qkv_bias, c.output_bias, c.mlp_bias, c.qk_norm};
  };
  CHECK(biases(llama("llama", R"("attention_bias": true, "mlp_bias": true)")) ==
        std::vector{true, true, true, false});
  CHECK(biases(llama("qwen2")) == std::vector{true, false, false, false});
  CHECK(biases(llama("qwen3")) == std::vector{false, false, false, true});
  CHECK(parse("gpt2", R"("hidden_size": 6)").model().width() == 6);
}

TEST_CASE("config.json: head_dim is honoured") {
  CHECK(llama("llama").head_size == 6);
  CHECK(llama("mistral", R"("head_dim": null)").head_size == 6);
  CHECK(llama("qwen2", R"("head_dim": 10)").head_size == 10);
  CHECK(llama("qwen3").head_size == 128);
}

TEST_CASE("config.json: all spellings of RoPE give the same one, and an export keeps it") {
  const std::vector<std::tuple<std::string, std::string, Rope>> cases{
      {"default", "", {.theta = 500}},
      {"linear", R"(, "factor": 2)", {500, RopeScaling::linear, 2}},
      {"llama3",
       R"(, "factor": 8, "low_freq_factor": 2, "high_freq_factor": 4)",
       {500, RopeScaling::llama3, 8, 64, 2, 4}},
      {"yarn",
       R"(, "factor": null, "original_max_position_embeddings": 16)",
       {500, RopeScaling::yarn, 4, 16, 1, 32, true, 1 + 0.1 * std::log(4.0)}},
      {"yarn",
       R"(, "factor": 3, "beta_fast": 8, "beta_slow": 2, "truncate": false, "attention_factor": 1.5)",
       {500, RopeScaling::yarn, 3, 64, 2, 8, false, 1.5}}};
  for (const auto& [type, rest, expected] : cases) {
    for (const char* start :
         {R"("rope_theta": 500, "rope_scaling": {"type": ")",
          R"("rope_theta": 500, "rope_scaling": {"rope_type": ")",
          R"("rope_scaling": null, "rope_parameters": {"rope_theta": 500, "rope_type": ")"}) {
      const std::string changes = detail::concat(start, type, '"', rest, '}');
      CAPTURE(changes);
      const LlamaConfig config = llama("llama", changes);
      CHECK(fields(config.rope) == fields(expected));

      const Json written = parse("llama", changes).export_config(DType::bf16);
      CHECK(written["rope_theta"] == 500);  // transformers 4 would ignore rope_parameters.
      CHECK(!written.contains("rope_parameters"));
      CHECK(fields(llama_of(written).rope) == fields(expected));
    }
  }
}

TEST_CASE("config.json: sliding windows are on exactly where transformers has them") {
  const std::string on = R"("use_sliding_window": true, "sliding_window": 5, )";
  const std::string types = R"("layer_types": ["sliding_attention", "full_attention", "sliding_attention"])";
  const std::vector<std::tuple<std::string, std::string, Windows>> cases{
      {"mistral", "", {4096, 4096, 4096}},
      {"mistral", R"("sliding_window": null)", {}},
      {"mistral", R"("sliding_window": 5, )" + types, {5, 0, 5}},
      {"ministral", R"("sliding_window": 5)", {5, 5, 5}},
      {"llama", R"("sliding_window": null)", {}},
      {"qwen2", R"("sliding_window": 5, "max_window_layers": 0)", {}},
      {"qwen2", on + R"("max_window_layers": 1)", {0, 5, 5}},
      {"qwen2", on + R"("max_window_layers": 70)", {}},
      {"qwen2", R"("use_sliding_window": true, "sliding_window": null, "max_window_layers": 0)", {}},
      {"qwen3", on + R"("max_window_layers": 3, )" + types, {5, 0, 5}}};
  for (const auto& [family, changes, expected] : cases) {
    INFO((family + ' ' + changes));
    const LlamaConfig config = llama(family, changes);
    CHECK(config.windows == expected);
    CHECK(llama_of(parse(family, changes).export_config(DType::fp32)).windows == expected);
  }
}

TEST_CASE("config.json: a key that changes the mathematics, or that has a wrong value, is refused by name") {
  const std::vector<std::array<const char*, 3>> cases{
      {"gemma2", "", "model_type is \"gemma2\""},
      {"llama", R"("quantization_config": {"bits": 4})", "quantization_config is"},
      {"llama", R"("auto_map": {"AutoModelForCausalLM": "code.Model"})", "auto_map is"},
      {"llama", R"("hidden_act": "gelu")", "hidden_act is \"gelu\""},
      {"llama", R"("is_causal": false)", "is_causal is false"},
      {"llama", R"("rope_interleaved": true)", "rope_interleaved is true"},
      {"llama", R"("final_logit_softcapping": 30.0)", "final_logit_softcapping is 30.0"},
      {"llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor is 0.5"},
      {"llama", R"("rope_parameters": {"partial_rotary_factor": 0.5})",
       "rope_parameters.partial_rotary_factor"},
      {"llama", R"("rope_scaling": {"type": "dynamic", "factor": 2})", "rope_scaling.type is \"dynamic\""},
      {"llama", R"("rope_parameters": {"rope_type": "longrope"})", "rope_type is \"longrope\""},
      {"llama", R"("rope_parameters": {"full_attention": {}})", "full_attention"},
      {"llama", R"("rope_scaling": {"factor": 2})", "rope_type is missing"},
      {"llama", R"("rope_scaling": {"type": "linear"})", "factor is missing"},
      {"llama", R"("rope_scaling": "yarn")", "must be an object"},
      {"llama", R"("rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "linear", "factor": 2})",
       "hides it"},
      {"llama", R"("sliding_window": 8)", "sliding_window is 8"},
      {"llama", R"("num_key_value_heads": 3)", "num_key_value_heads is 3"},
      {"llama", R"("head_dim": 7)", "head_dim is 7"},
      {"llama", R"("hidden_size": "24")", "hidden_size is \"24\""},
      {"llama", R"("hidden_size": 24.5)", "hidden_size is 24.5"},
      {"llama", R"("num_hidden_layers": 1e12)", "from 1 to 4096"},
      {"llama", R"("rms_norm_eps": -1)", "rms_norm_eps is -1"},
      {"llama", R"("tie_word_embeddings": "false")", "true or false"},
      {"llama", R"("Rope-Theta": 5e5)", "must be spelled \"rope_theta\""},
      {"mistral", R"("attention_bias": true)", "attention_bias is true"},
      {"mistral", R"("sliding_window": 0)", "sliding_window is 0"},
      {"qwen2", R"("mlp_bias": true)", "mlp_bias is true"},
      {"qwen2", R"("layer_types": ["full_attention"])", "must list 3 layers"},
      {"qwen2", R"("layer_types": ["sliding_attention", "full_attention", "full_attention"])", "in use"},
      {"qwen3", R"("layer_types": ["linear_attention", "full_attention", "full_attention"])",
       "linear_attention"},
      {"gpt2", R"("activation_function": "gelu")", "activation_function is \"gelu\""},
      {"gpt2", R"("scale_attn_weights": false)", "scale_attn_weights is false"},
      {"gpt2", R"("scale_attn_by_inverse_layer_idx": true)", "scale_attn_by_inverse_layer_idx is true"},
      {"gpt2", R"("add_cross_attention": true)", "add_cross_attention is true"},
      {"gpt2", R"("n_head": 5)", "n_head is 5"}};
  for (const auto& row : cases)
    CHECK_THROWS_WITH_AS(parse(row[0], row[1]), Contains(row[2]), InvalidArgument);
  CHECK_NOTHROW(parse(
      "llama",
      R"("rope_interleaved": false, "pruned_heads": {}, "quantization_config": null, "pretraining_tp": 2)"));
}

TEST_CASE("config.json: heads must divide the width unless head_dim is given") {
  const std::string sizes = R"("hidden_size": 16, "num_attention_heads": 6, "num_key_value_heads": 6)";
  CHECK_THROWS_WITH(parse("llama", sizes), Contains("6 heads do not divide the width 16"));
  CHECK_NOTHROW(parse("llama", sizes + R"(, "head_dim": 2)"));
}

TEST_CASE("config.json: pad_token_id names a token, counting from the end if negative") {
  const auto padding = [](const std::string& id) {
    return llama("llama", R"("vocab_size": 10, "pad_token_id": )" + id).padding_token;
  };
  CHECK(padding("0") == 0);
  CHECK(padding("-1") == 9);
  CHECK_FALSE(padding("null").has_value());
  CHECK_THROWS_WITH(padding("10"), Contains("pad_token_id"));
  CHECK_THROWS_WITH(padding("true"), Contains("pad_token_id"));
}

TEST_CASE("config.json: as editors save it") {
  const TempDir dir;
  const auto read = [&](const std::string& text) {
    return ModelFolder(dir.write("config.json", text).parent_path());
  };
  const ModelFolder edited = read(
      "\xEF\xBB\xBF{\r\n\"model_type\": \"gpt2\", \"n_layer\": 2, \"n_layer\": 3.0, \"attn_pdrop\": "
      "0.1}\r\n");
  CHECK(edited.architecture().layers() == 3);
  CHECK(edited.notes() ==
        std::vector<std::string>{"config.json sets attn_pdrop, but training uses no dropout"});
  CHECK_THROWS_WITH(read("{\n\"model_type\": \"gpt2\",\n}"),
                    Contains("not valid JSON: parse error at line 3"));
  CHECK_THROWS_WITH(read(std::string("\xFF\xFE{\0}\0", 6)), Contains("UTF-16"));
  CHECK_THROWS_WITH(read(""), Contains("config.json is empty"));
  CHECK_THROWS_WITH(read("{}"), Contains("model_type is missing"));
  CHECK_THROWS_WITH(read(std::string(5 * MiB, ' ')), Contains("above the limit of 4.00 MiB"));
}

TEST_CASE("config.json: any key with any kind of value gives a model or a clear error") {
  const Json values = Json::parse(
      R"([null, true, 0, -1, 1, 0.5, 16777216, 1e300, 18446744073709551615, "", "x", [], [1], {"a": 1}])");
  Index refused = 0;
  for (const char* name : {"gpt2", "llama3.1-8b", "qwen2.5-3b"}) {
    const Json whole = preset_architecture(name).export_config(DType::bf16);
    const Json leaves = whole.flatten();
    for (const auto& leaf : leaves.items()) {
      for (const Json& value : values) {
        Json changed = whole;
        changed[Json::json_pointer(leaf.key())] = value;
        try {
          const Index parameters = parameters_of(changed);
          CHECK(parameters > 0);
        } catch (const InvalidArgument&) {
          ++refused;
        }
      }
    }
  }
  CHECK(refused > 400);
}

TEST_CASE("config.json: an export that drops a key drops its other spellings too") {
  for (const Json& source : {small_config("gpt2", R"("hidden_size": 12, "_hidden_size": 6)"),
                             small_config("mistral", R"("layer_types": null, "Layer-Types": [])")}) {
    const Json written = Architecture(source).export_config(DType::bf16);
    CHECK(parameters_of(written) == parameters_of(source));
  }
}

TEST_CASE("config.json: every preset is written as its own family, and reads back alike") {
  for (const std::string& name : preset_names()) {
    CAPTURE(name);
    const Json written = preset_architecture(name).export_config(DType::bf16);
    CHECK(
        (name == "tiny" ? "llama" : name).starts_with(written["model_type"].get<std::string>().substr(0, 3)));
    CHECK(Architecture(written).export_config(DType::bf16) == written);
  }
  CHECK(preset_architecture("gpt2").export_config(DType::fp32)["layer_norm_epsilon"] == 1e-5);
}

}  // namespace megatrain::test
