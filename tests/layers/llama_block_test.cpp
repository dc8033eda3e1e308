#include "megatrain/layers/llama_block.hpp"
#include "megatrain/models/llama.hpp"
#include "support/backend.hpp"
#include "support/layer_check.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("the Llama block has its gradients") {
  LlamaBlock block{.width = 18, .attention = {3, 3, 6}, .mlp_width = 29, .rope = {.theta = 50}};
  GradientCheckOptions options{.width = 18};
  SUBCASE("plain") {}
  SUBCASE("grouped heads of their own size") { block.attention = {6, 2, 10}; }
  SUBCASE("biases") { block.qkv_bias = block.output_bias = block.mlp_bias = true; }
  SUBCASE("normed queries and keys") {
    block.attention = {4, 2, 14};
    block.qk_norm = true;
  }
  SUBCASE("a window") { block.attention.window = 3; }
  SUBCASE("packed samples") { options.positions = positions_for({3, 4, 1, 6}); }
  SUBCASE("more than one attention tile") {
    block.attention = {2, 1, 6};
    options.sequences = 1;
    options.length = 263;
  }
  SUBCASE("all at once, in sizes for tensor cores") {
    block.width = options.width = 48;
    block.attention = {4, 2, 64, 5};
    block.mlp_width = 40;
    block.qkv_bias = block.output_bias = block.mlp_bias = block.qk_norm = true;
    options.length = 16;
    options.positions = positions_for({16, 7, 9});
  }
  check_layer(block, options, 4);
}

TEST_CASE("the Llama block keeps packed samples apart") {
  check_packing(LlamaBlock{.width = 15, .attention = {4, 2, 6}, .mlp_width = 22, .qkv_bias = true}, 15);
}

TEST_CASE("a Llama refuses heads that do not divide the width, unless they have their own size") {
  LlamaConfig config{.vocabulary = 11, .width = 20, .layers = 1, .heads = 3, .mlp_width = 8};
  CHECK_THROWS_WITH_AS(make_model(config), "3 heads do not divide the width 20", InvalidArgument);
  config.head_size = 4;
  CHECK(make_model(config).parameters() == 2 * 11 * 20 + 3 * 20 + 4 * 12 * 20 + 3 * 8 * 20);
  config.kv_heads = 2;
  CHECK_THROWS_WITH_AS(static_cast<void>(make_model(config).layouts()),
                       "attention: 2 key/value heads do not divide 3 heads", InvalidArgument);
}

}  // namespace
}  // namespace megatrain::test
