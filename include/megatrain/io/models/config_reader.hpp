// config.json to a `ModelConfig`, for the families that one can describe.
#pragma once

#include <optional>
#include <string>

#include "megatrain/io/models/architecture.hpp"

namespace megatrain {

/// Empty for a family that is neither GPT-2 nor of Llama's kind.
inline std::optional<ModelConfig> model_config(const Architecture& architecture) {
  const nlohmann::json text = architecture.text_config();
  const ConfigKeys keys(text, "config.json: ");
  const Family& family = architecture.family();
  if (family.model_type == "gpt2") return detail::read_gpt(keys);
  if (family.respell == &detail::respell_llama) return detail::read_llama(keys, family.model_type);
  return std::nullopt;
}

}  // namespace megatrain
