// A tower is the vision model of a vision-language model. It turns the patches of images into tokens.
#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/core/image.hpp"
#include "megatrain/layers/layer.hpp"

namespace megatrain {

struct TowerShape {
  PatchGrid grid{};
  Index width = 0;  ///< The width of a patch's hidden state.
  /// The number of the tower's results: see `PassImages::feature`. Feature 0 replaces the embeddings of the
  /// images' tokens. Each later feature k is added to those tokens after the first k layers of the text.
  Index features = 1;
  Index fixed_side = 0;    ///< If it is not 0, every image must be a square of so many pixels a side.
  Index longest_side = 0;  ///< If it is not 0, no side of an image may have more pixels.
};

/// A tower's layers are `Layer`s whose rows are patches. Their `pass.sequences` are one row, in which each
/// image is a sample, and `pass.images` has the rest:
///
/// - The first layer ignores its input, and embeds `pass.images.pixels`. It need not set its input's
///   gradient.
/// - A *projector* sets one of the features from its input, and passes that input on.
/// - Nothing reads the last layer's output, so the gradient of that is zero.
///
/// No such layer may have stages, columns or auxiliary sums. Its parameters are frozen unless a `Tuning`
/// names them.
template <detail::CheckedLayer L>
struct Tower {
  struct NamedLayer {
    std::string prefix;  ///< This goes before the name of each of the layer's tensors.
    L layer;
  };

  TowerShape shape{};
  std::vector<NamedLayer> layers{};  ///< Without any, the model has no tower.
  /// The tensors whose names start with one of these are what a `Tuning` means by "projector".
  std::vector<std::string> projector{};

  [[nodiscard]] bool empty() const { return layers.empty(); }
};

/// An input layer that takes images too.
///
///   WithTower<TokenEmbedding, MyLayer> input(TokenEmbedding{vocabulary, width});
///   input.tower = {.shape = shape, .layers = {{"patches.", first}, {"projector.", last}}};
template <detail::CheckedInputLayer Embedding, detail::CheckedLayer L>
struct WithTower : Embedding {
  Tower<L> tower{};

  WithTower() = default;
  WithTower(Embedding embedding) : Embedding(std::move(embedding)) {}
};

namespace detail {

template <class Input>
concept HasTower = requires(const Input input) { input.tower.layers; };

/// Marks a layer's parameters as a tower's, which no tuning changes unless it names them.
inline std::vector<Param> as_tower_params(std::vector<Param> params, const std::string& prefix = {},
                                          const std::vector<std::string>& projector = {}) {
  for (Param& param : params) {
    param.is_in_tower = true;
    param.is_in_projector = std::ranges::any_of(
        projector, [&](const std::string& start) { return (prefix + param.name).starts_with(start); });
    param.group.frozen = true;
    if (param.projection) param.projection->by_default = false;
  }
  return params;
}

}  // namespace detail
}  // namespace megatrain
