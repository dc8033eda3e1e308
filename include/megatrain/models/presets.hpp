// Built-in shapes of GPT-2's kind and of Llama's, to be trained from random weights. They need no JSON.
// `preset_architecture` in io/models/architecture.hpp gives the presets of all families.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/models/gpt.hpp"
#include "megatrain/models/llama.hpp"

namespace megatrain {
namespace detail {

inline LlamaConfig qwen25(Index width, Index layers, Index heads, Index kv_heads, Index mlp_width) {
  const bool small = width <= 2048;
  return {.vocabulary = small ? 151936 : 152064,
          .width = width,
          .layers = layers,
          .heads = heads,
          .kv_heads = kv_heads,
          .mlp_width = mlp_width,
          .positions = small ? 32768 : 131072,
          .rope = {.theta = 1e6},
          .norm_epsilon = width <= 3584 ? 1e-6F : 1e-5F,
          .tied = small,
          .qkv_bias = true};
}

inline LlamaConfig llama31(Index width, Index layers, Index heads, Index mlp_width) {
  return {.vocabulary = 128256,
          .width = width,
          .layers = layers,
          .heads = heads,
          .kv_heads = 8,
          .mlp_width = mlp_width,
          .positions = 131072,
          .rope = {.theta = 5e5,
                   .scaling = RopeScaling::llama3,
                   .factor = 8,
                   .original_length = 8192,
                   .slow_turns = 1,
                   .fast_turns = 4}};
}

inline LlamaConfig qwen3(Index width, Index layers, Index heads, Index mlp_width) {
  return {.vocabulary = 151936,
          .width = width,
          .layers = layers,
          .heads = heads,
          .kv_heads = 8,
          .head_size = 128,
          .mlp_width = mlp_width,
          .positions = 40960,
          .rope = {.theta = 1e6},
          .norm_epsilon = 1e-6F,
          .qk_norm = true};
}

template <class Config>
using NamedConfigs = std::vector<std::pair<std::string, Config>>;

inline NamedConfigs<GptConfig> gpt_presets() {
  return {{"gpt2", GptConfig{}},
          {"gpt-120b", GptConfig{.positions = 2048, .width = 12288, .layers = 66, .heads = 96}}};
}

inline NamedConfigs<LlamaConfig> llama_presets() {
  return {
      {"tiny",
       LlamaConfig{.vocabulary = 256, .width = 128, .layers = 4, .heads = 4, .mlp_width = 384, .tied = true}},
      {"qwen2.5-3b", qwen25(2048, 36, 16, 2, 11008)},
      {"qwen2.5-7b", qwen25(3584, 28, 28, 4, 18944)},
      {"qwen2.5-14b", qwen25(5120, 48, 40, 8, 13824)},
      {"qwen2.5-32b", qwen25(5120, 64, 40, 8, 27648)},
      {"qwen2.5-72b", qwen25(8192, 80, 64, 8, 29568)},
      {"llama3.1-8b", llama31(4096, 32, 32, 14336)},
      {"llama3.1-70b", llama31(8192, 80, 64, 28672)},
      {"qwen3-8b", qwen3(4096, 36, 32, 12288)},
      {"qwen3-32b", qwen3(5120, 64, 64, 25600)},
  };
}

template <class Config>
Config find_preset(const NamedConfigs<Config>& presets, std::string_view name, const char* kind) {
  std::string known;
  for (const auto& [candidate, config] : presets) {
    if (candidate == name) return config;
    known += (known.empty() ? "" : ", ") + candidate;
  }
  throw InvalidArgument(concat("there is no ", kind, " preset '", name, "'; choose one of ", known));
}

}  // namespace detail

/// The shape of "gpt2" or "gpt-120b".
inline GptConfig gpt_preset(std::string_view name) {
  return detail::find_preset(detail::gpt_presets(), name, "GPT");
}

/// The shape of a preset that has Llama's block, such as "tiny" or "qwen2.5-7b".
inline LlamaConfig llama_preset(std::string_view name) {
  return detail::find_preset(detail::llama_presets(), name, "Llama");
}

/// The names that those two functions take: "tiny", then GPT's, then the others.
inline std::vector<std::string> preset_names() {
  std::vector<std::string> names{"tiny"};
  for (const auto& preset : detail::gpt_presets()) names.push_back(preset.first);
  for (const auto& preset : detail::llama_presets()) {
    if (preset.first != "tiny") names.push_back(preset.first);
  }
  return names;
}

}  // namespace megatrain
