// Blocks that choose their parts at run time, and blocks with one branch.
#include <variant>

#include "megatrain/models/language_model.hpp"
#include "support/backend.hpp"
#include "support/layer_check.hpp"

namespace megatrain::test {
namespace {

constexpr Index variant_width = 18;
constexpr LongContext short_runs{.threshold = 4, .tile_tokens = 5, .head_groups = 2};

DenseBlock two_branches() {
  return LlamaBlock{.width = variant_width, .attention = {4, 2, 6}, .mlp_width = 21, .mlp_bias = true}
      .block();
}

AnyBlock mixer_alone(AnyBlock block) {
  block.feed_forward = NoPart{};
  block.before_feed_forward = {};
  return block;
}

AnyBlock feed_forward_alone(AnyBlock block) {
  block.mixer = NoPart{};
  block.before_mixer = {};
  return block;
}

TEST_CASE("a block of variants is the block of the parts that it holds") {
  const DenseBlock dense = two_branches();
  const auto backend = make_test_backend();
  LayerRun<float, AnyBlock> chosen(*backend, dense, {.width = variant_width});
  LayerRun<float, DenseBlock> fixed(*backend, dense, {.width = variant_width});
  CHECK(chosen.runner.highest_save_level() == fixed.runner.highest_save_level());
  CHECK(chosen.results(0) == fixed.results(0));
}

TEST_CASE("a block without a feed-forward part has the right gradients at every save level") {
  AnyBlock block = mixer_alone(two_branches());
  int save_levels = 2;
  SUBCASE("plain") {}
  SUBCASE("in runs of tokens, with a scale behind it") {
    block.long_context = short_runs;
    block.output_scale = "scalar";
  }
  SUBCASE("in runs of tokens, with a norm behind the mixer") {
    block.long_context = short_runs;
    block.after_mixer = {"after_mixer", variant_width};
    save_levels = 3;
  }
  check_layer(block, {.width = variant_width}, save_levels);
}

TEST_CASE("a block without a mixer has the right gradients at every save level") {
  AnyBlock block = feed_forward_alone(two_branches());
  SUBCASE("plain") {}
  SUBCASE("in runs of tokens, with a norm and a scale behind it") {
    block.long_context = short_runs;
    block.after_feed_forward = {"after_mlp", variant_width};
    block.output_scale = "scalar";
  }
  check_layer(block, {.width = variant_width}, 4);
}

TEST_CASE("two blocks with one branch each give the output of the block with both") {
  const auto backend = make_test_backend();
  const AnyBlock both = two_branches();
  // Each parameter's values depend on its name alone, so the three blocks have the same weights.
  LayerRun<float, AnyBlock> whole(*backend, both, {.width = variant_width});
  LayerRun<float, AnyBlock> first(*backend, mixer_alone(both), {.width = variant_width});
  LayerRun<float, AnyBlock> second(*backend, feed_forward_alone(both), {.width = variant_width});
  second.values.input = first.runner.forward(first.values);
  CHECK(second.runner.forward(second.values) == whole.runner.forward(whole.values));
}

TEST_CASE("a block refuses norms round a part that it does not have") {
  using doctest::Contains;
  AnyBlock block = two_branches();
  block.mixer = NoPart{};
  CHECK_THROWS_WITH_AS(static_cast<void>(block.params()), Contains("before_mixer"), InvalidArgument);
  block = mixer_alone(two_branches());
  block.after_feed_forward.scale = 0.5F;
  CHECK_THROWS_WITH_AS(static_cast<void>(block.params()), Contains("after_feed_forward"), InvalidArgument);
  CHECK_THROWS_WITH_AS(static_cast<void>(AnyBlock{}.params()), Contains("needs a mixer or"), InvalidArgument);
}

}  // namespace
}  // namespace megatrain::test
