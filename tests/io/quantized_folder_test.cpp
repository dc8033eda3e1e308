// tests/reference compares each format's values with those of its own library. These tests cover what its
// small matrices do not reach: reading from any row, and the calls of a C++ program.
#include <algorithm>
#include <cstddef>
#include <functional>

#include "model_files.hpp"

namespace megatrain::test {
namespace {

constexpr Index quantized_rows = 40;
constexpr Index quantized_cols = 72;
constexpr const char* quantized_module = "model.layers.1.mlp.down_proj.";

/// Bytes from `least` to `most`, so that a test can avoid the codes of NaN.
RawTensor random_codes(const std::string& type, std::vector<Index> shape, unsigned least = 0,
                       unsigned most = 255) {
  std::string data(static_cast<std::size_t>(Param{"", shape}.size() * detail::element_bytes(type)), '\0');
  const Random random = Random(data.size());
  for (std::size_t i = 0; i < data.size(); ++i)
    data[i] = static_cast<char>(least + random.bits(static_cast<Index>(i)) % (most - least + 1));
  return {.shape = std::move(shape), .data = data, .type = type};
}

RawTensor random_scales(const std::vector<Index>& shape) {
  return {.shape = shape, .data = bytes_of(random_values(Param{"", shape}.size(), 7))};
}

RawTensors nf4_parts(bool is_nested) {
  const Index size = quantized_rows * quantized_cols;
  Json state{{"blocksize", 64}, {"dtype", "float32"}, {"shape", {quantized_rows, quantized_cols}}};
  std::vector<float> code_values;
  for (std::uint32_t code = 0; code < 16; ++code) code_values.push_back(nf4_value(code));
  RawTensors parts{{"weight", random_codes("U8", {size / 2, 1})},
                   {"weight.quant_map", {{16}, bytes_of(code_values)}},
                   {"weight.absmax", random_scales({size / 64})}};
  if (is_nested) {
    state.update({{"nested_blocksize", 8}, {"nested_offset", 0.5}});
    parts["weight.absmax"] = random_codes("U8", {size / 64});
    parts["weight.nested_absmax"] = random_scales({6});
    parts["weight.nested_quant_map"] = random_scales({256});
  }
  parts["weight.quant_state.bitsandbytes__nf4"] = {{detail::count(state.dump())}, state.dump(), "U8"};
  return parts;
}

struct QuantizedExample {
  std::string config;
  RawTensors parts;
};

/// One matrix of 40 x 72 in each scheme. Its rows and its columns end in partial blocks.
std::vector<QuantizedExample> quantized_examples() {
  const std::string compressed =
      R"({"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": )";
  const RawTensor pairs = random_codes("U8", {40, 36});
  return {
      {R"({"quant_method": "fp8", "weight_block_size": [16, 32]})",
       {{"weight", random_codes("F8_E4M3", {40, 72}, 0, 126)}, {"weight_scale_inv", random_scales({3, 3})}}},
      {compressed + R"({"num_bits": 4, "group_size": 32, "symmetric": false}}}})",
       {{"weight_packed", random_codes("I32", {40, 9})},
        {"weight_scale", random_scales({40, 3})},
        {"weight_zero_point", random_codes("I32", {5, 3})}}},
      {compressed + R"({"num_bits": 4, "type": "float", "group_size": 32}}}})",
       {{"weight_packed", pairs}, {"weight_scale", random_codes("U8", {40, 3}, 120, 130)}}},
      {R"({"quant_method": "modelopt", "quant_algo": "NVFP4"})",
       {{"weight", pairs},
        {"weight_scale", random_codes("F8_E4M3", {40, 5}, 1, 126)},
        {"weight_scale_2", random_scales({1})}}},
      {R"({"quant_method": "awq", "group_size": 32})",
       {{"qweight", random_codes("I32", {72, 5})},
        {"qzeros", random_codes("I32", {3, 5})},
        {"scales", random_scales({3, 40})}}},
      {R"({"quant_method": "gptq", "group_size": 32})",
       {{"qweight", random_codes("I32", {9, 40})},
        {"qzeros", random_codes("I32", {3, 5})},
        {"scales", random_scales({3, 40})}}},
      {R"({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"})", nf4_parts(false)},
      {R"({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"})", nf4_parts(true)}};
}

/// Writes a model whose one quantized matrix is the example's, and returns that matrix.
Param write_quantized_folder(const TempDir& dir, const QuantizedExample& example) {
  Json config =
      small_config("llama", R"("hidden_size": 40, "intermediate_size": 72, "num_hidden_layers": 2)");
  RawTensors tensors = random_tensors(Architecture(config));
  const std::string module = quantized_module;
  tensors.erase(module + "weight");
  for (const auto& [leaf, part] : example.parts) tensors[module + leaf] = part;
  config["quantization_config"] = Json::parse(example.config);
  dir.write("config.json", config.dump());
  dir.write("model.safetensors", safetensors_of(tensors));
  return {module + "weight", {quantized_rows, quantized_cols}};
}

std::vector<float> values_from(const TensorSource& source, const Param& tensor, Index offset, Index size) {
  std::vector<float> values(static_cast<std::size_t>(size));
  source(tensor, offset, view_of(values));
  return values;
}

}  // namespace

TEST_CASE("every stretch of a quantized matrix has the values that reading all of it gives") {
  for (const QuantizedExample& example : quantized_examples()) {
    CAPTURE(example.config);
    const TempDir dir;
    const Param matrix = write_quantized_folder(dir, example);
    const TensorSource weights = ModelFolder(dir.path()).weights();
    const std::vector<float> whole = values_from(weights, matrix, 0, matrix.size());
    CHECK(std::ranges::count(whole, 0.0F) < matrix.size() / 4);
    for (Index offset = 1; offset < matrix.size(); offset += 211) {
      const Index size = std::min<Index>(700, matrix.size() - offset);
      CHECK(
          std::ranges::equal(values_from(weights, matrix, offset, size), view_of(whole).slice(offset, size)));
    }
  }
}

TEST_CASE("a quantized folder loads without being expanded, and its export keeps the bytes") {
  for (const QuantizedExample& example : quantized_examples()) {
    CAPTURE(example.config);
    const TempDir dir;
    const Param matrix = write_quantized_folder(dir, example);
    const ModelFolder folder(dir.path());
    const LanguageModel model = folder.model<CpuBackend>({.lora = Lora{.rank = 2, .targets = {"o_proj"}}});
    const ModelExport prepared(folder.architecture(), folder.export_options(model));

    CpuBackend backend({.threads = 1});
    HostArena<CpuBackend> arena(backend, 8 * MiB);
    std::vector<TileStorage> groups;
    for (const Layout& layout : model.layouts()) {
      for (const Layout::Group& group : layout.groups()) {
        const Index size = group.stored_size(DType::bf16);
        groups.push_back(TileStorage::allocate(arena, size, DType::bf16, 0, Rounding::stochastic));
        groups.back().frozen = group.kind.frozen;
      }
    }
    ParameterStore store(backend, model.layouts(), groups);
    const std::string adapter = "model.layers.0.self_attn.o_proj.lora_A.weight";
    store.fill(initial_weights(0), {}, 1, [](const Param& tensor) { return tensor.is_adapter; });
    const std::vector<float> adapter_values = store.read(adapter);
    folder.load(store, 2);

    const auto is_encoded = [](const Param& tensor) { return static_cast<bool>(tensor.group.encoding); };
    CHECK(std::ranges::count_if(store.tensors(), is_encoded) == 1);
    CHECK(store.read(matrix.name) == values_from(folder.weights(), matrix, 0, matrix.size()));
    CHECK(store.read(adapter) == adapter_values);

    const TempDir out;
    prepared.write(store, out.path() / "model");
    const ModelFolder exported(out.path() / "model");
    const bool loads_in_transformers = example.config.find("modelopt") == std::string::npos;
    CHECK(exported.architecture().quantization_config() ==
          (loads_in_transformers ? Json::parse(example.config) : Json()));
    if (loads_in_transformers)
      CHECK(values_from(exported.weights(), matrix, 0, matrix.size()) == store.read(matrix.name));
  }
}

}  // namespace megatrain::test
