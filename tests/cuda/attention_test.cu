// cuDNN's attention in bf16, against the tiled attention in fp32 on the same numbers.
#include "megatrain/ops/attention.hpp"

#include <doctest/doctest.h>

#include <memory>
#include <numeric>
#include <set>
#include <vector>

#include "megatrain/memory/ledger.hpp"
#include "megatrain/ops/cast.hpp"
#include "megatrain/ops/head_groups.hpp"
#include "support/device.hpp"

namespace megatrain::test {
namespace {

struct AttentionCase {
  AttentionShape shape;
  Index rows = 2;
  Index length = 256;
  std::vector<Token> samples{};  // Their lengths. None means one for each row.
  bool separate_qk = false;      // As with QK-norm, where queries and keys have a matrix of their own.
  bool deterministic = false;
  bool sinks = false;
  bool padded = false;
  std::vector<TokenRange> images{};
  Index longest_sample = 0;
};

struct AttentionValues {
  std::vector<float> out, q_grad, k_grad, v_grad, sinks_grad{};
};

Device attention_device(bool deterministic = false, bool padded = false) {
  return Device(512 * MiB, std::make_unique<CudaBackend>(
                               CudaOptions{.deterministic = deterministic, .padded_attention = padded}));
}

std::vector<Token> sample_starts(const AttentionCase& c) {
  std::vector<Token> lengths = c.samples;
  if (lengths.empty()) lengths.assign(static_cast<std::size_t>(c.rows), static_cast<Token>(c.length));
  std::vector<Token> starts{0};
  for (const Token length : lengths) starts.push_back(starts.back() + length);
  REQUIRE(starts.back() == c.rows * c.length);
  return starts;
}

/// Random numbers that bf16 holds exactly.
template <class T>
Matrix<T> shared_numbers(Device& device, Index rows, Index cols, std::uint64_t seed) {
  const auto numbers = device.zeros<T>(rows, cols);
  cast(device.stream, numbers, device.random<bf16>(rows, cols, seed));
  return numbers;
}

template <class T>
AttentionValues attend(Device& device, const AttentionCase& c) {
  const Index tokens = c.rows * c.length;
  const Index q_width = c.shape.query_width();
  const Index kv_width = c.shape.kv_width();
  Qkv<T> in = split_qkv(shared_numbers<T>(device, tokens, c.shape.qkv_width(), 1), c.shape);
  Qkv<T> grads = split_qkv(device.unset<T>(tokens, c.shape.qkv_width()), c.shape);
  if (c.separate_qk) {
    const auto qk = shared_numbers<T>(device, tokens, q_width + kv_width, 2);
    const auto qk_grad = device.unset<T>(tokens, q_width + kv_width);
    in = {qk.slice_cols(0, q_width), qk.slice_cols(q_width, kv_width), in.v};
    grads = {qk_grad.slice_cols(0, q_width), qk_grad.slice_cols(q_width, kv_width), grads.v};
  }
  const std::vector<Token> starts = sample_starts(c);
  const Sequences sequences{.count = c.rows,
                            .length = c.length,
                            .starts = view_of(starts),
                            .device_starts = device.vector(starts),
                            .images = view_of(c.images),
                            .longest_sample = c.longest_sample};
  const auto log_sums = device.zeros(2 * tokens, c.shape.heads);  // The second half must stay zero.
  const Attended<T> result{device.unset<T>(tokens, c.shape.output_width()), log_sums.slice_rows(0, tokens)};
  const auto out_grad = shared_numbers<T>(device, tokens, c.shape.output_width(), 3);

  const Sinks<T> all{shared_numbers<T>(device, 1, c.shape.heads, 4), device.zeros(1, c.shape.heads)};
  const Sinks<T> sinks = c.sinks ? all : Sinks<T>{};

  const Scratch scratch = device.scratch(48 * MiB);
  attention(device.stream, scratch, c.shape, sequences, result, in, sinks);
  attention_backward(device.stream, scratch, c.shape, sequences, grads, out_grad, result, in, sinks);
  const std::vector<float> beyond = device.download(log_sums.slice_rows(tokens, tokens));
  CHECK(beyond == std::vector<float>(beyond.size()));
  return {device.download(result.out), device.download(grads.q), device.download(grads.k),
          device.download(grads.v), device.download(all.grad)};
}

/// As blocks do on long sequences: all groups forward and then all backward, each on a narrow copy.
AttentionValues attend_by_groups(Device& device, const AttentionCase& c,
                                 const std::vector<detail::HeadGroup>& groups) {
  const Index tokens = c.rows * c.length;
  const Index q_width = c.shape.query_width();
  const auto qkv =
      split_qkv(shared_numbers<bf16>(device, tokens, q_width + 2 * c.shape.kv_width(), 1), c.shape);
  const std::vector<Token> starts = sample_starts(c);
  const Sequences sequences{
      .count = c.rows, .length = c.length, .starts = view_of(starts), .device_starts = device.vector(starts)};
  const auto log_sums = device.zeros(tokens, groups.back().sums_end());
  const auto out = device.unset<bf16>(tokens, q_width);
  const auto out_grad = shared_numbers<bf16>(device, tokens, q_width, 3);

  const Scratch memory = device.scratch(48 * MiB);
  for (const bool backward : {false, true}) {
    for (const detail::HeadGroup& group : groups) {
      Scratch scratch = memory;
      const auto in = group.allocate<bf16>(scratch, tokens);
      detail::copy_qkv(device.stream, in, group.inputs(qkv));
      const Attended<bf16> result{scratch.matrix<bf16>(tokens, in.q.cols), group.log_sums(log_sums)};
      if (!backward) {
        attention(device.stream, scratch, group.shape, sequences, result, in);
        cast(device.stream, group.outputs(out), result.out);
        continue;
      }
      const auto grads = group.allocate<bf16>(scratch, tokens);
      const auto own_out_grad = scratch.matrix<bf16>(tokens, in.q.cols);
      cast(device.stream, result.out, group.outputs(out));
      cast(device.stream, own_out_grad, group.outputs(out_grad));
      attention_backward(device.stream, scratch, group.shape, sequences, grads, own_out_grad, result, in);
      detail::copy_qkv(device.stream, group.inputs(qkv), grads);
    }
  }
  return {device.download(out), device.download(qkv.q), device.download(qkv.k), device.download(qkv.v)};
}

void check_close(const AttentionValues& actual, const AttentionValues& expected) {
  // Probabilities, score gradients, each head's share of a sum and the results are rounded to bf16.
  constexpr double bound = 2 * rounding_error<bf16>;
  CHECK(relative_error(actual.out, expected.out) < bound);
  CHECK(relative_error(actual.q_grad, expected.q_grad) < bound);
  CHECK(relative_error(actual.k_grad, expected.k_grad) < bound);
  CHECK(relative_error(actual.v_grad, expected.v_grad) < bound);
}

void check_fused(const AttentionCase& c) {
  Device device = attention_device(c.deterministic, c.padded);
  const AttentionValues fused = attend<bf16>(device, c);
  const Index calls = device.backend->attention_counts().fused;
  CHECK((detail::avoids_ragged_kernels(c.shape, device.backend->info().kernels) ? calls >= 2 : calls == 2));
  CHECK(device.backend->attention_counts().tiled == 0);
  const AttentionValues exact = attend<float>(device, c);
  check_close(fused, exact);
  if (c.sinks) CHECK(relative_error(fused.sinks_grad, exact.sinks_grad) < 2 * rounding_error<bf16>);
  if (!c.deterministic) return;
  const AttentionValues again = attend<bf16>(device, c);
  CHECK((again.out == fused.out && again.q_grad == fused.q_grad));
  CHECK((again.k_grad == fused.k_grad && again.v_grad == fused.v_grad));
}

const std::vector<Token> mixed_samples{1, 130, 1, 124, 37, 2, 217};

TEST_SUITE("fused attention" * doctest::skip(!detail::has_cudnn)) {
  TEST_CASE("fused attention has sinks, in whichever order it keeps its log sums") {
    check_fused({.shape = {8, 2, 64, 128}, .sinks = true});
    check_fused({.shape = {8, 2, 64}, .length = 200, .sinks = true});
    check_fused({.shape = {8, 2, 64}, .samples = {100, 1, 155, 56, 200}, .sinks = true});
  }

  TEST_CASE("fused attention: plain, heads of 64") { check_fused({.shape = {4, 4, 64}}); }
  TEST_CASE("fused attention: grouped heads of 128") { check_fused({.shape = {6, 2, 128}}); }
  TEST_CASE("fused attention: a window that includes the token") { check_fused({.shape = {4, 2, 64, 5}}); }
  TEST_CASE("fused attention: odd lengths") { check_fused({.shape = {3, 1, 64}, .rows = 3, .length = 77}); }

  TEST_CASE("fused attention: queries and keys apart from the values") {
    check_fused({.shape = {4, 2, 128}, .separate_qk = true});
  }

  TEST_CASE("fused attention: packed") { check_fused({.shape = {3, 3, 64}, .samples = mixed_samples}); }

  TEST_CASE("fused attention: packed, heads that are no multiple of 16") {
    check_fused({.shape = {4, 2, 72}, .samples = mixed_samples});
  }

  TEST_CASE("fused attention: packed, grouped heads") {
    check_fused({.shape = {6, 2, 128}, .samples = mixed_samples});
  }

  TEST_CASE("fused attention: packed, with a window and separate queries and keys") {
    check_fused({.shape = {4, 2, 64, 5}, .samples = mixed_samples, .separate_qk = true});
  }

  TEST_CASE("fused attention: packed, more samples than one launch takes") {
    check_fused({.shape = {2, 1, 64}, .rows = 1, .length = 95, .samples = std::vector<Token>(19, 5)});
  }

  TEST_CASE("fused attention: packed, rows much longer than the samples") {
    check_fused({.shape = {2, 1, 64}, .rows = 1, .length = 4096, .samples = {2000, 96, 2000}});
  }

  TEST_CASE("fused attention: packed samples in padded groups") {
    check_fused({.shape = {6, 2, 128}, .samples = mixed_samples, .padded = true});
    check_fused({.shape = {8, 2, 64, 5},
                 .samples = mixed_samples,
                 .separate_qk = true,
                 .sinks = true,
                 .padded = true});
    check_fused({.shape = {4, 2, 64}, .samples = mixed_samples, .deterministic = true, .padded = true});
    check_fused(
        {.shape = {2, 1, 64}, .rows = 1, .length = 95, .samples = std::vector<Token>(19, 5), .padded = true});
    check_fused({.shape = {3, 1, 64}, .rows = 3, .length = 77, .padded = true});
  }

  TEST_CASE("fused attention: heads of 256") {
    AttentionCase c{.shape = {4, 2, 256}, .separate_qk = true};
    SUBCASE("whole rows") {}
    SUBCASE("odd lengths") { c.length = 77; }
    SUBCASE("packed") { c.samples = mixed_samples; }
    if (attention_device().backend->info().compute_capability == 90) check_fused(c);
  }

  TEST_CASE("fused attention: keys of 192 and values of 128") {
    AttentionCase c{.shape = {.heads = 4, .kv_heads = 4, .head_size = 192, .value_size = 128}};
    SUBCASE("whole rows") {}
    SUBCASE("odd lengths") { c.length = 77; }
    SUBCASE("packed") { c.samples = mixed_samples; }
    SUBCASE("packed, with samples of many tiles") {
      c.shape.heads = c.shape.kv_heads = 2;
      c.length = 1024;
      c.samples = {700, 130, 1, 193, 517, 300, 207};
    }
    SUBCASE("packed and padded") {
      c.samples = mixed_samples;
      c.padded = true;
    }
    SUBCASE("deterministic") { c.deterministic = true; }
    if (attention_device().backend->info().compute_capability == 90) check_fused(c);
  }

  TEST_CASE("fused attention: by groups of heads") {
    AttentionCase c{.shape = {6, 2, 128}};
    SUBCASE("one key/value head each") {}
    SUBCASE("packed") { c.samples = mixed_samples; }
    SUBCASE("an odd number of log sums, and a smaller last group") {
      c = {.shape = {5, 5, 64}, .rows = 3, .length = 77};
    }
    Device device = attention_device();
    const AttentionValues grouped = attend_by_groups(device, c, detail::head_groups(c.shape, 2));
    CHECK(device.backend->attention_counts().fused == 4);
    CHECK(device.backend->attention_counts().tiled == 0);
    check_close(grouped, attend<float>(device, c));
  }

  TEST_CASE("fused attention: no mask, on images of differing sizes") {
    const auto check_images = [](Index head_size, const std::vector<Token>& images, bool padded) {
      const Index patches = std::accumulate(images.begin(), images.end(), Index{0});
      CAPTURE(head_size);
      CAPTURE(patches);
      CAPTURE(padded);
      check_fused({.shape = {.heads = 2, .kv_heads = 2, .head_size = head_size, .mask = AttentionMask::none},
                   .rows = 1,
                   .length = patches,
                   .samples = images,
                   .padded = padded,
                   .longest_sample = 2200});
    };
    for (const bool padded : {false, true}) {
      check_images(64, mixed_samples, padded);
      check_images(72, mixed_samples, padded);
      check_images(72, {300}, padded);
    }
    check_images(72, std::vector<Token>(19, 12), false);  // These are more than a launch takes.
    check_images(72, {2100, 4, 500}, false);              // The first is beyond the least bound.
  }

  TEST_CASE("fused attention: no mask, deterministic, with queries and keys apart from the values") {
    for (const bool padded : {false, true}) {
      CAPTURE(padded);
      check_fused({.shape = {.heads = 4, .kv_heads = 4, .head_size = 72, .mask = AttentionMask::none},
                   .rows = 1,
                   .length = 512,
                   .samples = mixed_samples,
                   .separate_qk = true,
                   .deterministic = true,
                   .padded = padded,
                   .longest_sample = 256});
    }
  }

  TEST_CASE("fused attention: a real tower's workspace fits what the plan sets aside") {
    const auto backend = std::make_unique<CudaBackend>(CudaOptions{});
    auto stream = backend->make_stream(StreamKind::compute);
    const AttentionShape shape{.heads = 16, .kv_heads = 16, .head_size = 72, .mask = AttentionMask::none};
    const KernelChoices choices = backend->info().kernels;
    if (choices.padded_attention) return;
    std::vector<Token> starts;
    for (Token image = 0; image <= 13; ++image) starts.push_back(1200 * image);
    const Sequences sequences{
        .count = 1, .length = starts.back(), .starts = view_of(starts), .longest_sample = 4096};
    Scratch memory(detail::phantom_memory<Space::device>());
    const Qkv<bf16> qkv = split_qkv(memory.matrix<bf16>(sequences.tokens(), shape.qkv_width()), shape);
    const Attended<bf16> result{memory.matrix<bf16>(sequences.tokens(), shape.output_width()),
                                memory.matrix<float>(sequences.tokens(), shape.heads)};
    FusedAttentionCall call = detail::attention_call(shape, sequences, qkv, result);
    call.workspace = memory.vector<std::byte>(detail::fused_workspace_bytes(shape, sequences, choices));
    CHECK(stream.fuses(call));
  }

  TEST_CASE("fused attention: whole images") {
    AttentionCase c{
        .shape = {.heads = 4, .kv_heads = 2, .head_size = 128, .mask = AttentionMask::whole_images},
        .images = {{1, 70}, {90, 131}, {300, 500}}};
    SUBCASE("whole rows") {}
    SUBCASE("packed, with a window") {
      c.samples = mixed_samples;
      c.shape.window = 50;
    }
    SUBCASE("packed, with heads of 256") {
      c.samples = mixed_samples;
      c.shape.head_size = 256;
      c.separate_qk = true;
    }
    if (c.shape.head_size <= attention_device().backend->info().kernels.widest_fused_head) check_fused(c);
  }

  TEST_CASE("fused attention: deterministic") {
    check_fused({.shape = {4, 2, 128}, .length = 512, .deterministic = true});
  }

  TEST_CASE("fused attention: deterministic and packed") {
    check_fused({.shape = {4, 2, 64}, .samples = mixed_samples, .deterministic = true});
  }

  TEST_CASE("fused attention: a head size that it cannot take runs tiled, and is counted") {
    const AttentionCase c{.shape = {2, 1, 12}, .length = 40};
    Device device = attention_device();
    check_close(attend<bf16>(device, c), attend<float>(device, c));
    CHECK(device.backend->attention_counts().fused == 0);
    CHECK(device.backend->attention_counts().tiled == 2);
  }
}

TEST_CASE("packed batches of any make-up ask for one kernel") {
  const auto problem = [](const std::vector<Token>& starts) {
    const FusedAttentionCall call{.shape = {4, 2, 64},
                                  .sequences = {.count = 2, .length = 2048, .starts = view_of(starts)},
                                  .q = {},
                                  .k = {},
                                  .v = {},
                                  .out = {}};
    return detail::attention_problem(call, true, {.name = "H100", .compute_capability = 90});
  };
  CHECK((problem({0, 1, 2048, 4096}) == problem({0, 10, 20, 30, 40, 2048, 3000, 4096})));
  CHECK(problem({0, 1, 2048, 4096}).ragged());
  CHECK_FALSE(problem({0, 2048, 4096}).ragged());
}

TEST_CASE("a tower's rows of any number and size of images ask for few kernels") {
  std::set<detail::AttentionProblem> problems;
  for (Token patches = 100; patches <= 2000; patches += 100) {
    std::vector<Token> starts{0};
    while (starts.back() + patches <= 8192) {
      starts.push_back(starts.back() + patches);
      const FusedAttentionCall call{
          .shape = {.heads = 4, .kv_heads = 4, .head_size = 72, .mask = AttentionMask::none},
          .sequences = {.count = 1,
                        .length = starts.back(),
                        .starts = view_of(starts),
                        .longest_sample = 4096},
          .q = {},
          .k = {},
          .v = {},
          .out = {}};
      problems.insert(detail::attention_problem(call, true, {.name = "H100", .compute_capability = 90}));
    }
  }
  CHECK(problems.size() == 10);  // 128, 256, 512, 1024, 1536, 2048, 3072, 4096, 6144 and 8192 patches.
}

}  // namespace
}  // namespace megatrain::test
