// Model folders for tests, written without the library's writer.
#pragma once

#include <doctest/doctest.h>

#include <map>

#include "megatrain/cpu/backend.hpp"
#include "megatrain/io/models/model_folder.hpp"
#include "megatrain/memory/host_arena.hpp"
#include "support/numbers.hpp"
#include "support/temp_dir.hpp"

namespace megatrain::test {

namespace fs = std::filesystem;
using detail::Json;
using doctest::Contains;

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

inline std::string raw_safetensors(const std::string& header, const std::string& data = "") {
  return bytes_of(std::vector<std::uint64_t>{header.size()}) + header + data;
}

struct RawTensor {
  std::vector<Index> shape;
  std::string data;
  std::string type = "F32";
};
using RawTensors = std::map<std::string, RawTensor>;

inline std::string safetensors_of(const RawTensors& tensors) {
  Json header = Json::object();
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header[name] = {{"dtype", tensor.type},
                    {"shape", tensor.shape},
                    {"data_offsets", {data.size(), data.size() + tensor.data.size()}}};
    data += tensor.data;
  }
  return raw_safetensors(header.dump(), data);
}

inline RawTensors random_tensors(const Architecture& architecture) {
  RawTensors tensors;
  for (const Param& tensor : megatrain::tensors_of(architecture.model().layouts())) {
    std::string data = bytes_of(random_values(tensor.size(), tensors.size()));
    tensors[tensor.name] = {tensor.shape, std::move(data)};
  }
  return tensors;
}

/// A small model's config.json, with `changes` (a JSON object's content) applied.
inline Json small_config(const std::string& family, const std::string& changes = "") {
  Json config = Json::parse(
      family == "gpt2" ? R"({"vocab_size": 11, "n_positions": 9, "n_embd": 12, "n_layer": 2, "n_head": 3})"
                       : R"({"vocab_size": 11, "hidden_size": 24, "num_hidden_layers": 3,
      "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 13, "max_position_embeddings": 64})");
  config["model_type"] = family;
  config.update(Json::parse('{' + changes + '}'));
  return config;
}

/// A parameter store with its memory.
class HostModel {
 public:
  explicit HostModel(const Architecture& architecture, DType type = DType::bf16)
      : arena_(backend_, 64 * MiB), store_(make(architecture, type)) {}

  ParameterStore& store() { return store_; }

  RawTensors tensors() {
    RawTensors result;
    for (const Param& tensor : store_.tensors())
      result[tensor.name] = {tensor.shape, bytes_of(store_.read(tensor.name))};
    return result;
  }

 private:
  ParameterStore make(const Architecture& architecture, DType type) {
    const auto layouts = architecture.model().layouts();
    std::vector<TileStorage> tiles;
    for (const Layout& layout : layouts) {
      for (const Layout::Group& group : layout.groups())
        tiles.push_back(TileStorage::allocate(arena_, group.size, type, 0));
    }
    return {backend_, layouts, tiles};
  }

  CpuBackend backend_{{.threads = 1}};
  HostArena<CpuBackend> arena_;
  ParameterStore store_;
};

/// A tuned model's store, in which element i of the n-th tensor is a multiple of 1/64 that bf16 holds.
class TunedStore {
 public:
  TunedStore(const Architecture& architecture, const Tuning& tuning, float shift = 0)
      : store_(make(tune(architecture.model().layouts(), tuning))) {
    store_.fill(
        [&](const Param& tensor, Index offset, HostView<float> values) {
          for (Index i = 0; i < values.size; ++i)
            values[i] = static_cast<float>(Random(0).fork(tensor.name).below(offset + i, 64) - 32) / 64 +
                        (tensor.group.frozen ? 0 : shift);
        },
        1);
  }

  ParameterStore& operator*() { return store_; }
  ParameterStore* operator->() { return &store_; }

 private:
  ParameterStore make(const std::vector<Layout>& layouts) {
    std::vector<TileStorage> groups;
    for (const Layout& layout : layouts) {
      for (const Layout::Group& group : layout.groups()) {
        const bool frozen = group.kind.frozen;
        groups.push_back(TileStorage::allocate(arena_, group.size, DType::bf16, frozen ? 0 : 1,
                                               frozen ? Rounding::stochastic : Rounding::none));
        groups.back().frozen = frozen;
      }
    }
    return {backend_, layouts, groups};
  }

  CpuBackend backend_{{.threads = 1}};
  HostArena<CpuBackend> arena_{backend_, MiB};
  ParameterStore store_;
};

inline bool operator==(const RawTensor& a, const RawTensor& b) {
  return a.shape == b.shape && a.data == b.data && a.type == b.type;
}

inline RawTensors load_tensors(const fs::path& path, DType type = DType::bf16) {
  const ModelFolder folder(path);
  folder.check_weights();
  HostModel model(folder.architecture(), type);
  folder.load(model.store(), 2);
  return model.tensors();
}

}  // namespace megatrain::test
