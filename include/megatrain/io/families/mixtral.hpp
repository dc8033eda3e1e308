// Mixtral: Mistral, with experts in place of every MLP.
//
//   h       = RMSNorm(x)
//   w       = the top_k largest of softmax(gate(h)), divided by their sum
//   x       = x + sum over those experts e of w[e] w2[e](SiLU(w1[e](h)) * w3[e](h))
#pragma once

#include "megatrain/io/families/mixture_keys.hpp"

namespace megatrain::detail {

inline Composition compose_mixtral(const ConfigKeys& given) {
  given.check(!is_set(given["router_jitter_noise"]), "router_jitter_noise", "only 0 is implemented");
  const ConfigKeys keys = given
                              .with_defaults({{"rms_norm_eps", 1e-5},
                                              {"sliding_window", nullptr},
                                              {"num_experts", 8},
                                              {"num_experts_per_tok", 2},
                                              {"rope_theta", 1e6}})
                              .with_changes({{"layer_types", nullptr}});
  const LlamaConfig config = read_llama(keys, "mistral");
  return compose_mixture(keys, config,
                         read_experts(keys, config, {"block_sparse_moe", "w1", "w3", "w2"}, config.mlp_width),
                         [](Index) { return true; });
}

inline Family mixtral_family() {
  return {.model_type = "mixtral", .compose = compose_mixtral, .has_experts = true};
}

}  // namespace megatrain::detail
