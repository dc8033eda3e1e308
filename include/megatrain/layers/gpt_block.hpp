// The GPT-2 block:
//
//   middle = x + attention(LayerNorm(x))        y = middle + MLP(LayerNorm(middle))
//
// Names and shapes are Hugging Face's, whose matrices for this model are stored as [inputs, outputs].
#pragma once

#include <cstdint>
#include <vector>

#include "megatrain/layers/block.hpp"
#include "megatrain/layers/layer.hpp"

namespace megatrain {

struct GptBlock {
  Index width = 0;
  Index heads = 0;
  Index mlp_width = 0;
  float norm_epsilon = 1e-5F;
  float init_deviation = 0.02F;
  float output_init_deviation = 0.02F;  ///< For the two projections that add to the residual stream.
  LongContext long_context{};

  [[nodiscard]] std::vector<Param> params() const {
    detail::require(width > 0 && mlp_width > 0, "GPT block: widths ", width, " and ", mlp_width,
                    " must be positive");
    detail::require(heads > 0 && width % heads == 0, "GPT block: ", heads, " heads do not divide the width ",
                    width);
    detail::check_long_context(long_context);
    const Init inner = Init::normal(init_deviation);
    const Init outer = Init::normal(output_init_deviation);
    return {
        {"ln_1.weight", {width}, Init::ones()},
        {"ln_1.bias", {width}},
        {"attn.c_attn.weight", {width, 3 * width}, inner},
        {"attn.c_attn.bias", {3 * width}},
        {"attn.c_proj.weight", {width, width}, outer},
        {"attn.c_proj.bias", {width}},
        {"ln_2.weight", {width}, Init::ones()},
        {"ln_2.bias", {width}},
        {"mlp.c_fc.weight", {width, mlp_width}, inner},
        {"mlp.c_fc.bias", {mlp_width}},
        {"mlp.c_proj.weight", {mlp_width, width}, outer},
        {"mlp.c_proj.bias", {width}},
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
    gain1, bias1, qkv, qkv_bias, out, out_bias,
    gain2, bias2, up, up_bias, down, down_bias,
  };
  // clang-format on

  template <class T>
  static detail::BlockParts<T> parts(const Tile<T>& t) {
    return {.norm1 = {t[gain1], t[bias1]},
            .qkv = {t[qkv], t[qkv_bias]},
            .out = {t[out], t[out_bias]},
            .norm2 = {t[gain2], t[bias2]},
            .up = {t[up], t[up_bias]},
            .down = {t[down], t[down_bias]}};
  }

  template <class Stream, class T>
  detail::Block<detail::BlockKind::gpt, Stream, T> block(Pass<Stream, T>& pass) const {
    return {pass,
            {{heads, heads, width / heads}, mlp_width, {NormKind::layer, norm_epsilon}, long_context},
            parts(pass.weights)};
  }
};

static_assert(Layer<GptBlock>);

}  // namespace megatrain
