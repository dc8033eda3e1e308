// The GPT-2 block:
//
//   middle = x + attention(LayerNorm(x))        y = middle + MLP(LayerNorm(middle))
//
// Names and shapes are Hugging Face's, whose matrices for this model are stored as [inputs, outputs].
#pragma once

#include <cstdint>
#include <vector>

#include "megatrain/layers/layer.hpp"
#include "megatrain/layers/long_block.hpp"
#include "megatrain/ops/attention.hpp"
#include "megatrain/ops/gelu.hpp"
#include "megatrain/ops/linear.hpp"
#include "megatrain/ops/norm.hpp"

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
  void forward(Forward<Stream, T>& pass) const {
    if (long_context.applies(pass.sequences)) return tiled(pass).forward(pass.output);
    const auto a = activations(pass);
    const auto activated = pass.temporary(mlp_width);
    gelu(pass.stream, activated, a.expanded);
    linear(pass.stream, pass.output, activated, transposed(pass.weights[down]), pass.weights[down_bias],
           a.middle);
  }

  template <class Stream, class T>
  void backward(Backward<Stream, T>& pass) const {
    if (long_context.applies(pass.sequences))
      return tiled(pass).backward(parts(pass.grads), pass.output_grad, pass.input_grad);
    Stream& stream = pass.stream;
    const auto& w = pass.weights;
    const auto& grads = pass.grads;
    const auto a = activations(pass);
    const auto branch_grad = pass.temporary(width);
    const auto middle_grad = pass.input_grad;
    const Scratch before_mlp = pass.scratch;

    const auto activated = pass.temporary(mlp_width);
    linear_input_grad(stream, activated, pass.output_grad, transposed(w[down]));
    gelu_backward(stream, a.expanded, activated);
    linear_weight_grad(stream, pass.scratch, transposed(grads[down]), grads[down_bias], pass.output_grad,
                       activated);
    linear_weight_grad(stream, pass.scratch, transposed(grads[up]), grads[up_bias], a.expanded, a.mlp_input);
    linear_input_grad(stream, branch_grad, a.expanded, transposed(w[up]));
    normalize_backward(stream, pass.scratch, norm(), NormGrads<T>{middle_grad, grads[gain2], grads[bias2]},
                       branch_grad, a.middle, w[gain2], pass.output_grad);

    pass.scratch = before_mlp;
    const auto qkv_grad = pass.temporary(3 * width);
    linear_weight_grad(stream, pass.scratch, transposed(grads[out]), grads[out_bias], middle_grad,
                       a.attended.out);
    linear_input_grad(stream, branch_grad, middle_grad, transposed(w[out]));
    attention_backward(stream, pass.scratch, shape(), pass.sequences, split_qkv(qkv_grad, shape()),
                       branch_grad, a.attended, a.qkv);
    linear_weight_grad(stream, pass.scratch, transposed(grads[qkv]), grads[qkv_bias], qkv_grad,
                       a.attention_input);
    linear_input_grad(stream, branch_grad, qkv_grad, transposed(w[qkv]));
    normalize_backward(stream, pass.scratch, norm(),
                       NormGrads<T>{pass.input_grad, grads[gain1], grads[bias1]}, branch_grad, pass.input,
                       w[gain1], middle_grad);
  }

 private:
  enum : std::uint8_t {
    gain1,
    bias1,
    qkv,
    qkv_bias,
    out,
    out_bias,
    gain2,
    bias2,
    up,
    up_bias,
    down,
    down_bias
  };

  template <class T>
  struct Activations {
    Matrix<T> attention_input;
    Qkv<T> qkv;
    Attended<T> attended;
    Matrix<T> middle, mlp_input, expanded;
  };

  [[nodiscard]] Norm norm() const { return {NormKind::layer, norm_epsilon}; }
  [[nodiscard]] AttentionShape shape() const { return {heads, heads, width / heads}; }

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
  detail::LongBlock<detail::BlockKind::gpt, Stream, T> tiled(Pass<Stream, T>& pass) const {
    return {pass, long_context, {shape(), mlp_width, norm()}, parts(pass.weights)};
  }

  /// All that comes before the last activation, computed or taken from what was saved.
  template <class Stream, class T>
  Activations<T> activations(Pass<Stream, T>& pass) const {
    Stream& stream = pass.stream;
    const auto& w = pass.weights;
    const auto attention_input = pass.temporary(width);
    normalize(stream, norm(), attention_input, pass.input, w[gain1], w[bias1]);

    const auto projected = pass.keep(2, 3 * width);
    if (projected.missing) linear(stream, projected.value, attention_input, transposed(w[qkv]), w[qkv_bias]);
    const auto heads_in = split_qkv(projected.value, shape());

    const auto heads_out = pass.keep(1, width);
    const Attended<T> attended{heads_out.value, pass.template keep<float>(1, heads).value};
    if (heads_out.missing) attention(stream, pass.scratch, shape(), pass.sequences, attended, heads_in);

    const auto middle = pass.keep(3, width);
    if (middle.missing)
      linear(stream, middle.value, attended.out, transposed(w[out]), w[out_bias], pass.input);
    const auto mlp_input = pass.temporary(width);
    normalize(stream, norm(), mlp_input, middle.value, w[gain2], w[bias2]);

    const auto expanded = pass.keep(4, mlp_width);
    if (expanded.missing) linear(stream, expanded.value, mlp_input, transposed(w[up]), w[up_bias]);
    return {attention_input, heads_in, attended, middle.value, mlp_input, expanded.value};
  }
};

static_assert(Layer<GptBlock>);

}  // namespace megatrain
