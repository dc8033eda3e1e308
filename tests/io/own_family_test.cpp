// A family outside the library, written with public names alone.
#include <cstddef>
#include <string>
#include <variant>
#include <vector>

#include "model_files.hpp"

namespace megatrain::test {
namespace {

/// Each layer has one branch: attention, or experts.
Composition compose_alternating(const ConfigKeys& keys) {
  refuse_set(keys, {"sliding_window"});
  LlamaConfig config = read_decoder(keys);
  config.rope = read_rope(keys, config.positions);
  const std::vector<bool> is_sparse = read_layer_types(keys, config.layers, "experts", 2);
  const Experts experts = read_experts(keys, config, {"mlp", "gate_proj", "up_proj", "down_proj"}, 5);
  Composition result =
      with_experts(keys, compose_decoder(config, [](DenseBlock& /*block*/, Index /*layer*/) {}), experts,
                   [&](Index layer) { return is_sparse[static_cast<std::size_t>(layer)]; });
  for (AnyBlock& block : blocks_of(result.model)) {
    if (std::holds_alternative<Experts>(block.feed_forward)) {
      block.mixer = NoPart{};
      block.before_mixer = {};
    } else {
      block.feed_forward = NoPart{};
      block.before_feed_forward = {};
    }
  }
  return result;
}

TEST_CASE("a family of the user's own may have layers with one branch") {
  std::vector<Family> known = families();
  known.push_back({.model_type = "alternating", .compose = compose_alternating, .has_experts = true});
  const Json config = small_config("alternating", R"("num_experts": 3, "num_experts_per_tok": 2)");
  const Architecture architecture(config, "config.json", known);

  std::vector<std::string> second_layer;
  for (const Param& tensor : megatrain::tensors_of({architecture.model().layouts().at(2)}))
    second_layer.push_back(tensor.name.substr(std::string("model.layers.1.").size()));
  CHECK(second_layer == std::vector<std::string>{"input_layernorm.weight", "self_attn.q_proj.weight",
                                                 "self_attn.k_proj.weight", "self_attn.v_proj.weight",
                                                 "self_attn.o_proj.weight"});
  // The first layer has its norm, a router, and three experts of three matrices.
  CHECK(architecture.model().layouts().at(1).parameters() == 24 + 3 * 24 + 3 * 3 * 5 * 24);
  CHECK(architecture.settings().at("layer_types") ==
        R"("full_attention" in layers 1; "none" in layers 0, 2)");
  CHECK_THROWS_WITH(static_cast<void>(architecture.with({{"sliding_window", 4}})),
                    Contains("alternating has no such setting"));
}

}  // namespace
}  // namespace megatrain::test
