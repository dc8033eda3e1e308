// The one type of model that all families compose, so that a program compiles its trainer once for all.
#pragma once

#include "megatrain/layers/one_of.hpp"
#include "megatrain/models/gpt.hpp"
#include "megatrain/models/llama.hpp"

namespace megatrain {

/// Every type of block that some family uses. Families that differ only in their parts' settings share one.
using AnyBlock = OneOf<DenseBlock, SparseBlock>;

/// Its first stack is empty unless the model learns its positions.
using LanguageModel = Model<TokenEmbedding, LossHead, PositionEmbedding, AnyBlock>;

namespace detail {

template <class Facade>
Stack<AnyBlock> in_parts(const Stack<Facade>& stack) {
  Stack<AnyBlock> blocks{stack.prefix, {}};
  for (const Facade& layer : stack.layers) blocks.layers.emplace_back(layer.block());
  return blocks;
}

}  // namespace detail

inline LanguageModel language_model(const GptModel& model) {
  return {model.input, model.head, std::get<0>(model.stacks), detail::in_parts(std::get<1>(model.stacks))};
}

inline LanguageModel language_model(const LlamaModel& model) {
  return {model.input, model.head, {}, detail::in_parts(std::get<0>(model.stacks))};
}

}  // namespace megatrain
