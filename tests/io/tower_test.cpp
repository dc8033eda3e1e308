// Vision-language folders with their towers: names, tuning, exports, adapters and checkpoints.
// tests/reference compares with transformers and PEFT.
#include <fstream>
#include <functional>
#include <regex>
#include <set>
#include <string>
#include <vector>

#include "io/model_files.hpp"
#include "megatrain/io/checkpoints/checkpoint_folder.hpp"

namespace megatrain::test {
namespace {

using Names = std::set<std::string>;

Json config_with_tower(const std::string& type) {
  Json config = Json::parse(R"({
    "image_token_id": 10, "mm_tokens_per_image": 4, "scale_factor": 2, "tie_word_embeddings": true,
    "vision_config": {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1,
                      "num_attention_heads": 2, "patch_size": 2, "image_size": 8}})");
  config["model_type"] = type;
  config["text_config"] =
      small_config(type == "gemma3" ? "gemma3_text" : "llama", R"("num_hidden_layers": 1)");
  return config;
}

/// Gemma 3's published folders have the names of transformers 4.
std::string as_published(const std::string& name) {
  if (name.starts_with("model.vision_tower.")) return "vision_tower.vision_model." + name.substr(19);
  return name.starts_with("model.multi_modal") ? name.substr(6) : "language_model." + name;
}

RawTensors renamed(const RawTensors& tensors, const std::function<std::string(const std::string&)>& rename) {
  RawTensors result;
  for (const auto& [name, tensor] : tensors) result[rename(name)] = tensor;
  return result;
}

void write_tower_folder(const fs::path& folder, const Json& config, const RawTensors& tensors) {
  fs::create_directories(folder);
  std::ofstream(folder / "config.json") << config;
  std::ofstream(folder / "model.safetensors") << safetensors_of(tensors);
}

RawTensors read_through(const TensorSource& source, const std::vector<Param>& tensors) {
  RawTensors result;
  for (const Param& tensor : tensors) {
    std::vector<float> values(static_cast<std::size_t>(tensor.size()));
    source(tensor, 0, view_of(values));
    result[tensor.name] = {tensor.shape, bytes_of(values)};
  }
  return result;
}

RawTensors weights_in(const ModelFolder& folder) {
  return read_through(folder.weights(), megatrain::tensors_of(folder.architecture().layouts()));
}

Names stored_names(const fs::path& file) {
  const SafetensorsReader reader(file);
  Names names;
  for (const StoredTensor& tensor : reader.tensors()) names.insert(tensor.name);
  return names;
}

/// The names of the trained tensors that contain `part`.
Names trained_with(const Architecture& architecture, const Tuning& tuning, const std::string& part = "") {
  Names names;
  for (const Param& tensor : detail::tuned_tensors(architecture, tuning)) {
    if (!tensor.group.frozen && tensor.name.find(part) != std::string::npos) names.insert(tensor.name);
  }
  return names;
}

TEST_CASE("a model has its tower only on request, and says why it has none") {
  const Architecture text(config_with_tower("gemma3"));
  const Architecture whole = text.with_tower();
  CHECK(text.model().tower_layers() == 0);
  CHECK(whole.model().tower_layers() == 3);
  CHECK(whole.settings() == text.settings());
  const Architecture changed = adapted_architecture(whole.with_layers(2), {.vocabulary = 13, .untied = true});
  CHECK(changed.model().tower_layers() == 3);
  CHECK(!changed.model().head.tied);

  const Architecture preset = preset_architecture("qwen3.5-9b");
  CHECK(!preset.wrapped());
  CHECK(preset.with_layers(2).with_tower().model().tower_layers() > 27);
  CHECK_THROWS_WITH(static_cast<void>(preset_architecture("tiny").with_tower()), Contains("no vision model"));
  Json pixtral = config_with_tower("mistral3");
  pixtral["text_config"]["model_type"] = "mistral";
  CHECK_THROWS_WITH(static_cast<void>(Architecture(pixtral).with_tower()), Contains("is not implemented"));
}

TEST_CASE("a tower is read under each of its spellings, and must be complete") {
  const TempDir dir;
  for (const std::string type : {"gemma3", "idefics3"}) {
    const Json config = config_with_tower(type);
    const Architecture whole = Architecture(config).with_tower();
    const RawTensors own = random_tensors(whole);
    std::vector<RawTensors> spellings{
        renamed(own, [&](const auto& name) { return whole.loaded_name(name); })};
    if (type == "gemma3") spellings.push_back(renamed(own, as_published));
    for (const RawTensors& stored : spellings) {
      write_tower_folder(dir.path(), config, stored);
      const ModelFolder text(dir.path());
      CHECK(weights_in(text.with_tower()) == own);
      CHECK(text.with_tower().fingerprint() == text.fingerprint());
    }
    if (type == "idefics3") CHECK(spellings[0].contains("model.text_model.norm.weight"));
  }

  // The text model is indifferent to faults of the tower.
  const Json config = config_with_tower("gemma3");
  RawTensors stored = renamed(random_tensors(Architecture(config).with_tower()), as_published);
  const auto check_refusal = [&](const char* message) {
    write_tower_folder(dir.path(), config, stored);
    ModelFolder(dir.path()).check_weights();
    CHECK_THROWS_WITH(ModelFolder(dir.path()).with_tower().check_weights(), Contains(message));
  };
  stored["vision_tower.vision_model.encoder.layers.1.mlp.fc1.bias"] = {{1}, "0000"};
  check_refusal("layers.1.mlp.fc1.bias\", for which the model in config.json has no place");
  stored.erase("vision_tower.vision_model.post_layernorm.bias");
  check_refusal("has no tensor 'model.vision_tower.post_layernorm.bias'");
}

TEST_CASE("a tuning reaches the tower only by naming it") {
  const Architecture text(config_with_tower("gemma3"));
  const Architecture whole = text.with_tower();
  for (const Tuning& tuning : {Tuning{}, Tuning{.lora = Lora{2}}, Tuning{.lora = Lora{.targets = {"q_proj"}}},
                               Tuning{.freeze = {"*"}, .unfreeze = {"*norm*"}}})
    CHECK(trained_with(whole, tuning) == trained_with(text, tuning));

  CHECK(trained_with(whole, {.freeze = {"*"}, .unfreeze = {"projector"}}) ==
        Names{"model.multi_modal_projector.mm_input_projection_weight",
              "model.multi_modal_projector.mm_soft_emb_norm.weight"});
  CHECK(trained_with(whole, {.unfreeze = {"tower"}}).size() == tensors_in(whole.layouts()).size());
  CHECK(trained_with(whole, {.freeze = {"*"}, .unfreeze = {"tower.post_*.bias", "*fc1.bias"}}) ==
        Names{"model.vision_tower.post_layernorm.bias", "model.vision_tower.encoder.layers.0.mlp.fc1.bias"});
  CHECK(trained_with(whole, {.lora = Lora{.targets = {"v_proj", "tower.q_proj"}}}, "lora_B") ==
        Names{"model.layers.0.self_attn.v_proj.lora_B.weight",
              "model.vision_tower.encoder.layers.0.self_attn.q_proj.lora_B.weight"});
  CHECK(trained_with(whole, {.lora = Lora{.targets = {"tower"}}}, "lora_B").size() == 6);
  CHECK(trained_with(whole, {.lora = Lora{.targets = {"q_proj", "tower"}}, .freeze = {"tower"}}).size() == 2);

  // Gemma 3's projector is a bare matrix, which PEFT cannot adapt.
  CHECK_THROWS_WITH(trained_with(whole, {.lora = Lora{.targets = {"projector"}}}),
                    Contains("Any tensor can be unfrozen"));
  CHECK_THROWS_WITH(trained_with(whole, {.unfreeze = {"vision"}}), Contains("'tower' names the whole tower"));
}

TEST_CASE("exports and adapters have a tower's training, under the names that their readers use") {
  const TempDir dir;
  const Json config = config_with_tower("gemma3");
  RawTensors stored = renamed(random_tensors(Architecture(config).with_tower()), as_published);
  stored["vision_tower.vision_model.head.probe"] = {{1}, "0000"};
  write_tower_folder(dir.path() / "base", config, stored);
  const ModelFolder text(dir.path() / "base");
  const ModelFolder base = text.with_tower();
  const Architecture& whole = base.architecture();
  const Tuning tuning{.lora = Lora{.rank = 2, .targets = {"v_proj", "tower.q_proj"}},
                      .unfreeze = {"projector"}};
  TunedStore store(whole, tuning);

  ExportOptions options = base.export_options(base.model<CpuBackend>(tuning));
  options.type = DType::fp32;
  ModelExport(whole, options).write(*store, dir.path() / "model");
  CHECK(stored_names(dir.path() / "model/model.safetensors") ==
        stored_names(dir.path() / "base/model.safetensors"));
  CHECK(weights_in(ModelFolder(dir.path() / "model").with_tower()) ==
        read_through(merged(store->tensors(), store->source()), megatrain::tensors_of(whole.layouts())));

  const fs::path folder = dir.path() / "adapter";
  ModelExport::adapter(whole, tuning, "base").write(*store, folder);
  const Json keys = Json::parse(std::ifstream(folder / "adapter_config.json"));
  CHECK(keys["target_modules"].get<Names>() == Names{"model.language_model.layers.0.self_attn.v_proj",
                                                     "model.vision_tower.encoder.layers.0.self_attn.q_proj"});
  CHECK(keys["modules_to_save"].get<Names>() == Names{"model.multi_modal_projector"});
  CHECK(adapter_needs_tower(folder, text.architecture()));
  CHECK_THROWS_WITH(AdapterFolder(folder, text.architecture()), Contains("with_tower()"));

  // PEFT wrote one level more under transformers 4.
  const auto check_read = [&] {
    const AdapterFolder adapter(folder, whole);
    CHECK(trained_with(whole, adapter.tuning()) == trained_with(whole, tuning));
    std::vector<Param> trained = store->tensors();
    std::erase_if(trained, [](const Param& tensor) { return tensor.group.frozen; });
    CHECK(read_through(adapter.over(base.weights()), trained) == read_through(store->source(), trained));
  };
  check_read();
  RawTensors of_adapter;
  {
    const SafetensorsReader reader(folder / "adapter_model.safetensors");
    for (const StoredTensor& tensor : reader.tensors()) {
      std::vector<float> values(static_cast<std::size_t>(tensor.size));
      reader.read(tensor.name, 0, view_of(values));
      const std::regex tower("model.vision_tower");
      of_adapter[std::regex_replace(tensor.name, tower, "vision_tower.vision_model")] = {tensor.shape,
                                                                                         bytes_of(values)};
    }
  }
  std::ofstream(folder / "adapter_model.safetensors") << safetensors_of(of_adapter);
  check_read();
}

TEST_CASE("a quantized tower keeps its bytes while it is frozen, and is exported plain once it is trained") {
  const TempDir dir;
  Json config = config_with_tower("gemma3");
  config["quantization_config"] = {{"quant_method", "fp8"}, {"weight_block_size", {128, 128}}};
  RawTensors stored = renamed(random_tensors(Architecture(config).with_tower()), as_published);
  for (const char* module : {"fc1", "fc2"}) {
    const std::string name =
        detail::concat("vision_tower.vision_model.encoder.layers.0.mlp.", module, ".weight");
    stored[name] = {stored[name].shape, std::string(128, '\x38'), "F8_E4M3"};  // Each code is 1.
    stored[name + "_scale_inv"] = {{1, 1}, bytes_of(std::vector{0.25F})};
  }
  write_tower_folder(dir.path() / "base", config, stored);
  const ModelFolder base = ModelFolder(dir.path() / "base").with_tower();
  const std::string mlp = "model.vision_tower.encoder.layers.0.mlp.";
  CHECK(weights_in(base).at(mlp + "fc1.weight").data == bytes_of(std::vector(128, 0.25F)));

  const LanguageModel tuned = base.model<CpuBackend>({.unfreeze = {"tower.fc2.*"}});
  for (const Param& tensor : megatrain::tensors_of(tuned.layouts()))
    CHECK(static_cast<bool>(tensor.group.encoding) == (tensor.name == mlp + "fc1.weight"));
  ExportOptions options = base.export_options(tuned);
  options.type = DType::fp32;
  ModelExport(base.architecture(), options).write(base.weights(), dir.path() / "model");
  const ModelFolder result = ModelFolder(dir.path() / "model").with_tower();
  CHECK(weights_in(result) == weights_in(base));
  CHECK(stored_names(dir.path() / "model/model.safetensors").size() == stored.size() - 1);
  CHECK(result.architecture().quantization_config()["modules_to_not_convert"].back() == mlp + "fc2");
}

TEST_CASE("a checkpoint knows its frozen tower, and one of a run on text loads beside any") {
  const Architecture text(config_with_tower("idefics3"));
  const Architecture whole = text.with_tower();
  const std::vector<float> other{7};
  for (const Tuning& tuning : {Tuning{}, Tuning{.lora = Lora{2}}}) {
    const TempDir dir;
    TunedStore on_text(text, tuning, 0.25F);
    const Checkpoint of_text(CheckpointFolder(dir.path()).save(*on_text, {.step = 1}));
    TunedStore loaded(whole, tuning);
    const TensorSource saved = of_text.weights(loaded->tensors(), loaded->source());
    of_text.load(*loaded);
    const RawTensors expected = read_through(on_text->source(), on_text->tensors());
    CHECK(read_through(loaded->source(), on_text->tensors()) == expected);
    CHECK(read_through(saved, on_text->tensors()) == expected);

    const Checkpoint of_images(CheckpointFolder(dir.path()).save(*loaded, {.step = 2}));
    loaded->write("model.vision_model.post_layernorm.bias", 0, view_of(other));
    CHECK_THROWS_WITH(of_images.load(*loaded), Contains("other frozen weights"));
  }
}

}  // namespace
}  // namespace megatrain::test
