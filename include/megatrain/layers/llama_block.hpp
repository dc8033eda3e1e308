// The block of Llama, Mistral and Qwen:
//
//   middle = x + attention(RoPE(RMSNorm(x)))        y = middle + SwiGLU(RMSNorm(middle))
//
// Names and shapes are Hugging Face's. Queries, keys and values lie side by side, as do gate and up, so each
// group is one matrix product.
#pragma once

#include <cstdint>
#include <vector>

#include "megatrain/layers/block.hpp"
#include "megatrain/layers/layer.hpp"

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
  void forward(ForwardPass<Stream, T>& pass) const {
    block(pass).forward(pass.output);
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T>& pass) const {
    block(pass).backward(parts(pass.grads), pass.output_grad, pass.input_grad);
  }

 private:
  // clang-format off
  enum : std::uint8_t {
    gain1, q, k, v, q_bias, k_bias, v_bias, q_gain, k_gain, out, out_bias,
    gain2, gate, up, gate_bias, up_bias, down, down_bias,
  };
  // clang-format on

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
  detail::Block<detail::BlockKind::llama, Stream, T> block(Pass<Stream, T>& pass) const {
    return {
        pass, {attention, mlp_width, {NormKind::rms, norm_epsilon}, long_context, rope}, parts(pass.weights)};
  }
};

static_assert(Layer<LlamaBlock>);

}  // namespace megatrain
