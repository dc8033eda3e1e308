// All quantizations that folders are read in. A new one is a file beside this, with an entry in `schemes` for
// its tensors, and an entry in `quantization_methods` if config.json has a new name for it. This header needs
// nlohmann/json.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "megatrain/io/quantized/awq.hpp"
#include "megatrain/io/quantized/compressed_tensors.hpp"
#include "megatrain/io/quantized/fp8.hpp"
#include "megatrain/io/quantized/gptq.hpp"
#include "megatrain/io/quantized/int4.hpp"
#include "megatrain/io/quantized/mxfp4.hpp"
#include "megatrain/io/quantized/nf4.hpp"
#include "megatrain/io/quantized/nvfp4.hpp"

namespace megatrain::detail {

/// Returns nothing unless the components are this scheme's. Throws if they are, but one is missing or
/// misshapen.
using Scheme = std::optional<QuantizedWeight> (*)(WeightComponents& components);

/// The first scheme that knows a weight reads it. So each weight of a folder may have another.
inline constexpr std::array<Scheme, 7> schemes{find_nf4,         find_fp8,   find_awq,  find_gptq,
                                               find_packed_int4, find_mxfp4, find_nvfp4};

/// What a plain folder would call the weight whose codes may be in this tensor. It is empty for a tensor
/// that holds no codes in any scheme.
inline std::string weight_with_codes_in(const std::string& tensor) {
  if (tensor.ends_with(".qweight")) return module_of(tensor) + ".weight";
  std::string_view weight = tensor;
  for (const std::string_view suffix : {"_packed", "_blocks"}) {
    if (weight.ends_with(suffix)) weight.remove_suffix(suffix.size());
  }
  return weight.ends_with(".weight") || weight.ends_with("_proj") ? std::string(weight) : "";
}

/// Whether a tensor says how an inference engine rounds activations, or the keys and values of its cache.
inline bool is_activation_scale(std::string_view tensor) {
  for (const std::string_view ending :
       {".input_scale", ".input_global_scale", ".input_zero_point", ".input_scale_ub", "activation_scale",
        ".output_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".k_zero_point", ".v_zero_point"}) {
    if (tensor.ends_with(ending)) return true;
  }
  return false;
}

struct QuantizationMethod {
  const char* name;  ///< Its `quant_method`.
  /// Refuses settings that are not implemented.
  Quantization (*read_config)(const ConfigKeys& keys);
};

inline constexpr std::array<QuantizationMethod, 9> quantization_methods{{
    {"awq", read_awq_config},
    {"bitsandbytes", read_bitsandbytes_config},
    {"compressed-tensors", read_compressed_tensors_config},
    {"fbgemm_fp8", read_fp8_config},
    {"fp8", read_fp8_config},
    {"gptq", read_gptq_config},
    {"modelopt", read_modelopt_config},
    {"mxfp4", read_mxfp4_config},
    {"mxfp8", read_fp8_config},
}};

/// Reads a `quantization_config`, which is null for a plain model. `where` starts every message.
inline Quantization read_quantization(const Json& config, const std::string& where) {
  if (!is_set(config)) return {};
  const ConfigKeys keys(config, where);
  // Older versions of ModelOpt name no method.
  const std::string name = keys.text("quant_method", keys.has("quant_algo") ? "modelopt" : "");
  std::string known;
  for (const QuantizationMethod& method : quantization_methods) {
    known += concat(known.empty() ? "" : ", ", method.name);
    if (name != method.name) continue;
    Quantization result = method.read_config(keys);
    result.method = name;
    return result;
  }
  keys.check(false, "quant_method", "the supported ones are " + known + "; or use the unquantized model");
  return {};
}

}  // namespace megatrain::detail
