// The one type of model that all families compose, so that a program compiles its trainer once for all.
#pragma once

#include <algorithm>
#include <concepts>
#include <variant>
#include <vector>

#include "megatrain/layers/one_of.hpp"
#include "megatrain/layers/vision/patch_embedding.hpp"
#include "megatrain/layers/vision/projector.hpp"
#include "megatrain/models/gpt.hpp"
#include "megatrain/models/llama.hpp"

namespace megatrain {

// These two lists name every part that some family uses. A new part is one more entry.
using AnyMixer = std::variant<NoPart, Attention, GatedDelta, Mamba2, LatentAttention>;
using AnyFeedForward = std::variant<NoPart, Mlp, Experts>;

/// A block whose parts are chosen at run time. Any `Block` of the listed parts converts to it:
///
///     AnyBlock block = LlamaBlock{...}.block();
///     block.feed_forward = experts;
///     std::get<Attention>(block.mixer).shape.window = 128;
using AnyBlock = Block<AnyMixer, AnyFeedForward>;

using AnyTowerLayer = OneOf<PatchEmbedding, AnyBlock, Projector>;

/// `input.tower` is empty unless the model takes images. The stack of `PositionEmbedding` is empty unless the
/// model learns its positions, as GPT-2 does.
using LanguageModel = Model<WithTower<TokenEmbedding, AnyTowerLayer>, LossHead, PositionEmbedding, AnyBlock>;

/// The blocks of the model's text, from the first layer to the last.
inline std::vector<AnyBlock>& blocks_of(LanguageModel& model) { return std::get<1>(model.stacks).layers; }
inline const std::vector<AnyBlock>& blocks_of(const LanguageModel& model) {
  return std::get<1>(model.stacks).layers;
}

namespace detail {

/// Turns a stack of `GptBlock` or `LlamaBlock` into the same layers as `AnyBlock`.
template <class Facade>
Stack<AnyBlock> as_any_blocks(const Stack<Facade>& stack) {
  Stack<AnyBlock> blocks{stack.prefix, {}};
  for (const Facade& layer : stack.layers) blocks.layers.push_back(layer.block());
  return blocks;
}

/// Calls `use(part)` for each mixer or feed-forward part of type `Part` in a `LanguageModel`.
template <class Part, class MaybeConstModel, class Use>
void for_each_part(MaybeConstModel& model, Use use) {
  const auto use_if_wanted = [&]<class Held>([[maybe_unused]] Held& part) {
    if constexpr (std::same_as<const Held, const Part>) use(part);
  };
  for (auto& block : blocks_of(model)) {
    std::visit(use_if_wanted, block.mixer);
    std::visit(use_if_wanted, block.feed_forward);
  }
}

/// Returns the shape of each of the model's attention layers.
inline std::vector<AttentionShape> attention_shapes(const LanguageModel& model) {
  std::vector<AttentionShape> shapes;
  const auto add = [&](const auto& attention) { shapes.push_back(attention.shape); };
  for_each_part<Attention>(model, add);
  for_each_part<LatentAttention>(model, add);
  return shapes;
}

}  // namespace detail

/// The size of the model's widest attention heads, or 0 if it has no attention.
inline Index widest_head(const LanguageModel& model) {
  const std::vector<AttentionShape> shapes = detail::attention_shapes(model);
  return shapes.empty() ? 0 : std::ranges::max(shapes, {}, &AttentionShape::widest_size).widest_size();
}

/// The size of the model's narrowest attention heads, or 0 if it has no attention.
inline Index narrowest_head(const LanguageModel& model) {
  const std::vector<AttentionShape> shapes = detail::attention_shapes(model);
  return shapes.empty() ? 0 : std::ranges::min(shapes, {}, &AttentionShape::widest_size).widest_size();
}

/// Whether fused attention can take packed samples as they lie, in all of the model's layers.
inline bool suits_ragged_kernels(const LanguageModel& model) {
  return std::ranges::all_of(detail::attention_shapes(model), &AttentionShape::suits_ragged_kernels);
}

/// The most tokens that a sequence may have because of `LatentAttention::index_top_k`, or 0 for any number.
inline Index longest_indexed_sequence(const LanguageModel& model) {
  Index longest = 0;
  detail::for_each_part<LatentAttention>(model, [&](const LatentAttention& attention) {
    if (attention.index_top_k > 0 && (longest == 0 || attention.index_top_k < longest))
      longest = attention.index_top_k;
  });
  return longest;
}

/// The same model, with the same tensors and tuning, as a `LanguageModel`.
inline LanguageModel language_model(const GptModel& model) {
  LanguageModel same{model.input, model.head, std::get<0>(model.stacks),
                     detail::as_any_blocks(std::get<1>(model.stacks))};
  same.tuning = model.tuning;
  return same;
}

inline LanguageModel language_model(const LlamaModel& model) {
  LanguageModel same{model.input, model.head, {}, detail::as_any_blocks(std::get<0>(model.stacks))};
  same.tuning = model.tuning;
  return same;
}

}  // namespace megatrain
