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
#include "megatrain/memory/tuning.hpp"

namespace megatrain {

/// Layers of one type, which may differ in their settings.
template <detail::CheckedLayer L>
struct Stack {
  std::string prefix;  ///< Put before each tensor's name. "{}" in it stands for the layer's number.
  std::vector<L> layers;
};

template <detail::CheckedLayer L>
Stack<L> repeat(std::string prefix, const L& layer, Index count) {
  detail::require(count >= 0, "a stack cannot have ", count, " layers");
  return {std::move(prefix), std::vector<L>(static_cast<std::size_t>(count), layer)};
}

/// Its tiles are numbered in order: 0 is the input layer's, 1 to `layers()` the stacks', and the last the
/// head's.
template <detail::CheckedInputLayer Input, detail::CheckedHeadLayer Head, detail::CheckedLayer... Layers>
struct Model {
  Input input;
  std::tuple<Stack<Layers>...> stacks;
  Head head;
  Tuning tuning{};  ///< What is frozen, and what gets adapters.

  Model(Input first, Head last, Stack<Layers>... between)
      : input(std::move(first)), stacks(std::move(between)...), head(std::move(last)) {}

  [[nodiscard]] Index layers() const {
    return std::apply([](const auto&... stack) { return (Index{0} + ... + detail::count(stack.layers)); },
                      stacks);
  }

  /// Calls `f(layer)` for the layer of a tile from 1 to `layers()`.
  template <class F>
  void with_layer(Index tile, F&& f) const {
    Index number = tile - 1;
    for_each_stack([&](const auto& stack) {
      if (number >= 0 && number < detail::count(stack.layers))
        f(stack.layers[static_cast<std::size_t>(number)]);
      number -= detail::count(stack.layers);
    });
  }

  [[nodiscard]] std::vector<Layout> layouts() const {
    std::vector<Layout> all{Layout(input.params())};
    detail::require(all[0].params().size() == 1 && all[0].params()[0].shape.size() == 2 && all[0].size() > 0,
                    "a model's first layer must declare one matrix, with a row per token id");
    for_each_stack([&](const auto& stack) {
      for (std::size_t i = 0; i < stack.layers.size(); ++i) {
        std::string prefix = stack.prefix;
        if (const auto at = prefix.find("{}"); at != std::string::npos)
          prefix.replace(at, 2, std::to_string(i));
        all.emplace_back(stack.layers[i].params(), prefix);
      }
    });
    all.emplace_back(head.params());
    detail::require(
        !head.tied || tuning.token_rows.embedding.empty() ||
            std::ranges::any_of(all.back().params(), &Param::is_token_table),
        "the model's tied head cannot use trained token rows: it declares no parameter with is_token_table");
    return tune(std::move(all), tuning);
  }

  [[nodiscard]] Index vocabulary() const { return input.params().at(0).shape.at(0); }
  [[nodiscard]] Index width() const { return input.params().at(0).shape.at(1); }

  /// A tied weight counts once. Adapters count too.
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

template <class M>
concept CheckedModel = ExplainModel<M>::value;

}  // namespace detail
}  // namespace megatrain
