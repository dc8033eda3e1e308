// Every kernel of a Qwen2.5 step, alone, on a micro-batch of 8192 tokens; and the delta rule. GB/s counts the
// fewest bytes that the operation must read and write.
#include <algorithm>
#include <cmath>
#include <string>
#include <variant>
#include <vector>

#include "bench.cuh"
#include "megatrain/models/presets.hpp"
#include "megatrain/ops/cross_entropy.hpp"
#include "megatrain/ops/delta/convolve.hpp"
#include "megatrain/ops/delta_rule.hpp"
#include "megatrain/ops/fp8_gated.hpp"
#include "megatrain/ops/gated_norm.hpp"
#include "megatrain/ops/gelu.hpp"
#include "megatrain/ops/linear.hpp"
#include "megatrain/ops/lookup.hpp"
#include "megatrain/ops/norm.hpp"
#include "megatrain/ops/normalized_rope.hpp"
#include "megatrain/ops/rope.hpp"
#include "megatrain/ops/swiglu.hpp"

namespace bench {
namespace {

constexpr Index rows = 4;
constexpr Index length = 2048;
constexpr Index tokens = rows * length;
constexpr Index loss_tokens = 4096;

/// Four matrices that calls take in turn, as one alone would stay in the L2 cache.
struct Rotating {
  Matrix<bf16> all;

  Rotating(Gpu& gpu, Scratch& scratch, Index cols) : all(gpu.random(scratch, 4 * tokens, cols)) {}
  Matrix<bf16> operator[](int call) const { return all.slice_rows(call % 4 * tokens, tokens); }
};

template <class Queue>
void measure_bytes(Gpu& gpu, const char* name, Index bf16_elements, const Queue& queue) {
  report(name, gpu.seconds(queue), 2e-9 * static_cast<double>(bf16_elements), "GB/s");
}

/// Word frequencies fall as 1 / rank, so a few rows of the table get most of the gradient.
std::vector<Token> word_like_tokens(Index vocabulary) {
  std::vector<Token> ids;
  for (Index i = 0; i < tokens; ++i) {
    ids.push_back(static_cast<Token>(std::pow(vocabulary, Random(1).uniform(i))) - 1);
  }
  return ids;
}

/// Samples of 1 to `longest` tokens, cut at the end of each row.
std::vector<Token> packed_starts(Index longest) {
  std::vector<Token> starts{0};
  while (starts.back() < tokens) {
    const Index row_end = (starts.back() / length + 1) * length;
    const Index end = starts.back() + 1 + Random(2).below(std::ssize(starts), longest);
    starts.push_back(static_cast<Token>(std::min(end, row_end)));
  }
  return starts;
}

void measure_norm(Gpu& gpu, Index width) {
  Scratch scratch = gpu.scratch();
  const Rotating x(gpu, scratch, width);
  const Rotating y(gpu, scratch, width);
  const Rotating grad(gpu, scratch, width);
  const auto gain = gpu.random(scratch, 1, width);
  const auto gain_grad = gpu.random<float>(scratch, 1, width);
  measure_bytes(gpu, "RMSNorm", 2 * tokens * width,
                [&](int i) { normalize(gpu.stream, {}, y[i], x[i], gain); });
  measure_bytes(gpu, "RMSNorm, backward with the residual", 4 * tokens * width, [&](int i) {
    normalize_backward(gpu.stream, scratch, {}, NormGrads<bf16>{grad[i], gain_grad}, y[i], x[i], gain,
                       grad[i]);
  });
}

void measure_rope(Gpu& gpu, const AttentionShape& shape) {
  Scratch scratch = gpu.scratch();
  const Index turned = shape.query_width() + shape.kv_width();
  const Rotating qkv(gpu, scratch, turned + shape.kv_width());
  std::vector<Token> places;
  for (Index i = 0; i < tokens; ++i) places.push_back(static_cast<Token>(i % length));
  const auto positions = gpu.upload(scratch, places);
  measure_bytes(gpu, "RoPE, with its angles", 2 * tokens * turned, [&](int i) {
    Scratch temporary = scratch;
    const RopeAngles angles = rope_angles(gpu.stream, temporary, {}, positions, shape.head_size);
    rope(gpu.stream, qkv[i].slice_cols(0, turned), angles);
  });

  // Qwen2.5 has no norm on its heads, but Qwen3 does.
  const Rotating y(gpu, scratch, turned);
  const Rotating x_grad(gpu, scratch, turned);
  const auto gain = gpu.random(scratch, 1, shape.head_size);
  const auto gain_grad = gpu.random<float>(scratch, 1, shape.head_size);
  const RopeAngles angles = rope_angles(gpu.stream, scratch, {}, positions, shape.head_size);
  measure_bytes(gpu, "each head's RMSNorm with RoPE", 2 * tokens * turned, [&](int i) {
    detail::normalize_and_rotate(gpu.stream, {}, y[i], qkv[i].slice_cols(0, turned), gain, angles);
  });
  measure_bytes(gpu, "each head's RMSNorm with RoPE, backward", 3 * tokens * turned, [&](int i) {
    detail::normalize_and_rotate_backward(gpu.stream, scratch, {}, NormGrads<bf16>{x_grad[i], gain_grad},
                                          y[i], qkv[i].slice_cols(0, turned), gain, angles);
  });
}

void measure_activations(Gpu& gpu, Index width) {
  Scratch scratch = gpu.scratch();
  const auto gate_up = gpu.random(scratch, tokens, 2 * width);
  const auto x = gpu.random(scratch, tokens, width);
  const auto y = gpu.random(scratch, tokens, width);
  const Index n = tokens * width;
  measure_bytes(gpu, "SwiGLU", 3 * n, [&](int) { swiglu(gpu.stream, y, gate_up); });
  measure_bytes(gpu, "SwiGLU, backward", 6 * n, [&](int) { swiglu_backward(gpu.stream, gate_up, y); });
  measure_bytes(gpu, "GELU", 2 * n, [&](int) { gelu(gpu.stream, y, x); });
  measure_bytes(gpu, "GELU, backward", 4 * n, [&](int) { gelu_backward(gpu.stream, x, y); });
}

/// All calls but the first guess their scales rightly, and so read their inputs once.
void measure_rounding(Gpu& gpu, Index width) {
  using detail::Fp8;
  using detail::Fp8Target;
  Scratch scratch = gpu.scratch();
  const auto gate_up = gpu.random(scratch, tokens, 2 * width);
  const auto x = gpu.random(scratch, tokens, width);
  const auto target = [&](Index cols, Fp8 format, detail::Orientations wanted) {
    float* const guess = gpu.random<float>(scratch, 1, 1).data;
    return Fp8Target(scratch, tokens, cols, format, wanted, guess);
  };
  const Fp8Target both = target(width, Fp8::e5m2, {.plain = true, .transposed = true});
  const Fp8Target plain = target(width, Fp8::e4m3, {.plain = true});
  const Fp8Target turned = target(width, Fp8::e4m3, {.transposed = true});
  const Fp8Target grad = target(2 * width, Fp8::e5m2, {.plain = true, .transposed = true});
  const Index n = tokens * width;
  measure_bytes(gpu, "rounding to fp8, both ways round", 2 * n,
                [&](int) { detail::round_to_fp8(gpu.stream, scratch, both, x); });
  measure_bytes(gpu, "SwiGLU into fp8", 5 * n / 2,
                [&](int) { detail::gated_to_fp8<detail::Silu>(gpu.stream, scratch, plain, gate_up); });
  measure_bytes(gpu, "SwiGLU into fp8, backward", 11 * n / 2, [&](int) {
    detail::gated_backward_to_fp8<detail::Silu>(gpu.stream, scratch, turned, grad, gate_up, x);
  });
}

void measure_loss(Gpu& gpu, Index vocabulary) {
  Scratch scratch = gpu.scratch();
  const auto ids = gpu.upload(scratch, word_like_tokens(vocabulary));
  const auto logits = gpu.random(scratch, loss_tokens, vocabulary);
  const auto losses = scratch.vector<float>(loss_tokens);
  const std::string name = "a vocabulary of " + std::to_string(vocabulary);
  measure_bytes(gpu, name.c_str(), 2 * loss_tokens * vocabulary,
                [&](int) { cross_entropy(gpu.stream, losses, logits, ids.first(loss_tokens), 1); });
}

void measure_vocabulary(Gpu& gpu, Index vocabulary, Index width) {
  Scratch scratch = gpu.scratch();
  const auto ids = gpu.upload(scratch, word_like_tokens(vocabulary));
  const auto table = gpu.random(scratch, vocabulary, width);
  const auto table_grad = gpu.random<float>(scratch, vocabulary, width);
  const Rotating y(gpu, scratch, width);
  measure_bytes(gpu, "lookup", 2 * tokens * width, [&](int i) { lookup(gpu.stream, y[i], table, ids); });
  measure_bytes(gpu, "lookup, backward (its input alone)", tokens * width,
                [&](int i) { lookup_backward(gpu.stream, scratch, table_grad, y[i], ids); });
}

struct Projection {
  std::string name;
  Index inputs, outputs;
  bool bias = false;
  bool residual = false;
  Index height = tokens;
};

void measure_projection(Gpu& gpu, const Projection& p) {
  Scratch scratch = gpu.scratch();
  const auto x = gpu.random(scratch, p.height, p.inputs);
  const auto x_grad = scratch.matrix<bf16>(p.height, p.inputs);
  const auto y = scratch.matrix<bf16>(p.height, p.outputs);
  const auto weight = gpu.random(scratch, p.outputs, p.inputs);
  const auto weight_grad = gpu.random<float>(scratch, p.outputs, p.inputs);
  const auto bias = gpu.random(scratch, p.bias ? 1 : 0, p.outputs);
  const auto bias_grad = gpu.random<float>(scratch, bias.rows, p.outputs);
  const auto residual = gpu.random(scratch, p.residual ? p.height : 0, p.outputs);
  const auto measure = [&](const char* pass, const auto& queue) {
    const double teraflops = 2e-12 * static_cast<double>(p.height * p.inputs * p.outputs);
    report(p.name + pass, gpu.seconds(queue), teraflops, "TFLOP/s");
  };
  measure("", [&](int) { linear(gpu.stream, y, x, weight, bias, residual); });
  measure(", input gradient", [&](int) { linear_input_grad(gpu.stream, x_grad, y, weight); });
  measure(", weight gradient",
          [&](int) { linear_weight_grad(gpu.stream, scratch, weight_grad, bias_grad, y, x); });
}

struct MakePositive {
  float* values;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const { values[i] = fabsf(values[i]); }
};

/// Qwen3.5-9B's, on the tokens of `bench/peers/delta_rule.py`.
void measure_delta_rule(Gpu& gpu, Index sequences, DeltaShape shape) {
  Scratch scratch = gpu.scratch();
  constexpr Index all = 2 * tokens;
  std::vector<Token> places;
  for (Index i = 0; i < all; ++i) places.push_back(static_cast<Token>(i % (all / sequences)));
  const Sequences batch{
      .count = sequences, .length = all / sequences, .positions = gpu.upload(scratch, places)};
  const auto inputs = [&] {
    const DeltaInputs<bf16> in{
        gpu.random(scratch, all, shape.key_width()), gpu.random(scratch, all, shape.key_width()),
        gpu.random(scratch, all, shape.value_width()), gpu.random<float>(scratch, all, shape.value_heads),
        gpu.random<float>(scratch, all, shape.value_heads)};
    for (const Matrix<bf16>& m : {in.q, in.k}) combine(gpu.stream, m, 0.15F, m);  // About length 1.
    for (const Matrix<float>& m : {in.log_decay, in.strength})
      gpu.stream.for_each(m.rows * m.cols, MakePositive{m.data});
    combine(gpu.stream, in.log_decay, -0.1F, in.log_decay);
    return in;
  };
  const DeltaInputs<bf16> in = inputs(), grads = inputs();
  const auto out = gpu.random(scratch, all, shape.value_width());
  const auto states = scratch.matrix<float>(delta_state_rows(shape, batch), shape.value_size);
  const std::string name = "delta rule, " + std::to_string(sequences) + " x " + std::to_string(batch.length);
  report(name + ", forward",
         gpu.seconds([&](int) { delta_rule(gpu.stream, scratch, shape, batch, out, states, in); }),
         1e-6 * all, "M tokens/s");
  report(name + ", backward", gpu.seconds([&](int) {
    delta_rule_backward(gpu.stream, scratch, shape, batch, grads, out, states, in);
  }),
         1e-6 * all, "M tokens/s");
}

/// The kernels before and behind the delta rule, with frozen parameters, on its tokens.
void measure_around_delta_rule(Gpu& gpu, const DeltaShape& shape) {
  Scratch scratch = gpu.scratch();
  constexpr Index all = 2 * tokens;
  std::vector<Token> places;
  for (Index i = 0; i < all; ++i) places.push_back(static_cast<Token>(i % length));
  const auto positions = gpu.upload(scratch, places);

  const Index conv_width = 2 * shape.key_width() + shape.value_width();
  const auto x = gpu.random(scratch, all, conv_width);
  const auto qkv = gpu.random(scratch, all, conv_width);
  const auto weights = gpu.random(scratch, conv_width, most_conv_taps);
  measure_bytes(gpu, "convolution, with the scaling of q and k", 2 * all * conv_width,
                [&](int) { detail::convolve_for_delta(gpu.stream, shape, qkv, x, weights, positions); });
  measure_bytes(gpu, "convolution, backward", 3 * all * conv_width, [&](int) {
    detail::convolve_for_delta_backward(gpu.stream, scratch, shape, x, {}, qkv, weights, positions);
  });

  const Index width = shape.value_width();
  const auto y = gpu.random(scratch, all, width);
  const detail::GatedNorm<bf16> in{.norm = {},
                                   .x = gpu.random(scratch, all, width),
                                   .gate = gpu.random(scratch, all, width),
                                   .gain = gpu.random(scratch, 1, shape.value_size)};
  measure_bytes(gpu, "gated norm", 3 * all * width, [&](int) { detail::gated_norm(gpu.stream, y, in); });
  measure_bytes(gpu, "gated norm, backward", 6 * all * width,
                [&](int) { detail::gated_norm_backward(gpu.stream, scratch, y, in, {}); });
}

void measure_model(Gpu& gpu, const std::string& name) {
  const auto c = llama_preset(name);
  const AttentionShape shape{.heads = c.heads, .kv_heads = c.kv_heads, .head_size = c.width / c.heads};
  start_table(name + " on " + gpu.backend.info().name);
  measure_norm(gpu, c.width);
  measure_rope(gpu, shape);
  measure_activations(gpu, c.mlp_width);
  measure_rounding(gpu, c.mlp_width);
  measure_vocabulary(gpu, c.vocabulary, c.width);
  measure_projection(gpu, {"QKV", c.width, c.width + 2 * shape.kv_width(), true});
  measure_projection(gpu, {"attention output", c.width, c.width, false, true});
  measure_projection(gpu, {"gate and up", c.width, 2 * c.mlp_width});
  measure_projection(gpu, {"down", c.mlp_width, c.width, false, true});
  measure_projection(gpu, {"head, 4096 tokens", c.width, c.vocabulary, false, false, loss_tokens});
  measure_attention(gpu, "attention", shape, rows, {0, length, 2 * length, 3 * length, tokens});
  for (const Index longest : {2048, 256}) {
    const std::vector<Token> starts = packed_starts(longest);
    measure_attention(gpu, "attention, " + std::to_string(starts.size() - 1) + " packed samples", shape, rows,
                      starts);
  }
}

}  // namespace
}  // namespace bench

int main() {
  return bench::run([] {
    bench::Gpu gpu(6 * megatrain::GiB);
    for (const char* name : {"qwen2.5-3b", "qwen2.5-7b"}) bench::measure_model(gpu, name);
    bench::start_table("cross-entropy with its gradient, for 4096 tokens, on " + gpu.backend.info().name);
    for (const megatrain::Index vocabulary : {151'936, 201'088, 248'320})
      bench::measure_loss(gpu, vocabulary);
    bench::start_table("qwen3.5-9b on " + gpu.backend.info().name);
    // The spans have 32 chunks, as in a `GatedDelta` on this GPU.
    bench::measure_delta_rule(gpu, 8, {16, 32, 128, 128, 32});
    bench::measure_delta_rule(gpu, 1, {16, 32, 128, 128, 32});
    bench::measure_around_delta_rule(gpu, {16, 32, 128, 128});
  });
}
