// SmolVLM and Idefics3, which differ only in their names. Their text model is Llama, and towers/siglip.hpp
// has the formula of their tower.
#pragma once

#include <string>

#include "megatrain/io/families/llama.hpp"
#include "megatrain/io/families/towers/siglip.hpp"

namespace megatrain::detail {

/// Llama, as the text model of the folders of `wrapper_type`.
inline Family smolvlm_family(const std::string& wrapper_type) {
  Family family = llama_family("llama", {}, wrapper_type);
  family.wrapper_ties = false;
  family.add_tower = add_smolvlm_tower;
  family.text_module = "text_model";
  return family;
}

}  // namespace megatrain::detail
