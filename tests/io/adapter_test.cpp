// Adapters in and out, and the checkpoints of a model that is partly frozen. tests/reference compares with
// PEFT.
#include <algorithm>
#include <cstddef>
#include <fstream>
#include <string>
#include <vector>

#include "io/model_files.hpp"
#include "megatrain/io/checkpoints/checkpoint_folder.hpp"

namespace megatrain::test {
namespace {

std::vector<float> values_from(const TensorSource& source, const Param& tensor) {
  std::vector<float> values(static_cast<std::size_t>(tensor.size()));
  source(tensor, 0, view_of(values));
  return values;
}

const Tuning fixture_tuning{.lora = Lora{1, 2, {"c_fc"}}};

TEST_CASE("merging adds scale B A in the weight's orientation, wherever a piece starts") {
  for (const bool flipped : {true, false}) {
    TunedStore store(Architecture(small_config(flipped ? "gpt2" : "llama")), {.lora = Lora{2, 3}});
    const std::string name =
        flipped ? "transformer.h.1.mlp.c_fc.weight" : "model.layers.1.mlp.up_proj.weight";
    const Param& weight = *std::ranges::find(store->tensors(), name, &Param::name);
    const auto a = store->read(adapter_names(name).first);
    const auto b = store->read(adapter_names(name).second);
    std::vector<float> expected = store->read(name);
    const Index cols = weight.shape[1];
    for (Index i = 0; i < weight.size(); ++i) {
      const Index out = flipped ? i % cols : i / cols;
      const Index in = flipped ? i / cols : i % cols;
      for (Index k = 0; k < 2; ++k)
        view_of(expected)[i] += 1.5F * view_of(b)[2 * out + k] * view_of(a)[k * detail::count(a) / 2 + in];
    }
    const TensorSource source = merged(store->tensors(), store->source());
    CHECK(values_from(source, weight) == expected);
    std::vector<float> piece(60);
    source(weight, 17, view_of(piece));
    CHECK(piece == std::vector(expected.begin() + 17, expected.begin() + 77));
  }
}

TEST_CASE("an exported adapter is read back with its tuning and its values") {
  const Architecture architecture(small_config("qwen2", R"("tie_word_embeddings":true)"));
  const Tuning tuning{.lora = Lora{3, 4.5, {"layers.0.self_attn.q_proj", "down_proj"}, true},
                      .unfreeze = {"*embed*", "*.2.input_layernorm*"}};
  TunedStore store(architecture, tuning, 0x1p-12F);
  const TempDir dir;
  ModelExport::adapter(architecture, tuning, "base").write(*store, dir.path() / "adapter");

  const AdapterFolder adapter(dir.path() / "adapter", architecture);
  CHECK(adapter.tuning().lora->scale() == tuning.lora->scale());
  TunedStore again(architecture, adapter.tuning(), 1);
  again->fill(adapter.over(initial_weights(0)));
  REQUIRE(again->tensors().size() == store->tensors().size());
  for (const Param& tensor : store->tensors()) {
    CAPTURE(tensor.name);
    CHECK(again->storage_of(tensor.name).frozen == tensor.group.frozen);
    CHECK((again->read(tensor.name) == store->read(tensor.name)) == !tensor.group.frozen);
  }
  CHECK_THROWS_WITH(AdapterFolder(dir.path() / "adapter", architecture.with({{"intermediate_size", 14}})),
                    Contains("down_proj.lora_A.weight"));
  CHECK_THROWS_WITH(AdapterFolder(dir.path() / "adapter", architecture.with_layers(2)), Contains("layers.2"));
  CHECK_THROWS_WITH(AdapterFolder(dir.path() / "adapter", architecture.with_layers(4)), Contains("layers.3"));
  CHECK_THROWS_WITH(ModelExport(architecture).check(dir.path() / "adapter"),
                    Contains("neither empty nor a model folder"));
}

TEST_CASE("an adapter that changes a vision model is refused, unless only text is run") {
  const Architecture gemma(Json{{"model_type", "gemma3"}, {"text_config", small_config("gemma3_text")}});
  const TempDir dir;
  std::ofstream(dir.path() / "adapter_config.json")
      << R"({"peft_type": "LORA", "target_modules": ["q_proj"]})";
  std::ofstream(dir.path() / "adapter_model.safetensors")
      << safetensors_of({{"base_model.model.model.vision_tower.q_proj.lora_B.weight", {{1}, "0000"}}});
  CHECK_THROWS_WITH(AdapterFolder(dir.path(), gemma), Contains("only the text model is trained"));
  CHECK_THROWS_WITH(
      AdapterFolder(dir.path(), gemma, {.text_only = true}),
      Contains("has no tensor 'base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight'"));
}

TEST_CASE("an adapter that changes its base's architecture opens only for a caller that follows it") {
  const Architecture base(small_config("llama"));
  const Architecture stretched = with_yarn(base, 1.1);
  const Tuning tuning{.lora = Lora{2}};
  TunedStore store(stretched, tuning, 0x1p-12F);
  const TempDir dir;
  ModelExport::adapter(stretched, tuning, "base").write(*store, dir.path() / "adapter");

  CHECK_THROWS_WITH(AdapterFolder(dir.path() / "adapter", base), Contains("may_change_architecture"));
  CHECK(AdapterFolder(dir.path() / "adapter", stretched).extras().yarn == 0);
  const AdapterFolder adapter(dir.path() / "adapter", base, {.may_change_architecture = true});
  CHECK(adapted_architecture(base, adapter.extras()).text_config() == stretched.text_config());
}

TEST_CASE("a checkpoint holds no frozen weight, and notices other ones") {
  const Architecture architecture(small_config("gpt2"));
  TunedStore saved(architecture, fixture_tuning, 0x1p-10F);
  const TempDir dir;
  const Checkpoint checkpoint(CheckpointFolder(dir.path()).save(*saved, {.step = 3}));
  for (const Param& tensor : saved->tensors()) CHECK(checkpoint.holds(tensor.name) == tensor.is_adapter);
  const TensorSource weights = checkpoint.weights(saved->tensors(), saved->source());
  for (const Param& tensor : saved->tensors())
    CHECK(values_from(weights, tensor) == saved->read(tensor.name));
  CHECK_THROWS_WITH(static_cast<void>(checkpoint.weights(saved->tensors())),
                    Contains("holds no frozen weights"));

  TunedStore other(architecture, fixture_tuning);
  checkpoint.load(*other);
  const std::vector<float> one{7};
  other->write("transformer.wte.weight", 100, view_of(one));
  CHECK_THROWS_WITH_AS(checkpoint.load(*other), Contains("other frozen weights"), InvalidArgument);
}

// These files never change.
TEST_CASE("checkpoints of version 2 can be read") {
  const Architecture architecture(small_config("gpt2"));
  TunedStore expected(architecture, fixture_tuning, 0x1p-10F);
  const fs::path folder = fs::path(__FILE__).parent_path() / "fixtures/checkpoint-2";
  TunedStore loaded(architecture, fixture_tuning);
  Checkpoint(folder).load(*loaded);
  for (const Param& tensor : loaded->tensors())
    CHECK(loaded->read(tensor.name) == expected->read(tensor.name));
  std::vector<float> moments(3);
  loaded->read_moment("transformer.h.1.mlp.c_fc.lora_B.weight", 0, 0, view_of(moments));
  CHECK(moments == std::vector{0.0F, 0.0F, 0.25F});
  CHECK(loaded->updates(3) == 5);
}

TEST_CASE("a family of the user's own is read, and every preset of the library's is composed") {
  std::vector<Family> known = families();
  known.push_back(
      {"mine", [](const ConfigKeys& keys) -> Composition {
         return {language_model(make_model(GptConfig{.width = keys.integer("breadth", 12), .layers = 1})), 7};
       }});
  const Architecture mine(Json{{"model_type", "mine"}, {"breadth", 24}}, "config.json", known);
  CHECK(mine.with({{"breadth", 36}}).model().width() == 36);
  for (const std::string& name : preset_names()) {
    CAPTURE(name);
    const LanguageModel model = name.starts_with("gpt") ? language_model(make_model(gpt_preset(name)))
                                                        : language_model(make_model(llama_preset(name)));
    const Architecture architecture = preset_architecture(name);
    CHECK(detail::ModelSettings(architecture.composition()).by_key() ==
          detail::ModelSettings({model, architecture.positions()}).by_key());
  }
}

}  // namespace
}  // namespace megatrain::test
