#include <cstddef>
#include <vector>

#include "megatrain/layers/gpt_block.hpp"
#include "megatrain/layers/llama_block.hpp"
#include "support/backend.hpp"
#include "support/layer_check.hpp"

namespace megatrain::test {
namespace {

/// No tile ends where a row does, and the last is short.
constexpr LongContext small_pieces{.threshold = 4, .tile_tokens = 5, .head_groups = 2};

/// The tiled block passes what every block must, and gives what the untiled one gives.
template <class L>
void check_tiled(const L& whole, const GradientCheckOptions& options) {
  L tiled = whole;
  tiled.long_context = small_pieces;
  REQUIRE(options.length > small_pieces.threshold);
  check_layer(tiled, options, 4);

  const auto backend = make_test_backend();
  const auto expected = LayerRun<float, L>(*backend, whole, options).results(0);
  const auto actual = LayerRun<float, L>(*backend, tiled, options).results(0);
  for (std::size_t result = 0; result < expected.size(); ++result) {
    CAPTURE(result);
    CHECK(relative_error(actual[result], expected[result]) < 1e-5);
  }
}

struct DryBlockRun {
  Index scratch = 0;
  detail::Work work{};
};

/// Both passes over one sequence, with fused attention.
DryBlockRun run_block_dry(const LlamaBlock& block, Index length, int level = 0) {
  const auto memory = detail::phantom_memory<Space::device>();
  const Layout layout(block.params());
  const std::vector<Token> starts{0, static_cast<Token>(length)};
  const Sequences sequences{1, length, memory.as<Token>().first(length), view_of(starts)};
  const Matrix<bf16> hidden{memory.as<bf16>().data, length, block.width};
  detail::DryStream dry({.fused_attention = true});
  DryBlockRun run;
  const auto pass = [&](bool filled) -> Pass<detail::DryStream, bf16> {
    return {dry,       Scratch(memory, &run.scratch), {Scratch(memory), level, filled},
            sequences, {layout, hidden.data},         hidden};
  };
  ForwardPass<detail::DryStream, bf16> forward{pass(false), hidden};
  block.forward(forward);
  BackwardPass<detail::DryStream, bf16> backward{
      pass(true), {layout, memory.as<float>().data}, hidden, hidden};
  block.backward(backward);
  run.work = dry.work();
  return run;
}

LlamaBlock qwen_7b_block(LongContext long_context = {}) {
  return {.width = 3584,
          .attention = {28, 4, 128},
          .mlp_width = 18944,
          .qkv_bias = true,
          .long_context = long_context};
}

TEST_CASE("a tiled Llama block has the results and gradients of a whole one") {
  LlamaBlock block{.width = 18, .attention = {3, 3, 6}, .mlp_width = 29, .rope = {.theta = 50}};
  GradientCheckOptions options{.width = 18};
  SUBCASE("a smaller last group of heads") {}
  SUBCASE("one key/value head, and a window") { block.attention = {3, 1, 6, 3}; }
  SUBCASE("grouped, normed and biased heads on packed samples") {
    block.attention = {6, 2, 10};
    block.qkv_bias = block.output_bias = block.mlp_bias = block.qk_norm = true;
    options.positions = positions_for({3, 4, 1, 6});
  }
  SUBCASE("in sizes for tensor cores") {
    block.width = options.width = 48;
    block.attention = {4, 2, 64};
    block.mlp_width = 40;
    block.qkv_bias = true;
    options.length = 16;
    options.positions = positions_for({16, 7, 9});
  }
  check_tiled(block, options);
}

TEST_CASE("a tiled GPT block has the results and gradients of a whole one") {
  SUBCASE("odd sizes, packed") {
    check_tiled(GptBlock{.width = 21, .heads = 3, .mlp_width = 37},
                {.width = 21, .positions = positions_for({3, 4, 1, 6})});
  }
  SUBCASE("sizes for tensor cores") {
    check_tiled(GptBlock{.width = 128, .heads = 2, .mlp_width = 64},
                {.width = 128, .sequences = 1, .length = 16});
  }
}

TEST_CASE("tiling starts above the threshold, and adds no arithmetic at any save level") {
  const LlamaBlock tiled = qwen_7b_block();
  const LlamaBlock whole = qwen_7b_block({.threshold = 1 << 30});
  CHECK(run_block_dry(tiled, 32768).work.launches == run_block_dry(whole, 32768).work.launches);
  CHECK(run_block_dry(tiled, 32769).work.launches > run_block_dry(whole, 32769).work.launches);
  for (int level = 0; level <= 4; ++level) {
    CAPTURE(level);
    const detail::Work actual = run_block_dry(tiled, 100'000, level).work;
    const detail::Work expected = run_block_dry(whole, 100'000, level).work;
    CHECK(actual.gemm_flops == expected.gemm_flops);
    CHECK(actual.attention_forward_flops == expected.attention_forward_flops);
    CHECK(actual.attention_backward_flops == expected.attention_backward_flops);
  }
}

TEST_CASE("half a million tokens need less than 19 GiB of scratch") {
  CHECK(run_block_dry(qwen_7b_block(), 524'288).scratch < 19 * GiB);
}

TEST_CASE("blocks refuse empty tiles and groups") {
  CHECK_THROWS_WITH_AS(Layout(qwen_7b_block({.tile_tokens = 0}).params()),
                       "long context: threshold 32768, tile 0 and head groups 8 must be positive",
                       InvalidArgument);
  const GptBlock block{.width = 8, .heads = 2, .mlp_width = 8, .long_context = {.head_groups = 0}};
  CHECK_THROWS_AS(Layout(block.params()), InvalidArgument);
}

}  // namespace
}  // namespace megatrain::test
