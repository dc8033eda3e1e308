// Llama, and the families that share its block: SmolLM2, Mistral, Qwen2 and Qwen3.
#pragma once

#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "megatrain/layers/embedding.hpp"
#include "megatrain/layers/llama_block.hpp"
#include "megatrain/layers/loss_head.hpp"
#include "megatrain/layers/model.hpp"
#include "megatrain/models/init.hpp"

namespace megatrain {

struct LlamaConfig {
  Index vocabulary = 0;
  Index width = 0;
  Index layers = 0;
  Index heads = 0;
  Index kv_heads = 0;   ///< 0 means as many as `heads`.
  Index head_size = 0;  ///< 0 means width / heads.
  Index mlp_width = 0;
  Index positions = 2048;  ///< The context that the model is meant for. Longer sequences still work.
  Rope rope{};
  float norm_epsilon = 1e-5F;
  bool tied = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  std::vector<Index> windows{};  ///< Each layer's sliding window, 0 for none. Empty means none anywhere.
  float init_deviation = 0.02F;
  std::optional<Token> padding_token{};  ///< See `TokenEmbedding`.
};

using LlamaModel = Model<TokenEmbedding, LossHead, LlamaBlock>;

inline LlamaModel make_model(const LlamaConfig& c) {
  detail::require(c.heads > 0 && (c.head_size > 0 || c.width % c.heads == 0), c.heads,
                  " heads do not divide the width ", c.width);
  detail::require(c.windows.empty() || detail::count(c.windows) == c.layers, "the model has ", c.layers,
                  " layers, but ", c.windows.size(), " sliding windows");
  const LlamaBlock block{.width = c.width,
                         .attention = {.heads = c.heads,
                                       .kv_heads = c.kv_heads > 0 ? c.kv_heads : c.heads,
                                       .head_size = c.head_size > 0 ? c.head_size : c.width / c.heads},
                         .mlp_width = c.mlp_width,
                         .rope = c.rope,
                         .norm_epsilon = c.norm_epsilon,
                         .qkv_bias = c.qkv_bias,
                         .output_bias = c.output_bias,
                         .mlp_bias = c.mlp_bias,
                         .qk_norm = c.qk_norm,
                         .init_deviation = c.init_deviation,
                         .output_init_deviation = detail::output_deviation(c.init_deviation, c.layers)};
  auto blocks = repeat("model.layers.{}.", block, c.layers);
  for (std::size_t i = 0; i < c.windows.size(); ++i) blocks.layers[i].attention.window = c.windows[i];
  return {TokenEmbedding{.vocabulary = c.vocabulary,
                         .width = c.width,
                         .init_deviation = c.init_deviation,
                         .padding_token = c.padding_token},
          LossHead{.vocabulary = c.vocabulary,
                   .width = c.width,
                   .norm = {NormKind::rms, c.norm_epsilon},
                   .tied = c.tied,
                   .init_deviation = c.init_deviation},
          std::move(blocks)};
}

}  // namespace megatrain
