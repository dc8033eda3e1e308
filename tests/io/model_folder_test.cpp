#include <cmath>
#include <cstdlib>
#include <optional>

#include "model_files.hpp"

namespace megatrain::test {
namespace {

/// A folder with a config.json, and tensors that a test may change before it saves them.
struct Folder {
  explicit Folder(const std::string& family, const std::string& changes = "") {
    dir.write("config.json", small_config(family, changes).dump());
    original = tensors = random_tensors(ModelFolder(dir.path()).architecture());
  }

  [[nodiscard]] const fs::path& saved() const {
    dir.write("model.safetensors", safetensors_of(tensors));
    return dir.path();
  }
  void check() const { ModelFolder(saved()).check_weights(); }
  [[nodiscard]] bool loads_as_it_was() const { return load_tensors(saved()) == original; }

  TempDir dir;
  RawTensors original, tensors;
};

// NOLINTBEGIN(concurrency-mt-unsafe)
/// Sets an environment variable for as long as it lives.
class Variable {
 public:
  Variable(const char* name, const fs::path& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    ::setenv(name, value.c_str(), 1);
  }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() { old_ ? ::setenv(name_, old_->c_str(), 1) : ::unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace

TEST_CASE("a folder of each family loads bit for bit, into a store of either type") {
  for (const char* family : {"gpt2", "llama", "mistral", "qwen2", "qwen3"}) {
    const Folder folder(family);
    CHECK(folder.loads_as_it_was());
    CHECK((load_tensors(folder.saved(), DType::fp32) == folder.original));
  }
}

TEST_CASE("a tied head loads as one parameter, stored or absent; one that differs is reported") {
  Folder folder("llama", R"("tie_word_embeddings": true)");
  CHECK(!folder.original.contains("lm_head.weight"));
  CHECK(folder.loads_as_it_was());

  folder.tensors["lm_head.weight"] = folder.tensors["model.embed_tokens.weight"];
  CHECK(folder.loads_as_it_was());

  folder.tensors["model.embed_tokens.weight"].data[1000] ^= 1;
  CHECK_THROWS_WITH_AS(folder.check(), Contains("values differ; set tie_word_embeddings to false"),
                       InvalidArgument);

  folder.tensors.erase("model.embed_tokens.weight");
  CHECK(folder.loads_as_it_was());
}

TEST_CASE("an untied head that is absent is reported") {
  Folder folder("qwen2");
  folder.tensors.erase("lm_head.weight");
  CHECK_THROWS_WITH(folder.check(), Contains("no tensor 'lm_head.weight', and config.json does not tie it"));
}

TEST_CASE("the header decides a tensor's type, whatever config.json says") {
  for (const char* said : {"", R"("dtype": "float32")", R"("torch_dtype": "bfloat16")", R"("dtype": null)"}) {
    Folder folder("llama", said);
    const std::string ones = bytes_of(std::vector<std::uint16_t>(24, 0x3C00));
    folder.tensors["model.norm.weight"] = {{24}, ones, "F16"};
    folder.tensors["model.layers.0.input_layernorm.weight"] = {{24}, ones, "BF16"};
    folder.original["model.norm.weight"].data = bytes_of(std::vector<float>(24, 1));
    folder.original["model.layers.0.input_layernorm.weight"].data = bytes_of(std::vector<float>(24, 0x1p-7F));
    CHECK(folder.loads_as_it_was());
  }
}

TEST_CASE("GPT-2's names may lack 'transformer.', and its mask buffers are skipped") {
  Folder folder("gpt2");
  folder.tensors.clear();
  for (const auto& [name, tensor] : folder.original) folder.tensors[name.substr(name.find('.') + 1)] = tensor;
  folder.tensors["h.0.attn.bias"] = {{1, 1, 9, 9}, std::string(81, '\1'), "BOOL"};
  folder.tensors["h.0.attn.masked_bias"] = {{}, bytes_of<float>({-1e4F})};
  CHECK(folder.loads_as_it_was());

  folder.tensors["h.1.mlp.c_fc.weight"].shape = {48, 12};
  CHECK_THROWS_WITH(folder.check(), Contains("has the shape [48,12], where config.json calls for [12,48]"));
}

TEST_CASE("a tensor that is missing, left over, quantized or not finite is named") {
  Folder folder("llama");
  const std::string name = "model.layers.2.mlp.up_proj.weight";
  folder.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = {{1}, "1234"};
  SUBCASE("missing") {
    folder.tensors.erase(name);
    CHECK_THROWS_WITH(folder.check(), Contains("no tensor 'model.layers.2.mlp.up_proj.weight'"));
  }
  SUBCASE("left over") {
    folder.tensors["model.layers.3.mlp.up_proj.weight"] = folder.tensors[name];
    CHECK_THROWS_WITH(folder.check(), Contains("\"model.layers.3.mlp.up_proj.weight\", for which"));
  }
  SUBCASE("quantized") {
    folder.tensors[name] = {{13, 24}, std::string(312, 'x'), "F8_E4M3"};
    CHECK_THROWS_WITH(folder.check(), Contains("up_proj.weight' is F8_E4M3"));
  }
  SUBCASE("not finite") {
    folder.tensors[name].data.replace(20, 4, bytes_of<float>({NAN}));
    CHECK_THROWS_WITH(load_tensors(folder.saved()),
                      Contains("element 5 of tensor 'model.layers.2.mlp.up_proj"));
  }
}

TEST_CASE("a folder without safetensors gives its shape, and says why it has no weights") {
  const Folder folder("llama");
  const ModelFolder model(folder.dir.path());
  CHECK_THROWS_WITH_AS(model.check_weights(), Contains("has no weights"), IoError);
  folder.dir.write("pytorch_model.bin", "PK");
  CHECK_THROWS_WITH(model.check_weights(), Contains("only as a pickle (pytorch_model.bin)"));
  CHECK_THROWS_WITH(ModelFolder(folder.dir / "absent"), Contains("has no config.json"));
  CHECK_THROWS_WITH(ModelFolder(folder.dir.write("lora/adapter_config.json", "{}").parent_path()),
                    Contains("an adapter"));
}

TEST_CASE("model.safetensors wins over an index beside it, as in transformers") {
  Folder folder("llama");
  Json index;
  for (const auto& entry : folder.tensors) index["weight_map"][entry.first] = "shard.safetensors";
  auto stale = folder.tensors;
  stale["model.norm.weight"].data[0] ^= 1;
  folder.dir.write("shard.safetensors", safetensors_of(stale));
  folder.dir.write("model.safetensors.index.json", index.dump());
  CHECK(folder.loads_as_it_was());
}

TEST_CASE("a name is found in the cache that huggingface_hub would use") {
  const TempDir dir;
  const auto cache_model = [&](const fs::path& cache) {
    dir.write(cache / "models--org--a-1.5b/refs/main", "new\n");
    dir.write(cache / "models--org--a-1.5b/snapshots/old/config.json", "");
    return dir.write(cache / "models--org--a-1.5b/snapshots/new/config.json", small_config("gpt2").dump())
        .parent_path();
  };
  const std::array unset{Variable("HF_HUB_CACHE", ""), Variable("HUGGINGFACE_HUB_CACHE", ""),
                         Variable("HF_HOME", ""), Variable("XDG_CACHE_HOME", ""),
                         Variable("HOME", dir.path())};
  const std::string name = "org/a-1.5b";
  CHECK_THROWS_WITH_AS(find_model(name), Contains("\n  hf download org/a-1.5b '*.json' "), IoError);
  CHECK_THROWS_WITH(find_model(name, ModelFiles::config), Contains("\n  hf download org/a-1.5b config.json"));

  const std::array places{cache_model(".cache/huggingface/hub"), cache_model("xdg/huggingface/hub"),
                          cache_model("hf/hub"), cache_model("own")};
  CHECK(find_model(name) == places[0]);
  const Variable xdg("XDG_CACHE_HOME", dir / "xdg");
  CHECK(find_model(name) == places[1]);
  const Variable home("HF_HOME", "~/hf");
  CHECK(find_model(name) == places[2]);
  const Variable own("HF_HUB_CACHE", dir / "own");
  CHECK(find_model(name) == places[3]);

  CHECK_THROWS_WITH(ModelFolder(find_model(name)).check_weights(), Contains("hf download org/a-1.5b"));
  CHECK(find_model(places[0].string()) == places[0]);
  CHECK_THROWS_WITH(find_model((places[0] / "config.json").string()), Contains("is a file"));
  CHECK_THROWS_WITH(find_model("./typo"), "there is no model folder './typo'");

  dir.write("own/models--org--a-1.5b/refs/main", "../snapshots/new");
  CHECK_THROWS_WITH(find_model(name), Contains("neither a folder nor a model"));
  dir.write("own/models--org--a-1.5b/refs/main", "new" + std::string(KiB, ' '));
  CHECK_THROWS_WITH(find_model(name), Contains("above the limit of 1.00 KiB"));
}

}  // namespace megatrain::test
