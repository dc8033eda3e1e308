// The open block: norms in every place, frozen parameters and adapters.
#include <cstddef>
#include <vector>

#include "megatrain/layers/gpt_block.hpp"
#include "megatrain/layers/llama_block.hpp"
#include "megatrain/layers/one_of.hpp"
#include "support/backend.hpp"
#include "support/layer_check.hpp"

namespace megatrain::test {
namespace {

DenseBlock biased_block(Index width = 18) {
  return LlamaBlock{.width = width,
                    .attention = {4, 2, 6},
                    .mlp_width = 21,
                    .qkv_bias = true,
                    .output_bias = true,
                    .mlp_bias = true,
                    .qk_norm = true}
      .block();
}

detail::Work backward_work(const DenseBlock& block, const Tuning& tuning) {
  const auto memory = detail::phantom_memory<Space::device>();
  const Layout layout = tune({Layout(block.params())}, tuning)[0];
  const std::vector<Token> starts{0, 8};
  const Matrix<bf16> hidden{memory.as<bf16>().data, 8, 18};
  detail::DryStream dry({.fused_attention = true});
  BackwardPass<detail::DryStream, bf16> pass{{dry,
                                              Scratch(memory),
                                              {Scratch(memory), 4, true},
                                              {1, 8, memory.as<Token>().first(8), view_of(starts)},
                                              {layout, hidden.data},
                                              hidden},
                                             Tile<float>(layout, memory.as<float>().data).without_frozen(),
                                             hidden,
                                             hidden};
  block.backward(pass);
  return dry.work();
}

TEST_CASE("a block has the right gradients with its norms in any place") {
  DenseBlock block = biased_block();
  const Norm offset{NormKind::rms, 1e-6F, 1};
  block.after_mixer = {"after_mixer", 18, offset};
  block.after_feed_forward = {"after_mlp", 18, offset};
  block.feed_forward.activation = Activation::geglu;
  block.mixer.shape.score_scale = 0.3F;
  SUBCASE("before and after") {}
  SUBCASE("only after") { block.before_mixer = block.before_feed_forward = {}; }
  SUBCASE("in pieces") { block.long_context = {.threshold = 4, .tile_tokens = 5, .head_groups = 2}; }
  check_layer(block, {.width = 18}, 4);
}

TEST_CASE("a block has the right gradients with the rarer settings of its parts") {
  for (const bool in_pieces : {false, true}) {
    DenseBlock gated = biased_block();
    if (in_pieces) gated.long_context = {.threshold = 4, .tile_tokens = 5, .head_groups = 2};
    DenseBlock shared = gated;
    gated.mixer.gated = true;
    gated.mixer.qkv.outputs[0].width *= 2;
    gated.mixer.rope->share = 0.7;
    gated.mixer.query_growth = {0.5F, 3};
    gated.after_mixer.scale = gated.after_feed_forward.scale = 0.6F;
    check_layer(gated, {.width = 18}, 4);

    shared.mixer.keys_as_values = true;
    shared.mixer.qkv.outputs.pop_back();
    shared.mixer.v_norm = {.width = 6, .norm = {NormKind::rms, 0.1F, 1}};
    shared.mixer.q_norm.width = in_pieces ? 24 : 6;
    shared.output_scale = "scalar";
    check_layer(shared, {.width = 18, .tuning = {.unfreeze = {"*"}}}, 4);
  }
}

TEST_CASE("a block has the right gradients with adapters and frozen parameters") {
  DenseBlock block = biased_block();
  GradientCheckOptions options{.width = 18, .tuning = {.lora = Lora{3, 1}}};
  SUBCASE("adapters everywhere") {}
  SUBCASE("in pieces") { block.long_context = {.threshold = 4, .tile_tokens = 5, .head_groups = 2}; }
  SUBCASE("on transposed weights, in pieces") {
    block = GptBlock{.width = 18, .heads = 3, .mlp_width = 25, .long_context = {4, 5, 2}}.block();
  }
  SUBCASE("on some of the joined weights, beside a trained one and a frozen adapter") {
    options.tuning = {.lora = Lora{2, 1, {"q_proj", "v_proj", "up_proj"}},
                      .freeze = {"*v_proj.lora_A*"},
                      .unfreeze = {"*k_proj.weight", "*q_norm*"}};
  }
  SUBCASE("with several ranks and scales in one product") {
    options.tuning.lora->ranks = {{"q_proj", 1}, {"v_proj", 4}, {"gate_proj", 2}};
    options.tuning.lora->alphas = {{"k_proj", 2}};
  }
  SUBCASE("frozen weights with trained biases") { options.tuning = {.freeze = {"*.weight", "*v_proj.bias"}}; }
  check_layer(block, options, 4);
}

TEST_CASE("adapters act as their merged weights do") {
  const auto backend = make_test_backend();
  const DenseBlock block = biased_block();
  LayerRun<float, DenseBlock> adapted(*backend, block, {.width = 18, .tuning = {.lora = Lora{3, 2}}});
  LayerRun<float, DenseBlock> merged(*backend, block, {.width = 18});
  const Layout& layout = adapted.runner.layout();
  const auto value = [&](std::size_t param, Index i) {
    return view_of(adapted.values.tile)[layout.offset(param) + i];
  };
  for (std::size_t param = 0; param < merged.runner.layout().params().size(); ++param) {
    const Param& weight = layout.params()[param];
    for (Index i = 0; i < weight.size(); ++i) {
      float sum = value(param, i);
      const Index cols = weight.shape.back();
      for (Index k = 0; weight.projection && k < 3; ++k)
        sum += 2.0F / 3 * value(weight.projection->adapter->b, i / cols * 3 + k) *
               value(weight.projection->adapter->a, k * cols + i % cols);
      view_of(merged.values.tile)[merged.runner.layout().offset(param) + i] = sum;
    }
  }
  CHECK(relative_error(adapted.runner.forward(adapted.values), merged.runner.forward(merged.values)) < 1e-5);
}

TEST_CASE("a frozen weight costs no product for its gradient") {
  CHECK(2 * backward_work(biased_block(), {.freeze = {"*"}}).gemm_flops ==
        backward_work(biased_block(), {}).gemm_flops);
}

TEST_CASE("OneOf is the layer that it holds") {
  const GptBlock gpt{.width = 18, .heads = 3, .mlp_width = 25};
  using Either = OneOf<DenseBlock, GptBlock>;
  CHECK(Either(gpt).params().size() == gpt.params().size());
  CHECK(Either(biased_block()).params().size() == biased_block().params().size());
  const auto backend = make_test_backend();
  CHECK(LayerRun<float, Either>(*backend, gpt, {.width = 18}).results(0) ==
        LayerRun<float, GptBlock>(*backend, gpt, {.width = 18}).results(0));
}

}  // namespace
}  // namespace megatrain::test
