// What the families with experts share: Llama's model with some of its MLPs replaced, and the fused tensors
// in which transformers 5 keeps a layer's experts.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "megatrain/io/families/llama.hpp"

namespace megatrain::detail {

/// As the published folders name them, one by one.
struct ExpertNames {
  std::string module, gate, up, down;
};

inline Experts read_experts(const ConfigKeys& keys, const LlamaConfig& c, const ExpertNames& names,
                            Index mlp_width) {
  const Index number = keys.integer("num_local_experts", keys.integer("num_experts", 0, 4096), 4096);
  const Index top_k = keys.integer("num_experts_per_tok", 0);
  keys.check(top_k >= 1 && top_k <= number, "num_experts_per_tok", concat("there are ", number, " experts"));
  keys.check(number * c.layers <= most_experts, "num_hidden_layers",
             concat("with ", number, " experts each, that is more than the limit of ", most_experts,
                    " experts in all"));
  const Init inner = Init::normal(c.init_deviation);
  return {.router = {c.width, {{names.module + ".gate", number}}, false, inner},
          .top_k = top_k,
          .prefix = names.module + ".experts.",
          .expert = {.up = {c.width, {{names.gate, mlp_width}, {names.up, mlp_width}}, false, inner},
                     .down = {mlp_width,
                              {{names.down, c.width}},
                              false,
                              Init::normal(output_deviation(c.init_deviation, c.layers))}},
          .fused_prefix = "mlp.experts."};
}

/// Of one layer, without its prefix. An expert's matrices that transformers fuses lie one below the other.
inline std::map<std::string, TensorSlice> fused_slices(const Experts& experts) {
  const std::vector<Param> params = experts.params();
  const std::string& router = params.front().name;
  std::map<std::string, TensorSlice> slices{
      {router, {"mlp" + router.substr(router.find('.')), params.front().shape}}};
  std::map<std::string, Index> sizes;
  for (const Param& param : params) {
    if (param.fused.empty() || param.size() == 0) continue;
    slices[param.name] = {param.fused, param.shape, sizes[param.fused]};
    sizes[param.fused] += param.size();
  }
  for (auto& [name, slice] : slices) {
    if (name == router) continue;
    const Index row = slice.shape.size() == 2 ? slice.shape[1] : 1;
    slice.shape[0] = sizes[slice.name] / row / experts.router.width();
    slice.shape.insert(slice.shape.begin(), experts.router.width());
  }
  return slices;
}

/// In place of the MLP, in the layers that `is_sparse(layer)` picks.
template <class IsSparse>
Composition with_experts(const ConfigKeys& keys, Composition result, const Experts& experts,
                         IsSparse is_sparse) {
  result.router_loss = keys["router_aux_loss_coef"] == 0 ? 0 : keys.positive("router_aux_loss_coef", 0.001);
  if (keys.flag("output_router_logits", false)) result.fine_tuning_router_loss = result.router_loss;
  const std::map<std::string, TensorSlice> slices = fused_slices(experts);
  const auto blocks = view_of(blocks_of(result.model));
  for (Index i = 0; i < blocks.size; ++i) {
    if (!is_sparse(i)) continue;
    blocks[i].feed_forward = experts;
    const std::string layer = concat("model.layers.", i, '.');
    for (const auto& [name, slice] : slices)
      result.fused[layer + name] = {layer + slice.name, slice.shape, slice.offset};
  }
  return result;
}

/// Llama's model with experts.
template <class IsSparse>
Composition compose_mixture(const ConfigKeys& keys, const LlamaConfig& c, const Experts& experts,
                            IsSparse is_sparse) {
  return with_experts(keys, {language_model(make_model(c)), c.positions}, experts, is_sparse);
}

}  // namespace megatrain::detail
