// A model: a first layer, a compile-time sequence of stacks of layers, and a head.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "megatrain/layers/layer.hpp"
#include "megatrain/layers/tower.hpp"
#include "megatrain/memory/tuning.hpp"

namespace megatrain {

/// Consecutive layers of one type, which may differ in their settings.
template <detail::CheckedLayer L>
struct Stack {
  /// This goes before the name of each tensor. A "{}" in it stands for the layer's number in the stack.
  std::string prefix;
  std::vector<L> layers;
};

/// A stack of `count` copies of a layer. Each copy gets weights of its own.
template <detail::CheckedLayer L>
Stack<L> repeat(std::string prefix, const L& layer, Index count) {
  detail::require(count >= 0, "a stack cannot have ", count, " layers");
  return {std::move(prefix), std::vector<L>(static_cast<std::size_t>(count), layer)};
}

namespace detail {

inline std::string layer_prefix(std::string stack_prefix, std::size_t number) {
  const std::size_t placeholder = stack_prefix.find("{}");
  if (placeholder != std::string::npos) stack_prefix.replace(placeholder, 2, std::to_string(number));
  return stack_prefix;
}

inline Layout input_layout(std::vector<Param> params) {
  Layout layout(std::move(params));
  require(layout.params().size() == 1 && layout.params()[0].shape.size() == 2 && layout.size() > 0,
          "a model's first layer must declare one matrix, with a row per token id");
  return layout;
}

inline Layout head_layout(std::vector<Param> params, bool tied, const Tuning& tuning) {
  Layout layout(std::move(params));
  const bool is_given_trained_rows = tied && !tuning.token_rows.embedding.empty();
  require(
      !is_given_trained_rows || std::ranges::any_of(layout.params(), &Param::is_token_table),
      "the model's tied head cannot use trained token rows: it declares no parameter with is_token_table");
  return layout;
}

}  // namespace detail

/// A model is a description, as its layers are. It has no weights, so it is cheap to copy, and a model of any
/// size can be planned on any machine.
///
///   Model model(TokenEmbedding{vocabulary, width}, LossHead{vocabulary, width}, repeat("h.{}.", block, 12));
///
/// Each layer's parameters are one tile. Tile 0 is the input layer's. If that is a `WithTower`, the tiles of
/// its tower come next. Then come those of the stacks in order, and the last is the head's.
template <detail::CheckedInputLayer Input, detail::CheckedHeadLayer Head, detail::CheckedLayer... Layers>
struct Model {
  Input input;
  std::tuple<Stack<Layers>...> stacks;
  Head head;
  Tuning tuning{};  ///< What is frozen, and what gets adapters.

  Model(Input first, Head last, Stack<Layers>... between)
      : input(std::move(first)), stacks(std::move(between)...), head(std::move(last)) {}

  /// The layers of all stacks. The input layer, its tower and the head do not count.
  [[nodiscard]] Index layers() const {
    return std::apply([](const auto&... stack) { return (Index{0} + ... + detail::count(stack.layers)); },
                      stacks);
  }

  /// The layers of the input layer's tower, or 0 if it has none.
  [[nodiscard]] Index tower_layers() const {
    if constexpr (detail::HasTower<Input>) {
      return detail::count(input.tower.layers);
    } else {
      return 0;
    }
  }

  /// Calls `f(layer)` for the layer of any tile but the first and the last.
  template <class F>
  void with_layer(Index tile, F&& f) const {
    if constexpr (detail::HasTower<Input>) {
      if (tile >= 1 && tile <= tower_layers()) f(view_of(input.tower.layers)[tile - 1].layer);
    }
    Index number = tile - 1 - tower_layers();  // It is counted from the start of the stack in hand.
    for_each_stack([&](const auto& stack) {
      if (number >= 0 && number < detail::count(stack.layers))
        f(stack.layers[static_cast<std::size_t>(number)]);
      number -= detail::count(stack.layers);
    });
  }

  /// The layout of each tile, with the `tuning` applied.
  [[nodiscard]] std::vector<Layout> layouts() const {
    std::vector<Layout> all{detail::input_layout(input.params())};
    if constexpr (detail::HasTower<Input>) {
      for (const auto& [prefix, layer] : input.tower.layers)
        all.emplace_back(detail::as_tower_params(layer.params(), prefix, input.tower.projector), prefix);
    }
    for_each_stack([&](const auto& stack) {
      for (std::size_t i = 0; i < stack.layers.size(); ++i)
        all.emplace_back(stack.layers[i].params(), detail::layer_prefix(stack.prefix, i));
    });
    all.push_back(detail::head_layout(head.params(), head.tied, tuning));
    return tune(std::move(all), tuning);
  }

  [[nodiscard]] Index vocabulary() const { return input.params().at(0).shape.at(0); }
  [[nodiscard]] Index width() const { return input.params().at(0).shape.at(1); }

  /// The number of parameters. A tied weight counts once, and adapters count too.
  [[nodiscard]] Index parameters() const {
    Index total = 0;
    for (const Layout& layout : layouts()) total += layout.parameters();
    return total;
  }

 private:
  template <class F>
  void for_each_stack(F f) const {
    std::apply([&](const auto&... stack) { (f(stack), ...); }, stacks);
  }
};

namespace detail {

template <class Input, class Head, class... Layers>
std::true_type is_model(const Model<Input, Head, Layers...>*);
std::false_type is_model(...);

template <class M>
struct ExplainModel : decltype(is_model(static_cast<const M*>(nullptr))) {
  static_assert(ExplainModel::value, "a trainer needs: a Model, such as make_model(config) gives");
};

/// Stops the compiler with a message if `M` is neither a `Model` nor derived from one.
template <class M>
concept CheckedModel = ExplainModel<M>::value;

}  // namespace detail
}  // namespace megatrain
