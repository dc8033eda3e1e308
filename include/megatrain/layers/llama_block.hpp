// The block of Llama, Mistral and Qwen:
//
//   middle = x + attention(RoPE(RMSNorm(x)))        y = middle + SwiGLU(RMSNorm(middle))
//
// Names and shapes are Hugging Face's. Queries, keys and values lie side by side, as do gate and up, so each
// of the two sets takes one matrix multiplication.
#pragma once

#include <vector>

#include "megatrain/layers/block.hpp"
#include "megatrain/layers/layer.hpp"

namespace megatrain {

/// A layer that is described by a few sizes. To change more than those, edit the result of `block()`.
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

  /// Returns the same layer as a `Block` of parts, which does the work.
  [[nodiscard]] DenseBlock block() const {
    detail::require(width > 0 && mlp_width > 0, "Llama block: widths ", width, " and ", mlp_width,
                    " must be positive");
    const Norm norm{NormKind::rms, norm_epsilon};
    const Init inner = Init::normal(init_deviation);
    const Init outer = Init::normal(output_init_deviation);
    const Index q_width = attention.query_width();
    const Index kv_width = attention.kv_width();
    const Index normed_head = qk_norm ? attention.head_size : 0;
    const Linear qkv{
        width,
        {{"self_attn.q_proj", q_width}, {"self_attn.k_proj", kv_width}, {"self_attn.v_proj", kv_width}},
        qkv_bias,
        inner};
    return {.before_mixer = {"input_layernorm", width, norm},
            .mixer = {.shape = attention,
                      .qkv = qkv,
                      .q_norm = {"self_attn.q_norm", normed_head, norm},
                      .k_norm = {"self_attn.k_norm", normed_head, norm},
                      .rope = rope,
                      .out = {q_width, {{"self_attn.o_proj", width}}, output_bias, outer}},
            .before_feed_forward = {"post_attention_layernorm", width, norm},
            .feed_forward =
                {.up = {width, {{"mlp.gate_proj", mlp_width}, {"mlp.up_proj", mlp_width}}, mlp_bias, inner},
                 .activation = Activation::swiglu,
                 .down = {mlp_width, {{"mlp.down_proj", width}}, mlp_bias, outer}},
            .long_context = long_context};
  }

  [[nodiscard]] std::vector<Param> params() const { return block().params(); }
  static bool decodes() { return true; }

  template <class Stream, class T>
  void forward(ForwardPass<Stream, T>& pass) const {
    block().forward(pass);
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T>& pass) const {
    block().backward(pass);
  }
};

static_assert(Layer<LlamaBlock>);

}  // namespace megatrain
