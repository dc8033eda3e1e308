// GPT-2 and its larger kin.
#pragma once

#include "megatrain/layers/embedding.hpp"
#include "megatrain/layers/gpt_block.hpp"
#include "megatrain/layers/loss_head.hpp"
#include "megatrain/layers/model.hpp"
#include "megatrain/models/init.hpp"

namespace megatrain {

struct GptConfig {
  Index vocabulary = 50257;
  Index positions = 1024;
  Index width = 768;
  Index layers = 12;
  Index heads = 12;
  Index mlp_width = 0;  ///< 0 means four times the width.
  float norm_epsilon = 1e-5F;
  bool tied = true;
  float init_deviation = 0.02F;
};

using GptModel = Model<TokenEmbedding, LossHead, PositionEmbedding, GptBlock>;

inline GptModel make_model(const GptConfig& c) {
  const GptBlock block{.width = c.width,
                       .heads = c.heads,
                       .mlp_width = c.mlp_width > 0 ? c.mlp_width : 4 * c.width,
                       .norm_epsilon = c.norm_epsilon,
                       .init_deviation = c.init_deviation,
                       .output_init_deviation = detail::output_deviation(c.init_deviation, c.layers)};
  return {TokenEmbedding{c.vocabulary, c.width, "transformer.wte.weight", c.init_deviation},
          LossHead{.vocabulary = c.vocabulary,
                   .width = c.width,
                   .norm = {NormKind::layer, c.norm_epsilon},
                   .tied = c.tied,
                   .norm_name = "transformer.ln_f",
                   .init_deviation = c.init_deviation},
          repeat("transformer.wpe.", PositionEmbedding{c.positions, c.width, c.init_deviation}, 1),
          repeat("transformer.h.{}.", block, c.layers)};
}

}  // namespace megatrain
