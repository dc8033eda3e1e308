// The pieces in which a batch goes through a model. A micro-batch is the sequences that a layer computes at
// once. A wave is the micro-batches that all pass one layer before the next layer is bound.
#pragma once

#include <span>

#include "megatrain/core/attention.hpp"
#include "megatrain/core/pass_columns.hpp"
#include "megatrain/engine/step/staged_images.hpp"

namespace megatrain::detail {

/// Views of one micro-batch's inputs on the device. They are valid until the next batch is staged.
struct MicroBatch {
  Index first_token = 0;  // Its place in this rank's shard of the batch.
  Sequences sequences{};
  DeviceView<const Token> tokens{};
  DeviceView<const Token> weight_rows{};    // Each token's row in the table's weights, as they are bound.
  DeviceView<const Token> gradient_rows{};  // Each token's row in the table's gradient, as it is bound.
  DeviceView<const Token> targets{};
  DeviceView<const Token> target_rows{};   // See `LossPass::target_rows`.
  DeviceView<const float> loss_weights{};  // It is empty if the tokens have no weights.
  PassColumns columns{};                   // They have their values only while its wave is under way.
  StagedImages images{};                   // So do these.
};

using Wave = std::span<const MicroBatch>;

inline Index wave_tokens(Wave wave) {
  return wave.back().first_token + wave.back().sequences.tokens() - wave.front().first_token;
}

// The inputs of a wave's micro-batches lie end to end on the device. So the two functions below only have to
// lengthen the views of the first micro-batch.

/// The result does not say where samples start.
inline Sequences wave_sequences(Wave wave) {
  const Sequences& first = wave.front().sequences;
  const Index tokens = wave_tokens(wave);
  return {.count = tokens / first.length,
          .length = first.length,
          .positions = {first.positions.data, tokens},
          .padding = {first.padding.data, first.padding.empty() ? 0 : tokens}};
}

inline PassColumns wave_columns(Wave wave) { return wave.front().columns.slice_rows(0, wave_tokens(wave)); }

}  // namespace megatrain::detail
