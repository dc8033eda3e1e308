// One safetensors file, or an index followed by its shards.
#pragma once

#include <cstring>

#include "fuzz/target.hpp"
#include "megatrain/io/models/model_weights.hpp"
#include "megatrain/io/safetensors_writer.hpp"

namespace megatrain::test::fuzz {

class SafetensorsTarget {
 public:
  TempDir dir{fast_folder()};

  static std::vector<std::string> seeds() {
    const std::vector<Param> few{{"a", {2, 3}}, {"b", {4}}};
    std::vector<Param> model = megatrain::tensors_of(architecture().model().layouts());
    model.push_back({"lm_head.weight", model.front().shape});
    std::vector<std::string> seeds;
    for (const auto& [tensors, type] :
         {std::pair{few, DType::fp32}, {few, DType::bf16}, {model, DType::bf16}}) {
      const TempDir out;
      write(out, tensors, type, GiB);
      seeds.push_back(read_file(out / detail::single_weights_name));
      seeds.push_back(without_length(seeds.back()));
    }
    const TempDir out;
    write(out, few, DType::fp32, 1);
    seeds.push_back(read_file(out / detail::weights_index_name));
    for (const char* shard : shards) seeds.back().append(next_file) += without_length(read_file(out / shard));
    return seeds;
  }

  static std::vector<std::string> words() {
    return json_words({"\"F16\"", "\"I64\"", "\"U8\"", "\"F8_E4M3\"", "\"__metadata__\"", "../", "/",
                       R"("z":{"dtype":"F32","shape":[0],"data_offsets":[0,0]},)", ".attn.bias",
                       std::string(next_file), std::string(end_of_header)});
  }

  void use(std::string_view input) {
    const auto parts = split(input, next_file, 3);
    std::vector<std::string> files;
    for (std::size_t i = parts.size() > 1 ? 1 : 0; i < parts.size(); ++i) {
      files.push_back(with_length(parts[i]));
      dir.write(i == 0 ? detail::single_weights_name : shards[i - 1], files.back());
    }
    if (parts.size() > 1) dir.write(detail::weights_index_name, parts[0]);

    const SafetensorsReader reader(detail::weights_file(dir.path()));
    Index total = 0;
    for (const StoredTensor& tensor : reader.tensors()) {
      promise(reader.find(tensor.name) == &tensor, "a tensor is found by its name");
      promise(tensor.size == Param{"", tensor.shape}.size(), "a tensor has the size of its shape");
      if (detail::is_readable_type(tensor.type)) check_values(reader, tensor, files);
      total += tensor.bytes;
    }
    promise(
        parts.size() > 1 || total + 8 + static_cast<Index>(header_length(files[0])) == std::ssize(files[0]),
        "the tensors cover the data");
    if (reader.tensors().size() > 8) detail::ModelWeights(dir.path(), architecture()).check_values();
  }

 private:
  static constexpr const char* shards[] = {"model-00001-of-00002.safetensors",
                                           "model-00002-of-00002.safetensors"};

  static Architecture architecture() {
    return Architecture(nlohmann::json::parse(R"({
      "model_type": "llama", "vocab_size": 3, "hidden_size": 2, "num_hidden_layers": 1,
      "num_attention_heads": 1, "intermediate_size": 1, "tie_word_embeddings": true})"));
  }

  static void write(const TempDir& out, const std::vector<Param>& tensors, DType type, Index shard_bytes) {
    const auto count_up = [](const Param& /*tensor*/, Index offset, HostView<float> values) {
      for (float& value : values) value = static_cast<float>(++offset);
    };
    SafetensorsWriter(tensors, type, shard_bytes).write(out.path(), count_up, 1);
  }

  /// The values are the bytes at the tensor's offset in one of the files.
  static void check_values(const SafetensorsReader& reader, const StoredTensor& tensor,
                           const std::vector<std::string>& files) {
    std::vector<float> values(static_cast<std::size_t>(tensor.size));
    try {
      reader.read(tensor.name, 0, view_of(values));
    } catch (const Error& error) {
      throw BrokenPromise(error.what());
    }
    if (tensor.type == "F16") return;
    std::string bytes;
    const std::size_t skipped = tensor.type == "BF16" ? 2 : 0;
    for (const float& value : values)
      bytes.append(reinterpret_cast<const char*>(&value) + skipped, 4 - skipped);
    const auto holds = [&](std::string_view file) {
      const std::uint64_t at = 8 + header_length(file) + static_cast<std::uint64_t>(tensor.offset);
      return at <= file.size() && file.substr(at).starts_with(bytes);
    };
    promise(std::ranges::any_of(files, holds), "a tensor's values are those in the file");
  }
};

}  // namespace megatrain::test::fuzz
