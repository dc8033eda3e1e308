// Builds GPT-2, or a model of its kind, from a few sizes. io/families/gpt2.hpp has the formula.
#pragma once

#include "megatrain/layers/embedding.hpp"
#include "megatrain/layers/gpt_block.hpp"
#include "megatrain/layers/loss_head.hpp"
#include "megatrain/layers/model.hpp"
#include "megatrain/models/init.hpp"

namespace megatrain {

/// The defaults are those of the smallest GPT-2:
///
///     const GptModel model = make_model(GptConfig{.width = 1024, .layers = 24, .heads = 16});
struct GptConfig {
  Index vocabulary = 50257;
  Index positions = 1024;
  Index width = 768;
  Index layers = 12;
  Index heads = 12;
  Index mlp_width = 0;  ///< 0 means four times the width.
  float norm_epsilon = 1e-5F;
  bool tied = true;  ///< The head uses the embedding's table.
  float init_deviation = 0.02F;
};

using GptModel = Model<TokenEmbedding, LossHead, PositionEmbedding, GptBlock>;

inline GptModel make_model(const GptConfig& config) {
  const GptBlock block{
      .width = config.width,
      .heads = config.heads,
      .mlp_width = config.mlp_width > 0 ? config.mlp_width : 4 * config.width,
      .norm_epsilon = config.norm_epsilon,
      .init_deviation = config.init_deviation,
      .output_init_deviation = detail::output_deviation(config.init_deviation, config.layers)};
  return {
      TokenEmbedding{config.vocabulary, config.width, "transformer.wte.weight", config.init_deviation},
      LossHead{.vocabulary = config.vocabulary,
               .width = config.width,
               .norm = {NormKind::layer, config.norm_epsilon},
               .tied = config.tied,
               .norm_name = "transformer.ln_f",
               .init_deviation = config.init_deviation},
      repeat("transformer.wpe.", PositionEmbedding{config.positions, config.width, config.init_deviation}, 1),
      repeat("transformer.h.{}.", block, config.layers)};
}

}  // namespace megatrain
