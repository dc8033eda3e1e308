// What the families with experts share: Llama's model with some of its MLPs replaced, and the fused tensors
// in which transformers 5 keeps a layer's experts.
#pragma once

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
  keys.check(3 * number * c.layers <= most_experts_tensors, "num_hidden_layers",
             concat("so many layers cannot have ", number, " experts each"));
  const Init inner = Init::normal(c.init_deviation);
  return {.router = {c.width, {{names.module + ".gate", number}}, false, inner},
          .top_k = top_k,
          .prefix = names.module + ".experts.",
          .expert = {.up = {c.width, {{names.gate, mlp_width}, {names.up, mlp_width}}, false, inner},
                     .down = {mlp_width,
                              {{names.down, c.width}},
                              false,
                              Init::normal(output_deviation(c.init_deviation, c.layers))}}};
}

/// `is_sparse(layer)` says which layers get the experts.
template <class IsSparse>
Composition compose_mixture(const ConfigKeys& keys, const LlamaConfig& c, const Experts& experts,
                            IsSparse is_sparse) {
  Composition result{language_model(make_model(c)), c.positions};
  result.router_loss = keys["router_aux_loss_coef"] == 0 ? 0 : keys.positive("router_aux_loss_coef", 0.001);
  const Index number = experts.router.width();
  const Index inner = experts.expert.down.inputs;
  for (Index i = 0; i < c.layers; ++i) {
    if (!is_sparse(i)) continue;
    AnyBlock& block = view_of(std::get<1>(result.model.stacks).layers)[i];
    const DenseBlock dense = std::get<DenseBlock>(block.layer);
    const SparseBlock sparse{.before_mixer = dense.before_mixer,
                             .mixer = dense.mixer,
                             .after_mixer = dense.after_mixer,
                             .before_feed_forward = dense.before_feed_forward,
                             .feed_forward = experts,
                             .after_feed_forward = dense.after_feed_forward,
                             .long_context = dense.long_context};
    block = sparse;

    const std::string layer = concat("model.layers.", i, '.');
    const auto alias = [&](const std::string& name, const char* fused, std::vector<Index> shape,
                           Index offset) {
      if (name != module_of(fused))
        result.fused[layer + name + ".weight"] = {layer + fused, std::move(shape), offset};
    };
    alias(experts.router.outputs[0].name, "mlp.gate.weight", {number, c.width}, 0);
    for (Index e = 0; e < number; ++e) {
      const std::string own = experts.prefix + std::to_string(e) + '.';
      for (const Index half : {0, 1})
        alias(own + view_of(experts.expert.up.outputs)[half].name, "mlp.experts.gate_up_proj",
              {number, 2 * inner, c.width}, (2 * e + half) * inner * c.width);
      alias(own + experts.expert.down.outputs[0].name, "mlp.experts.down_proj", {number, c.width, inner},
            e * inner * c.width);
    }
  }
  return result;
}

}  // namespace megatrain::detail
