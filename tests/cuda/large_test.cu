// Sizes beyond 2^31 elements and 4 GiB, and sequences beyond 32,768 tokens. These need 5 GiB of GPU memory.
#include <doctest/doctest.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "megatrain/layers/llama_block.hpp"
#include "megatrain/ops/cross_entropy.hpp"
#include "megatrain/ops/gelu.hpp"
#include "support/device.hpp"
#include "support/layer_check.hpp"

namespace megatrain::test {
namespace {

constexpr Index large_rows = 14'200;
constexpr Index large_cols = 152'064;
static_assert(large_rows * large_cols > Index{1} << 31U);

struct MarkBytes {
  DeviceView<std::uint8_t> bytes;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const { bytes[i] += static_cast<std::uint8_t>(i % 251); }
};

TEST_SUITE("large on the GPU") {
  TEST_CASE("for_each, copies and zeroing reach beyond 2^32") {
    constexpr Index size = 4 * GiB + 1000;
    Device device(size + MiB);
    const auto bytes = device.arena.allocate<std::uint8_t>("bytes", size);
    device.stream.for_each(size, MarkBytes{bytes});
    for (const Index first : {Index{0}, 2 * GiB - 500, 4 * GiB - 500, size - 1000}) {
      std::vector<std::uint8_t> expected;
      for (Index i = first; i < first + 1000; ++i) expected.push_back(static_cast<std::uint8_t>(i % 251));
      CHECK(device.download(bytes.slice(first, 1000)) == expected);
    }
    zero(device.stream, bytes);
    CHECK(device.download(bytes.slice(size - 1000, 1000)) == std::vector<std::uint8_t>(1000));
  }

  TEST_CASE("the last of 14,200 rows of Qwen's logits come out as they do alone") {
    Device device(4 * GiB + 256 * MiB);
    const auto x = device.random<bf16>(large_rows, 16, 1);
    const auto weight = device.random<bf16>(large_cols, 16, 2, 0.25F);
    const auto targets = device.vector(random_tokens(large_rows, large_cols, 3));
    const auto last_rows = [](auto m) { return m.slice_rows(m.rows - 4, 4); };

    struct Stages {
      std::vector<float> product, activated, losses, gradient, column_sums;
    };
    const auto run = [&](Index rows) {
      const auto logits = device.zeros<bf16>(rows, large_cols);
      const auto losses = device.unset(rows, 1);
      const auto inputs = x.slice_rows(large_rows - rows, rows);
      Stages stages;
      device.stream.gemm({.out = logits, .a = inputs, .b = transposed(weight)});
      stages.product = device.download(last_rows(logits));
      gelu(device.stream, logits, logits);
      stages.activated = device.download(last_rows(logits));
      cross_entropy(device.stream, losses.flat(), logits, targets.slice(large_rows - rows, rows), 1);
      stages.losses = device.download(last_rows(losses));
      stages.gradient = device.download(last_rows(logits));

      // As a factor, with the sum running over all rows, of which only the last weigh anything.
      const auto weights = device.zeros<bf16>(rows, 8);
      device.upload(last_rows(weights), std::vector<float>(4 * 8, 1));
      const auto sums = device.unset(large_cols, 8);
      device.stream.gemm({.out = sums, .a = transposed(logits), .b = weights});
      stages.column_sums = device.download(sums);
      return stages;
    };
    const Stages alone = run(4);
    const Stages large = run(large_rows);
    CHECK(alone.losses.at(0) > std::log(large_cols) / 2);
    CHECK(relative_error(large.product, alone.product) < rounding_error<bf16>);
    CHECK(relative_error(large.activated, alone.activated) < rounding_error<bf16>);
    CHECK(relative_error(large.losses, alone.losses) < rounding_error<bf16>);
    CHECK(relative_error(large.gradient, alone.gradient) < rounding_error<bf16>);
    CHECK(relative_error(large.column_sums, alone.column_sums) < rounding_error<bf16>);
  }

  TEST_CASE("a block gives the same in pieces as whole on 40,960 tokens") {
    const LlamaBlock tiled{.width = 128, .attention = {4, 2, 128}, .mlp_width = 256, .qkv_bias = true};
    LlamaBlock whole = tiled;
    whole.long_context.threshold = 65'536;
    const GradientCheckOptions options{.width = 128, .sequences = 1, .length = 40'960};
    REQUIRE(options.length > tiled.long_context.threshold);
    const auto backend = make_test_backend();
    const auto expected = LayerRun<bf16, LlamaBlock>(*backend, whole, options).results(0);
    const auto actual = LayerRun<bf16, LlamaBlock>(*backend, tiled, options).results(1);
    for (std::size_t result = 0; result < expected.size(); ++result) {
      CAPTURE(result);
      CHECK(relative_error(actual[result], expected[result]) < 2 * rounding_error<bf16>);
    }
    CHECK(backend->attention_counts().tiled == 0);
  }
}

}  // namespace
}  // namespace megatrain::test
