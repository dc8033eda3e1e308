// Builds Llama from a few sizes, or a model that has its block, such as SmolLM2, Mistral, Qwen2 and Qwen3.
// io/families/llama.hpp has the formula.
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

/// The shape of such a model:
///
///     make_model(LlamaConfig{.vocabulary = 256, .width = 128, .layers = 4, .heads = 4, .mlp_width = 384});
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
  bool tied = false;  ///< The head uses the embedding's table.
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  std::vector<Index> windows{};  ///< Each layer's sliding window, or 0. If it is empty, no layer has one.
  float init_deviation = 0.02F;
  std::optional<Token> padding_token{};  ///< See `TokenEmbedding`.
};

using LlamaModel = Model<TokenEmbedding, LossHead, LlamaBlock>;

inline LlamaModel make_model(const LlamaConfig& config) {
  detail::require(config.heads > 0 && (config.head_size > 0 || config.width % config.heads == 0),
                  config.heads, " heads do not divide the width ", config.width);
  detail::require(config.windows.empty() || detail::count(config.windows) == config.layers, "the model has ",
                  config.layers, " layers, but ", config.windows.size(), " sliding windows");
  const LlamaBlock block{
      .width = config.width,
      .attention = {.heads = config.heads,
                    .kv_heads = config.kv_heads > 0 ? config.kv_heads : config.heads,
                    .head_size = config.head_size > 0 ? config.head_size : config.width / config.heads},
      .mlp_width = config.mlp_width,
      .rope = config.rope,
      .norm_epsilon = config.norm_epsilon,
      .qkv_bias = config.qkv_bias,
      .output_bias = config.output_bias,
      .mlp_bias = config.mlp_bias,
      .qk_norm = config.qk_norm,
      .init_deviation = config.init_deviation,
      .output_init_deviation = detail::output_deviation(config.init_deviation, config.layers)};
  auto blocks = repeat("model.layers.{}.", block, config.layers);
  for (std::size_t i = 0; i < config.windows.size(); ++i)
    blocks.layers[i].attention.window = config.windows[i];
  return {TokenEmbedding{.vocabulary = config.vocabulary,
                         .width = config.width,
                         .init_deviation = config.init_deviation,
                         .padding_token = config.padding_token},
          LossHead{.vocabulary = config.vocabulary,
                   .width = config.width,
                   .norm = {NormKind::rms, config.norm_epsilon},
                   .tied = config.tied,
                   .init_deviation = config.init_deviation},
          std::move(blocks)};
}

}  // namespace megatrain
