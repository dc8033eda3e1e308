// A layer that is one of several types, so that one stack can interleave them.
#pragma once

#include <utility>
#include <variant>
#include <vector>

#include "megatrain/layers/layer.hpp"

namespace megatrain {

/// Passes every member of the `Layer` concept on to the layer that it holds:
///
///     Stack<OneOf<GptBlock, MyLayer>> stack{"layers.{}.", {gpt, mine, gpt}};
///
/// Blocks that differ only in their parts need no `OneOf`: a `Block` takes a variant of parts.
template <detail::CheckedLayer... Layers>
struct OneOf {
  std::variant<Layers...> layer;

  template <class L>
    requires(std::same_as<L, Layers> || ...)
  OneOf(L chosen) : layer(std::move(chosen)) {}

  [[nodiscard]] std::vector<Param> params() const {
    return std::visit([](const auto& chosen) -> std::vector<Param> { return chosen.params(); }, layer);
  }

  [[nodiscard]] std::vector<Column> columns() const {
    return std::visit([](const auto& chosen) { return columns_of(chosen); }, layer);
  }

  [[nodiscard]] Index auxiliary_size() const {
    return std::visit([](const auto& chosen) { return detail::auxiliary_size(chosen); }, layer);
  }

  [[nodiscard]] bool needs_whole_step() const {
    return std::visit([](const auto& chosen) { return detail::needs_whole_step(chosen); }, layer);
  }

  [[nodiscard]] bool has_stages() const {
    return std::visit([](const auto& chosen) { return detail::has_stages(chosen); }, layer);
  }

  [[nodiscard]] bool decodes() const {
    return std::visit([](const auto& chosen) { return detail::decodes(chosen); }, layer);
  }

  template <class Stream, class T>
  void forward(ForwardPass<Stream, T>& pass) const {
    std::visit([&](const auto& chosen) { chosen.forward(pass); }, layer);
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T>& pass) const {
    std::visit([&](const auto& chosen) { chosen.backward(pass); }, layer);
  }
};

}  // namespace megatrain
