// A `ModelConfig` to config.json. It names no family, so it gets the one that has its shape.
#pragma once

#include <algorithm>
#include <string>
#include <variant>

#include "megatrain/io/models/config_reader.hpp"

namespace megatrain::detail {

/// `given` breaks the one tie.
inline std::string family_of(const LlamaConfig& c, const Json& given) {
  if (c.qk_norm) return "qwen3";
  if (c.qkv_bias && !c.output_bias) return "qwen2";
  const bool slides = widest_window(c) > 0;
  if (given == "ministral" || (slides && std::ranges::min(c.windows) == 0)) return "ministral";
  return given == "mistral" || slides ? "mistral" : "llama";
}

/// `root` is the config.json that the model came with, whose other keys stay, or null.
inline Json write_config(const ModelConfig& config, DType type, Json root = nullptr) {
  const auto* llama = std::get_if<LlamaConfig>(&config);
  if (root.is_null()) root = llama != nullptr ? blank_config() : blank_gpt_config();
  root.erase("_name_or_path");
  root["dtype"] = root["torch_dtype"] = type == DType::fp32 ? "float32" : "bfloat16";
  if (llama != nullptr) {
    write_llama(root, *llama, family_of(*llama, member(root, "model_type")));
  } else {
    write_gpt(root, std::get<GptConfig>(config));
  }
  return root;
}

}  // namespace megatrain::detail
