// The one type of model that all families compose, so that a program compiles its trainer once for all.
#pragma once

#include <concepts>
#include <variant>

#include "megatrain/layers/one_of.hpp"
#include "megatrain/models/gpt.hpp"
#include "megatrain/models/llama.hpp"

namespace megatrain {

/// Every type of block that some family uses. Families that differ only in their parts' settings share one.
using AnyBlock = OneOf<DenseBlock, SparseBlock, DeltaBlock, SparseDeltaBlock>;

/// Its first stack is empty unless the model learns its positions.
using LanguageModel = Model<TokenEmbedding, LossHead, PositionEmbedding, AnyBlock>;

namespace detail {

template <class Facade>
Stack<AnyBlock> in_parts(const Stack<Facade>& stack) {
  Stack<AnyBlock> blocks{stack.prefix, {}};
  for (const Facade& layer : stack.layers) blocks.layers.emplace_back(layer.block());
  return blocks;
}

/// Calls `f` with the mixer or feed-forward part of each block that has one of this type.
template <class Part, class AnyModel, class F>
void for_each_part(AnyModel& model, F f) {
  const auto visit = [&](auto& block) {
    if constexpr (std::same_as<decltype(block.mixer), Part>) f(block.mixer);
    if constexpr (std::same_as<decltype(block.feed_forward), Part>) f(block.feed_forward);
  };
  for (auto& block : std::get<1>(model.stacks).layers) std::visit(visit, block.layer);
}

}  // namespace detail

/// The size of its widest attention heads.
inline Index widest_head(const LanguageModel& model) {
  Index widest = 0;
  detail::for_each_part<Attention>(
      model, [&](const Attention& a) { widest = detail::greater(widest, a.shape.head_size); });
  return widest;
}

/// The size of its narrowest attention heads, or 0 if it has no attention.
inline Index narrowest_head(const LanguageModel& model) {
  Index narrowest = 0;
  detail::for_each_part<Attention>(model, [&](const Attention& a) {
    if (narrowest == 0 || a.shape.head_size < narrowest) narrowest = a.shape.head_size;
  });
  return narrowest;
}

inline LanguageModel language_model(const GptModel& model) {
  LanguageModel same{model.input, model.head, std::get<0>(model.stacks),
                     detail::in_parts(std::get<1>(model.stacks))};
  same.tuning = model.tuning;
  return same;
}

inline LanguageModel language_model(const LlamaModel& model) {
  LanguageModel same{model.input, model.head, {}, detail::in_parts(std::get<0>(model.stacks))};
  same.tuning = model.tuning;
  return same;
}

}  // namespace megatrain
