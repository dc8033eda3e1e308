// Lists the families that the library knows. docs/extending.md says how to add one.
#pragma once

#include <vector>

#include "megatrain/io/families/deepseek_v3.hpp"
#include "megatrain/io/families/deepseek_v32.hpp"
#include "megatrain/io/families/gemma3.hpp"
#include "megatrain/io/families/gemma4.hpp"
#include "megatrain/io/families/glm4_moe.hpp"
#include "megatrain/io/families/gpt2.hpp"
#include "megatrain/io/families/gpt_oss.hpp"
#include "megatrain/io/families/granite.hpp"
#include "megatrain/io/families/llama.hpp"
#include "megatrain/io/families/minimax_m2.hpp"
#include "megatrain/io/families/ministral3.hpp"
#include "megatrain/io/families/mistral4.hpp"
#include "megatrain/io/families/mixtral.hpp"
#include "megatrain/io/families/nemotron_h.hpp"
#include "megatrain/io/families/olmo.hpp"
#include "megatrain/io/families/phi3.hpp"
#include "megatrain/io/families/qwen3_5.hpp"
#include "megatrain/io/families/qwen3_moe.hpp"
#include "megatrain/io/families/qwen3_next.hpp"
#include "megatrain/io/families/qwen3_vl.hpp"
#include "megatrain/io/families/smollm3.hpp"
#include "megatrain/io/families/smolvlm.hpp"

namespace megatrain {

/// Append to a copy of this list to add a family of your own.
inline const std::vector<Family>& families() {
  static const std::vector<Family> all{
      detail::deepseek_v3_family(),
      detail::deepseek_v32_family(),
      detail::gemma3_family(),
      detail::gemma4_family("gemma4"),
      detail::gemma4_family("gemma4_unified"),
      detail::glm4_moe_family(),
      detail::glm4_moe_lite_family(),
      detail::glm_moe_dsa_family(),
      detail::gpt2_family(),
      detail::gpt_oss_family(),
      detail::granite_family(),
      detail::llama_family("llama", {"tiny", "llama3.1-8b", "llama3.1-70b"}),
      detail::llama_family("mistral", {}, "mistral3"),
      detail::llama_family("ministral"),
      detail::llama_family("qwen2",
                           {"qwen2.5-3b", "qwen2.5-7b", "qwen2.5-14b", "qwen2.5-32b", "qwen2.5-72b"}),
      detail::llama_family("qwen3", {"qwen3-8b", "qwen3-32b"}),
      detail::minimax_m2_family(),
      detail::ministral3_family(),
      detail::mistral4_family(),
      detail::mixtral_family(),
      detail::nemotron_h_family(),
      detail::olmo_family("olmo2"),
      detail::olmo_family("olmo3"),
      detail::phi3_family(),
      detail::qwen3_5_family(),
      detail::qwen3_5_moe_family(),
      detail::qwen3_moe_family(),
      detail::qwen3_next_family(),
      detail::qwen3_vl_family("qwen3_vl"),
      detail::qwen3_vl_family("qwen3_vl_moe"),
      detail::smollm3_family(),
      detail::smolvlm_family("idefics3"),
      detail::smolvlm_family("smolvlm"),
  };
  return all;
}

}  // namespace megatrain
