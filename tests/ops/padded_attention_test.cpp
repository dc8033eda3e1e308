// Packed samples on a stand-in for a GPU's kernels that take only rows of one length.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "megatrain/cpu/backend.hpp"
#include "megatrain/layers/dry_stream.hpp"
#include "megatrain/memory/ledger.hpp"
#include "megatrain/ops/attention.hpp"
#include "support/numbers.hpp"

namespace megatrain::test {
namespace {

/// Its backward pass reads the output and the log sums that it is given, as a fused kernel does.
struct WholeRowsStream : CpuStream {
  bool padded = true;
  Index calls = 0;

  [[nodiscard]] KernelChoices kernel_choices() const { return {padded, false, true}; }
  static bool fuses(const FusedAttentionCall& call) { return !call.sequences.packed(); }
  static bool orders_log_sums_by_token(const FusedAttentionCall& /*call*/) { return false; }

  void fused_attention(const FusedAttentionCall& call) {
    synchronize();
    ++calls;
    const bool backward = !call.out_grad.empty();
    for (const Operand& result :
         backward ? std::vector{call.q_grad, call.k_grad, call.v_grad} : std::vector{call.out}) {
      const Matrix<bf16> values = detail::matrix_of<bf16>(result);
      for (Index row = 0; row < call.sequences.tokens(); ++row)
        std::fill_n(&values(row, 0), values.cols, bf16(0));
    }
    for (Index head = 0; head < call.shape.heads; ++head) {
      for (Index token = 0; token < call.sequences.tokens(); ++token) attend(call, token, head);
    }
  }

  static void attend(const FusedAttentionCall& call, Index token, Index head) {
    const Index size = call.shape.head_size, first = token - token % call.sequences.length;
    const auto at = [&](const Operand& m, Index row, Index i) -> bf16& {
      return detail::matrix_of<bf16>(m)(row, head * size + i);
    };
    const auto dot = [&](const Operand& a, const Operand& b, Index key) {
      float sum = 0;
      for (Index i = 0; i < size; ++i)
        sum += static_cast<float>(at(a, token, i)) * static_cast<float>(at(b, key, i));
      return sum;
    };
    const auto score = [&](Index key) { return call.shape.scale() * dot(call.q, call.k, key); };
    const auto add = [&](const Operand& to, Index row, float factor, const Operand& from, Index source) {
      for (Index i = 0; i < size; ++i)
        at(to, row, i) =
            bf16(static_cast<float>(at(to, row, i)) + factor * static_cast<float>(at(from, source, i)));
    };
    float& log_sum =
        detail::LogSums{call.log_sums, call.shape.heads, call.sequences.length, false}(token, head);
    const bool backward = !call.out_grad.empty();
    Index end = call.shape.mask == AttentionMask::none ? first + call.sequences.length : token + 1;
    if (!call.row_lengths.empty())
      end = std::min(end, first + call.row_lengths[token / call.sequences.length]);
    for (Index key = first; key < end && !backward; ++key)
      log_sum = key == first ? score(key) : detail::log_add_exp(log_sum, score(key));
    for (Index key = first; key < end; ++key) {
      const float p = std::exp(score(key) - log_sum);
      backward ? add(call.v_grad, key, p, call.out_grad, token) : add(call.out, token, p, call.v, key);
      if (!backward) continue;
      const float grad =
          call.shape.scale() * p * (dot(call.out_grad, call.v, key) - dot(call.out_grad, call.out, token));
      add(call.q_grad, token, grad, call.k, key);
      add(call.k_grad, key, grad, call.q, token);
    }
  }
};

TEST_CASE("padded attention gives packed samples what tiled attention does, in the scratch of plain rows") {
  AttentionShape shape{2, 2, 8};
  std::vector<Token> starts{0, 1, 131, 140, 177, 179, 280};
  const std::vector<Token> plain{0, 140, 280};
  std::vector<TokenRange> images;
  Sequences rows{.count = 2, .length = 140};
  Index calls = 4;
  SUBCASE("causal") {}
  SUBCASE("without a mask") {
    shape.mask = AttentionMask::none;
    rows = {.count = 1, .length = 280, .longest_sample = 140};
  }
  SUBCASE("with whole images") {
    shape.mask = AttentionMask::whole_images;
    images = {{1, 40}, {100, 131}, {145, 150}};
    SUBCASE("in packed rows") {}
    SUBCASE("in plain rows, which need no padding") {
      starts = plain;
      calls = 2;
    }
  }
  rows.images = view_of(images);
  const auto rounded = [](Index size, std::uint64_t seed) {
    const std::vector<float> values = random_values(size, seed);
    return std::vector<bf16>(values.begin(), values.end());
  };
  std::vector<bf16> qkv = rounded(280 * 48, 1), out_grad = rounded(280 * 16, 2), sinks = rounded(2, 3);
  std::vector<bf16> out(out_grad.size()), grads(qkv.size());
  std::vector<float> log_sums(560), sinks_grad(2);
  const auto run = [&](auto& stream, Scratch scratch, const std::vector<Token>& samples) {
    Sequences sequences = rows;
    sequences.starts = view_of(samples);
    const Attended<bf16> result{{out.data(), 280, 16}, {log_sums.data(), 280, 2}};
    const auto in = split_qkv(Matrix<bf16>(qkv.data(), 280, 48), shape);
    const Sinks<bf16> both{{sinks.data(), 1, 2}, {sinks_grad.data(), 1, 2}};
    attention(stream, scratch, shape, sequences, result, in, both);
    attention_backward(stream, scratch, shape, sequences,
                       split_qkv(Matrix<bf16>(grads.data(), 280, 48), shape), {out_grad.data(), 280, 16},
                       result, in, both);
  };
  Index bytes = 0;
  detail::DryStream dry({.fused_attention = true, .padded_attention = true});
  run(dry, Scratch(detail::phantom_memory<Space::device>(), &bytes), plain);

  CpuBackend backend;
  std::vector<std::byte> memory(static_cast<std::size_t>(bytes), std::byte{0xFF});
  WholeRowsStream stream{backend.make_stream()};
  run(stream, Scratch({memory.data(), bytes}), starts);
  stream.synchronize();
  CHECK(stream.calls == calls);
  const auto widened = [](const std::vector<bf16>& values) {
    return std::vector<float>(values.begin(), values.end());
  };
  const std::vector<float> padded_out = widened(out), padded_grads = widened(grads);
  const std::vector<float> padded_sinks_grad = sinks_grad;
  std::ranges::fill(sinks_grad, 0.0F);
  stream.padded = false;
  run(stream, Scratch({memory.data(), bytes}), starts);
  stream.synchronize();
  CHECK(stream.calls == calls);
  // The stand-in rounds after each of up to 130 terms.
  CHECK(relative_error(padded_out, widened(out)) < 4 * rounding_error<bf16>);
  CHECK(relative_error(padded_grads, widened(grads)) < 4 * rounding_error<bf16>);
  CHECK(relative_error(padded_sinks_grad, sinks_grad) < 4 * rounding_error<bf16>);
}

struct DryAttention {
  Index scratch_bytes = 0;
  detail::Work work;
};

/// Runs both passes dry, on one row that has `count` samples of `length` tokens, none of which may have more
/// than 2,600.
DryAttention dry_attention(AttentionMask mask, KernelChoices choices, Index count, Index length) {
  const AttentionShape shape{.heads = 16, .kv_heads = 16, .head_size = 72, .mask = mask};
  std::vector<Token> starts;
  for (Index i = 0; i <= count; ++i) starts.push_back(static_cast<Token>(i * length));
  const Index tokens = count * length;
  const Sequences sequences{.count = 1, .length = tokens, .starts = view_of(starts), .longest_sample = 2600};
  Scratch memory(detail::phantom_memory<Space::device>());
  const Qkv<bf16> qkv = split_qkv(memory.matrix<bf16>(tokens, shape.qkv_width()), shape);
  const Attended<bf16> result{memory.matrix<bf16>(tokens, shape.output_width()),
                              memory.matrix<float>(tokens, shape.heads)};
  DryAttention dry;
  const Scratch scratch(detail::phantom_memory<Space::device>(), &dry.scratch_bytes);
  detail::DryStream stream(choices);
  attention(stream, scratch, shape, sequences, result, qkv);
  attention_backward(stream, scratch, shape, sequences, qkv, result.out, result, qkv);
  dry.work = stream.work();
  return dry;
}

TEST_CASE("fewer or smaller images never need more scratch") {
  for (const KernelChoices choices : {KernelChoices{}, KernelChoices{.fused_attention = true},
                                      KernelChoices{.fused_attention = true, .deterministic = true},
                                      KernelChoices{.fused_attention = true, .padded_attention = true}}) {
    for (const Index most : {1, 3}) {
      const Index planned = dry_attention(AttentionMask::none, choices, most, 2600).scratch_bytes;
      for (const Index length : {100, 1024, 1300, 2048, 2599}) {
        for (const Index count : {Index{1}, most * 2600 / length})
          CHECK(dry_attention(AttentionMask::none, choices, count, length).scratch_bytes <= planned);
      }
    }
  }
}

TEST_CASE("a dry run counts every key of a sample without a mask, and half of them with a causal one") {
  const auto flops = [](AttentionMask mask) {
    return dry_attention(mask, {.fused_attention = true}, 3, 2600).work.attention_forward_flops;
  };
  CHECK(flops(AttentionMask::none) == 3 * 4.0 * 2600 * 2600 * 16 * 72);
  CHECK(flops(AttentionMask::causal) == flops(AttentionMask::none) / 2);
}

TEST_CASE("samples fall into groups of a few shapes, each once") {
  std::vector<Token> starts{0};
  for (Index draw = 0; starts.back() < 64 * 2048; ++draw) {
    const Index room = 2048 - starts.back() % 2048;
    starts.push_back(starts.back() +
                     static_cast<Token>(std::min(room, 1 + Random(1).below(draw, 8 << draw % 9))));
  }
  std::set<Index> lengths;
  std::vector<int> seen(static_cast<std::size_t>(starts.back()));
  for (const auto& group :
       detail::group_samples({}, {.count = 64, .length = 2048, .starts = view_of(starts)})) {
    lengths.insert(group.length);
    CHECK(group.rows == 4096 / group.length);
    for (Index place = 0; place < group.tokens(); ++place) {
      if (group.token(place) >= 0) ++view_of(seen)[group.token(place)];
    }
  }
  CHECK(lengths == std::set<Index>{128, 256, 512, 1024, 1536, 2048});
  CHECK((seen == std::vector<int>(seen.size(), 1)));
}

}  // namespace
}  // namespace megatrain::test
