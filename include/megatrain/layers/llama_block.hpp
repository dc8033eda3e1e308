// The block of Llama, Mistral and Qwen:
//
//   middle = x + attention(RoPE(RMSNorm(x)))        y = middle + SwiGLU(RMSNorm(middle))
//
// Names and shapes are Hugging Face's. Queries, keys and values lie side by side, as do gate and up, so each
// group is one matrix product.
#pragma once

#include <cstdint>
#include <vector>

#include "megatrain/layers/layer.hpp"
#include "megatrain/layers/long_block.hpp"
#include "megatrain/ops/attention.hpp"
#include "megatrain/ops/linear.hpp"
#include "megatrain/ops/norm.hpp"
#include "megatrain/ops/rope.hpp"
#include "megatrain/ops/swiglu.hpp"

namespace megatrain {

struct LlamaBlock {
  Index width = 0;
  AttentionShape attention{};
  Index mlp_width = 0;
  Rope rope{};
  float norm_epsilon = 1e-5F;
  bool qkv_bias = false;
  bool output_bias = false;  ///< On attention's last projection.
  bool mlp_bias = false;
  bool qk_norm = false;  ///< RMSNorm on each head of the queries and keys, before RoPE.
  float init_deviation = 0.02F;
  float output_init_deviation = 0.02F;  ///< For the two projections that add to the residual stream.
  LongContext long_context{};

  [[nodiscard]] std::vector<Param> params() const {
    detail::require(width > 0 && mlp_width > 0, "Llama block: widths ", width, " and ", mlp_width,
                    " must be positive");
    detail::check_attention(attention);
    const Index q_width = attention.query_width();
    const Index kv_width = attention.kv_width();
    detail::check_long_context(long_context);
    const Init inner = Init::normal(init_deviation);
    const Init outer = Init::normal(output_init_deviation);
    constexpr bool joined = true;
    return {
        {"input_layernorm.weight", {width}, Init::ones()},
        {"self_attn.q_proj.weight", {q_width, width}, inner},
        {"self_attn.k_proj.weight", {kv_width, width}, inner, joined},
        {"self_attn.v_proj.weight", {kv_width, width}, inner, joined},
        {"self_attn.q_proj.bias", {qkv_bias ? q_width : 0}},
        {"self_attn.k_proj.bias", {qkv_bias ? kv_width : 0}, Init::zeros(), joined},
        {"self_attn.v_proj.bias", {qkv_bias ? kv_width : 0}, Init::zeros(), joined},
        {"self_attn.q_norm.weight", {qk_norm ? attention.head_size : 0}, Init::ones()},
        {"self_attn.k_norm.weight", {qk_norm ? attention.head_size : 0}, Init::ones()},
        {"self_attn.o_proj.weight", {width, q_width}, outer},
        {"self_attn.o_proj.bias", {output_bias ? width : 0}},
        {"post_attention_layernorm.weight", {width}, Init::ones()},
        {"mlp.gate_proj.weight", {mlp_width, width}, inner},
        {"mlp.up_proj.weight", {mlp_width, width}, inner, joined},
        {"mlp.gate_proj.bias", {mlp_bias ? mlp_width : 0}},
        {"mlp.up_proj.bias", {mlp_bias ? mlp_width : 0}, Init::zeros(), joined},
        {"mlp.down_proj.weight", {width, mlp_width}, outer},
        {"mlp.down_proj.bias", {mlp_bias ? width : 0}},
    };
  }

  template <class Stream, class T>
  void forward(Forward<Stream, T>& pass) const {
    if (long_context.applies(pass.sequences)) return tiled(pass).forward(pass.output);
    const auto a = activations(pass);
    const auto activated = pass.temporary(mlp_width);
    swiglu(pass.stream, activated, a.gate_up);
    linear(pass.stream, pass.output, activated, pass.weights[down], pass.weights[down_bias], a.middle);
  }

  template <class Stream, class T>
  void backward(Backward<Stream, T>& pass) const {
    if (long_context.applies(pass.sequences))
      return tiled(pass).backward(parts(pass.grads), pass.output_grad, pass.input_grad);
    const auto a = activations(pass);
    mlp_backward(pass, a);
    self_attention_backward(pass, a);
  }

 private:
  // clang-format off
  enum : std::uint8_t {
    gain1, q, k, v, q_bias, k_bias, v_bias, q_gain, k_gain, out, out_bias,
    gain2, gate, up, gate_bias, up_bias, down, down_bias,
  };
  // clang-format on

  template <class T>
  struct Activations {
    RopeAngles angles;
    Matrix<T> attention_input;
    Qkv<T> projected;  // Before the heads' norm. Without one, it is `turned`.
    Qkv<T> turned;
    Attended<T> attended;
    Matrix<T> middle, mlp_input, gate_up;
  };

  [[nodiscard]] Norm norm() const { return {NormKind::rms, norm_epsilon}; }
  [[nodiscard]] Index qk_width() const { return attention.query_width() + attention.kv_width(); }
  [[nodiscard]] Index qkv_width() const { return qk_width() + attention.kv_width(); }

  /// `qkv` with its queries and keys taken from the front of `qk`.
  template <class T>
  [[nodiscard]] Qkv<T> with_qk(Qkv<T> qkv, Matrix<T> qk) const {
    return {qk.slice_cols(0, qkv.q.cols), qk.slice_cols(qkv.q.cols, qkv.k.cols), qkv.v};
  }

  template <class T>
  static detail::BlockParts<T> parts(const Tile<T>& t) {
    return {.norm1 = {t[gain1]},
            .qkv = {t.joined(q, v), t.joined(q_bias, v_bias)},
            .out = {t[out], t[out_bias]},
            .norm2 = {t[gain2]},
            .up = {t.joined(gate, up), t.joined(gate_bias, up_bias)},
            .down = {t[down], t[down_bias]},
            .q_gain = t[q_gain],
            .k_gain = t[k_gain]};
  }

  template <class Stream, class T>
  detail::LongBlock<detail::BlockKind::llama, Stream, T> tiled(Pass<Stream, T>& pass) const {
    return {pass, long_context, {attention, mlp_width, norm(), rope}, parts(pass.weights)};
  }

  /// All that comes before the last activation, computed or taken from what was saved.
  template <class Stream, class T>
  Activations<T> activations(Pass<Stream, T>& pass) const {
    Stream& stream = pass.stream;
    const auto& w = pass.weights;
    Activations<T> a{};
    a.angles = rope_angles(stream, pass.scratch, rope, pass.sequences.positions, attention.head_size);
    a.attention_input = pass.temporary(width);
    normalize(stream, norm(), a.attention_input, pass.input, w[gain1]);

    const auto qkv = pass.keep(2, qkv_width());
    if (qkv.missing) linear(stream, qkv.value, a.attention_input, w.joined(q, v), w.joined(q_bias, v_bias));
    const auto qk = qk_norm ? pass.temporary(qk_width()) : qkv.value.slice_cols(0, qk_width());
    a.projected = split_qkv(qkv.value, attention);
    a.turned = with_qk(a.projected, qk);
    if (qk_norm) {
      normalize(stream, norm(), a.turned.q, a.projected.q, w[q_gain]);
      normalize(stream, norm(), a.turned.k, a.projected.k, w[k_gain]);
    }
    if (qkv.missing || qk_norm) megatrain::rope(stream, qk, a.angles);

    const auto heads_out = pass.keep(1, attention.query_width());
    a.attended = {heads_out.value, pass.template keep<float>(1, attention.heads).value};
    if (heads_out.missing)
      megatrain::attention(stream, pass.scratch, attention, pass.sequences, a.attended, a.turned);

    const auto middle = pass.keep(3, width);
    a.middle = middle.value;
    if (middle.missing) linear(stream, a.middle, a.attended.out, w[out], w[out_bias], pass.input);
    a.mlp_input = pass.temporary(width);
    normalize(stream, norm(), a.mlp_input, a.middle, w[gain2]);

    const auto gate_up = pass.keep(4, 2 * mlp_width);
    a.gate_up = gate_up.value;
    if (gate_up.missing)
      linear(stream, a.gate_up, a.mlp_input, w.joined(gate, up), w.joined(gate_bias, up_bias));
    return a;
  }

  /// Leaves the gradient of `middle` in `input_grad`. The pass is a copy, so its temporaries end here.
  template <class Stream, class T>
  void mlp_backward(Backward<Stream, T> pass, const Activations<T>& a) const {
    Stream& stream = pass.stream;
    const auto& w = pass.weights;
    const auto& grads = pass.grads;
    const auto activated = pass.temporary(mlp_width);
    const auto branch_grad = pass.temporary(width);
    linear_input_grad(stream, activated, pass.output_grad, w[down]);
    swiglu_backward(stream, a.gate_up, activated);
    linear_weight_grad(stream, pass.scratch, grads[down], grads[down_bias], pass.output_grad, activated);
    linear_weight_grad(stream, pass.scratch, grads.joined(gate, up), grads.joined(gate_bias, up_bias),
                       a.gate_up, a.mlp_input);
    linear_input_grad(stream, branch_grad, a.gate_up, w.joined(gate, up));
    normalize_backward(stream, pass.scratch, norm(), NormGrads<T>{pass.input_grad, grads[gain2]}, branch_grad,
                       a.middle, w[gain2], pass.output_grad);
  }

  template <class Stream, class T>
  void self_attention_backward(Backward<Stream, T> pass, const Activations<T>& a) const {
    Stream& stream = pass.stream;
    const auto& w = pass.weights;
    const auto& grads = pass.grads;
    const auto middle_grad = pass.input_grad;
    const auto heads_grad = pass.temporary(attention.query_width());
    linear_weight_grad(stream, pass.scratch, grads[out], grads[out_bias], middle_grad, a.attended.out);
    linear_input_grad(stream, heads_grad, middle_grad, w[out]);

    const auto qkv_grad = pass.temporary(qkv_width());
    const auto qk_grad = qk_norm ? pass.temporary(qk_width()) : qkv_grad.slice_cols(0, qk_width());
    const auto projected_grad = split_qkv(qkv_grad, attention);
    const auto turned_grad = with_qk(projected_grad, qk_grad);
    attention_backward(stream, pass.scratch, attention, pass.sequences, turned_grad, heads_grad, a.attended,
                       a.turned);
    rope_backward(stream, qk_grad, a.angles);
    if (qk_norm) {
      normalize_backward(stream, pass.scratch, norm(), NormGrads<T>{projected_grad.q, grads[q_gain]},
                         turned_grad.q, a.projected.q, w[q_gain]);
      normalize_backward(stream, pass.scratch, norm(), NormGrads<T>{projected_grad.k, grads[k_gain]},
                         turned_grad.k, a.projected.k, w[k_gain]);
    }

    const auto branch_grad = pass.temporary(width);
    linear_weight_grad(stream, pass.scratch, grads.joined(q, v), grads.joined(q_bias, v_bias), qkv_grad,
                       a.attention_input);
    linear_input_grad(stream, branch_grad, qkv_grad, w.joined(q, v));
    normalize_backward(stream, pass.scratch, norm(), NormGrads<T>{pass.input_grad, grads[gain1]}, branch_grad,
                       pass.input, w[gain1], middle_grad);
  }
};

static_assert(Layer<LlamaBlock>);

}  // namespace megatrain
