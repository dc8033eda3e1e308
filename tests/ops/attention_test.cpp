#include <algorithm>
#include <cmath>

#include "megatrain/ops/attention.hpp"
#include "support/backend.hpp"
#include "support/op_check.hpp"

namespace megatrain::test {
namespace {

/// The samples of a test, and what a token sees of them.
struct SeenTokens {
  AttentionShape shape;
  std::vector<Token> positions;
  std::vector<TokenRange> images;

  [[nodiscard]] bool sees(Index query, Index key) const {
    const bool is_same_sample = query - view_of(positions)[query] == key - view_of(positions)[key];
    const bool is_same_image = std::ranges::any_of(images, [&](TokenRange image) {
      return std::min(query, key) >= image.first && std::max(query, key) < image.end;
    });
    if (!is_same_sample || (shape.window > 0 && key <= query - shape.window)) return false;
    return key <= query || shape.mask == AttentionMask::none ||
           (shape.mask == AttentionMask::whole_images && is_same_image);
  }

  /// Returns the keys that each query sees.
  [[nodiscard]] std::vector<std::vector<Index>> keys() const {
    std::vector<std::vector<Index>> all(positions.size());
    for (Index query = 0; query < detail::count(positions); ++query) {
      for (Index key = query - view_of(positions)[query]; key < detail::count(positions); ++key) {
        if (sees(query, key)) view_of(all)[query].push_back(key);
      }
    }
    return all;
  }
};

std::vector<double> attention_reference(const SeenTokens& seen, const HostInputs& in) {
  const AttentionShape& shape = seen.shape;
  const std::vector<std::vector<Index>> keys = seen.keys();
  const Index size = shape.head_size;
  const Index value_size = shape.value_head_size();
  std::vector<double> out;
  for (Index token = 0; token < in[0].rows; ++token) {
    for (Index head = 0; head < shape.heads; ++head) {
      const Index shared = head / (shape.heads / shape.kv_heads);
      std::vector<double> sum(static_cast<std::size_t>(value_size));
      double total = in.size() > 3 ? std::exp(double{in[3](0, head)}) : 0;
      for (const Index key : view_of(keys)[token]) {
        double score = 0;
        for (Index i = 0; i < size; ++i)
          score += double{in[0](token, head * size + i)} * in[1](key, shared * size + i);
        const double weight = std::exp(score / std::sqrt(static_cast<double>(size)));
        for (Index i = 0; i < value_size; ++i)
          view_of(sum)[i] += weight * in[2](key, shared * value_size + i);
        total += weight;
      }
      for (const double value : sum) out.push_back(value / total);
    }
  }
  return out;
}

/// `samples` are the lengths of the samples that fill rows of `length` tokens.
void check_attention_op(const AttentionShape& shape, Index length, const std::vector<Token>& samples,
                        bool has_sinks = false, const std::vector<TokenRange>& images = {}) {
  CAPTURE(length);
  CAPTURE(shape.head_size);
  CAPTURE(shape.window);
  Device d(48 * MiB);
  const auto positions = positions_for(samples);
  std::vector<Token> starts{0};
  for (const Token sample : samples) starts.push_back(starts.back() + sample);
  const Index tokens = starts.back();
  const Sequences sequences{
      .count = tokens / length,
      .length = length,
      .positions = d.vector(positions),
      .starts = view_of(starts),
      .device_starts = d.vector(starts),
      .images = view_of(images),
      .longest_sample = shape.mask == AttentionMask::none ? std::ranges::max(samples) : 0};
  const SeenTokens seen{shape, positions, images};
  const auto log_sums = d.unset(tokens, shape.heads);
  OpCase op{
      .inputs = {{tokens, shape.query_width()}, {tokens, shape.kv_width()}, {tokens, shape.value_width()}},
      .rows = tokens,
      .cols = shape.output_width(),
      .reference = [&](const HostInputs& in) { return attention_reference(seen, in); },
      .roundings = 2,  // The probabilities are rounded before the last product.
      .scratch_bytes = 12 * MiB};
  if (has_sinks) op.inputs.push_back({1, shape.heads, Init::normal(1), true});
  check_op(
      d, op,
      [&]<class T>(OpCall<T>& c) {
        attention(c.stream, c.scratch, shape, sequences, Attended<T>{c.out, log_sums},
                  Qkv<T>{c.in[0], c.in[1], c.in[2]}, has_sinks ? Sinks<T>{c.in[3]} : Sinks<T>{});
      },
      [&]<class T>(OpCall<T>& c) {
        attention_backward(c.stream, c.scratch, shape, sequences, Qkv<T>{c.grads[0], c.grads[1], c.grads[2]},
                           c.out_grad, Attended<T>{c.out, log_sums}, Qkv<T>{c.in[0], c.in[1], c.in[2]},
                           has_sinks ? Sinks<T>{c.in[3], c.sums[3]} : Sinks<T>{});
      });
}

TEST_CASE("attention is causal, with any grouping of heads") {
  check_attention_op({3, 3, 5}, 7, {7, 7});
  check_attention_op({6, 2, 6}, 13, {13, 13, 13});
  check_attention_op({4, 1, 64}, 33, {33, 33});
}

TEST_CASE("values may be narrower or wider than keys") {
  check_attention_op({.heads = 3, .kv_heads = 3, .head_size = 10, .value_size = 7}, 9, {4, 5, 9});
  check_attention_op({.heads = 4, .kv_heads = 2, .head_size = 6, .value_size = 11}, 7, {7});
}

TEST_CASE("a window counts the token itself") {
  check_attention_op({2, 1, 6, 2}, 9, {9, 9});
  check_attention_op({2, 2, 6, 100}, 9, {9});
  check_attention_op({4, 2, 64, 5}, 40, {40});
}

TEST_CASE("packed samples do not see each other") {
  check_attention_op({4, 2, 6}, 12, {5, 1, 6, 12, 11, 1});
  check_attention_op({4, 2, 64}, 32, {9, 1, 22, 15, 17});
  check_attention_op({2, 1, 128, 4}, 24, {3, 21, 14, 10});
}

TEST_CASE("a sink takes its share of each softmax") {
  check_attention_op({6, 2, 6, 4}, 12, {5, 1, 6, 12}, true);
  // A sink's gradient is one sum of terms that cancel, so it takes many heads to measure its error.
  check_attention_op({16, 2, 64}, 32, {9, 1, 22, 15, 17}, true);
}

TEST_CASE("attention spans several tiles of queries") {
  check_attention_op({2, 1, 6}, 531, {531});
  check_attention_op({2, 2, 8, 70}, 300, {300, 29, 271});
}

AttentionShape with_mask(AttentionShape shape, AttentionMask mask) {
  shape.mask = mask;
  return shape;
}

TEST_CASE("without a mask, a token sees its whole sample") {
  check_attention_op(with_mask({3, 3, 5}, AttentionMask::none), 7, {7, 7});
  check_attention_op(with_mask({2, 2, 72}, AttentionMask::none), 33, {12, 1, 20});
  check_attention_op(with_mask({2, 1, 4}, AttentionMask::none), 270, {3, 261, 6});
}

TEST_CASE("the tokens of an image see each other, but not further back than the window") {
  const auto mask = AttentionMask::whole_images;
  // These images begin a sample, follow each other, end a sample, and have one token.
  const std::vector<TokenRange> images{{0, 3}, {3, 5}, {7, 9}, {11, 12}, {16, 23}};
  check_attention_op(with_mask({4, 2, 6}, mask), 12, {9, 3, 2, 10}, false, images);
  check_attention_op(with_mask({16, 2, 64, 4}, mask), 12, {9, 3, 2, 10}, true, images);
  check_attention_op(with_mask({1, 1, 4, 70}, mask), 270, {270}, false, {{5, 266}});
  check_attention_op({2, 1, 6}, 12, {9, 3, 2, 10}, false, images);  // A causal mask ignores them.
}

TEST_CASE("attention refuses samples and images that do not fit its mask") {
  Device d;
  const auto m = d.zeros(6, 4);
  const std::vector<Token> starts{0, 4, 6};
  Sequences sequences{.count = 1, .length = 6, .starts = view_of(starts)};
  const auto attend = [&](AttentionMask mask, Index window) {
    attention(d.stream, {}, with_mask({1, 1, 4, window}, mask), sequences, Attended<float>{m, m},
              Qkv<float>{m, m, m});
  };
  CHECK_THROWS_WITH_AS(attend(AttentionMask::none, 2), "attention: a window of 2 tokens needs a causal mask",
                       InvalidArgument);
  const std::vector<TokenRange> images{{0, 2}, {3, 5}};
  sequences.images = view_of(images);
  CHECK_THROWS_WITH_AS(
      attend(AttentionMask::whole_images, 0),
      "attention: the image of tokens 3 up to 5 must lie within one sample, behind the image before it",
      InvalidArgument);
  sequences.longest_sample = 3;
  CHECK_THROWS_WITH_AS(attend(AttentionMask::none, 0),
                       "attention: a sample has 4 tokens, but the longest was to have 3", InvalidArgument);
}

TEST_CASE("attention refuses key/value heads that do not divide the heads") {
  Device d;
  const auto m = d.zeros(1, 12);
  CHECK_THROWS_WITH_AS(attention(d.stream, {}, {3, 2, 4}, {}, Attended<float>{m, m}, Qkv<float>{m, m, m}),
                       "attention: 2 key/value heads do not divide 3 heads", InvalidArgument);
}

}  // namespace
}  // namespace megatrain::test
