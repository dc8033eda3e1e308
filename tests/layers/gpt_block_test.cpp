#include "megatrain/layers/gpt_block.hpp"
#include "support/backend.hpp"
#include "support/layer_check.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("the GPT block has its gradients") {
  SUBCASE("odd sizes") { check_layer(GptBlock{.width = 21, .heads = 3, .mlp_width = 37}, {.width = 21}, 4); }
  SUBCASE("sizes for tensor cores") {
    check_layer(GptBlock{.width = 128, .heads = 2, .mlp_width = 64}, {.width = 128, .length = 16}, 4);
  }
  SUBCASE("packed samples") {
    check_layer(GptBlock{.width = 18, .heads = 2, .mlp_width = 19},
                {.width = 18, .positions = positions_for({3, 4, 1, 6})}, 4);
  }
}

TEST_CASE("the GPT block keeps packed samples apart") {
  check_packing(GptBlock{.width = 15, .heads = 3, .mlp_width = 22}, 15);
}

TEST_CASE("the GPT block refuses heads that do not divide the width") {
  CHECK_THROWS_WITH_AS(Layout(GptBlock{.width = 20, .heads = 3, .mlp_width = 8}.params()),
                       "GPT block: 3 heads do not divide the width 20", InvalidArgument);
  CHECK_THROWS_AS(Layout(GptBlock{.width = 20, .heads = 0, .mlp_width = 8}.params()), InvalidArgument);
}

}  // namespace
}  // namespace megatrain::test
