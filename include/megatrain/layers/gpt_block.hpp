// The GPT-2 block:
//
//   middle = x + attention(LayerNorm(x))        y = middle + MLP(LayerNorm(middle))
//
// Names and shapes are Hugging Face's, whose matrices for this model are stored as [inputs, outputs].
#pragma once

#include <vector>

#include "megatrain/layers/block.hpp"
#include "megatrain/layers/layer.hpp"

namespace megatrain {

/// A layer that is described by a few sizes. To change more than those, edit the result of `block()`.
struct GptBlock {
  Index width = 0;
  Index heads = 0;
  Index mlp_width = 0;
  float norm_epsilon = 1e-5F;
  float init_deviation = 0.02F;
  float output_init_deviation = 0.02F;  ///< For the two projections that add to the residual stream.
  LongContext long_context{};

  /// Returns the same layer as a `Block` of parts, which does the work.
  [[nodiscard]] DenseBlock block() const {
    detail::require(width > 0 && mlp_width > 0, "GPT block: widths ", width, " and ", mlp_width,
                    " must be positive");
    detail::require(heads > 0 && width % heads == 0, "GPT block: ", heads, " heads do not divide the width ",
                    width);
    const Norm norm{NormKind::layer, norm_epsilon};
    const auto conv1d = [](const char* name, Index inputs, Index outputs, float deviation) {
      return Linear{inputs, {{name, outputs}}, /*bias=*/true, Init::normal(deviation), /*transposed=*/true};
    };
    return {.before_mixer = {"ln_1", width, norm},
            .mixer = {.shape = {heads, heads, width / heads},
                      .qkv = conv1d("attn.c_attn", width, 3 * width, init_deviation),
                      .out = conv1d("attn.c_proj", width, width, output_init_deviation)},
            .before_feed_forward = {"ln_2", width, norm},
            .feed_forward = {conv1d("mlp.c_fc", width, mlp_width, init_deviation), Activation::gelu,
                             conv1d("mlp.c_proj", mlp_width, width, output_init_deviation)},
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

static_assert(Layer<GptBlock>);

}  // namespace megatrain
