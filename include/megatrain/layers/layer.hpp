// The Layer concept. A layer is a const description: it holds no weights, buffers or graph, and never touches
// an event. The engine binds it to whichever tile is on the device.
#pragma once

#include <concepts>
#include <vector>

#include "megatrain/layers/dry_stream.hpp"
#include "megatrain/layers/pass.hpp"

namespace megatrain {

/// `params()` is the one declaration that drives size, layout, initialisation, weight decay and names.
template <class L>
concept HasParams = requires(const L layer) {
  { layer.params() } -> std::convertible_to<std::vector<Param>>;
};

template <class L>
concept HasForward =
    requires(const L layer, Forward<detail::DryStream, float>& pass) { layer.forward(pass); };

template <class L>
concept HasBackward =
    requires(const L layer, Backward<detail::DryStream, float>& pass) { layer.backward(pass); };

/// Maps a matrix of hidden states to one of the same shape. `forward` and `backward` are templates over the
/// stream and the scalar type. They only queue work, and must not need more scratch for fewer sequences.
template <class L>
concept Layer = std::copyable<L> && HasParams<L> && HasForward<L> && HasBackward<L>;

/// A model's first layer. Its one parameter is a table with a row per token id.
template <class L>
concept InputLayer = std::copyable<L> && HasParams<L> &&
                     requires(const L layer, Embed<detail::DryStream, float>& forward,
                              EmbedBackward<detail::DryStream, float>& backward) {
                       layer.forward(forward);
                       layer.backward(backward);
                     };

/// A model's last layer. If it is `tied`, it is given the first layer's table.
template <class L>
concept HeadLayer = std::copyable<L> && HasParams<L> &&
                    requires(const L layer, Loss<detail::DryStream, float>& loss,
                             Predict<detail::DryStream, float>& predict, Matrix<float> logits) {
                      { layer.tied } -> std::convertible_to<bool>;
                      layer.loss(loss);
                      layer.predict(predict, logits);
                    };

}  // namespace megatrain
