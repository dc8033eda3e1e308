// The concepts of a model's layers. A layer is a const description: it holds no weights, buffers or graph,
// and never touches an event. The engine binds it to whichever tile is on the device.
#pragma once

#include <concepts>
#include <type_traits>
#include <utility>
#include <vector>

#include "megatrain/layers/dry_stream.hpp"
#include "megatrain/layers/pass.hpp"

namespace megatrain {
namespace detail {

/// The concepts try a layer with the passes of the stream that runs nothing.
template <template <class, Scalar> class Pass>
using Dry = Pass<DryStream, float>;

template <class L>
concept HasParams = std::convertible_to<decltype(std::declval<const L&>().params()), std::vector<Param>>;
template <class L, class Pass>
concept HasForward = requires(const L layer, Pass pass) { layer.forward(pass); };
template <class L, class Pass>
concept HasBackward = requires(const L layer, Pass pass) { layer.backward(pass); };
template <class L>
concept HasTied = std::convertible_to<decltype(L::tied), bool>;
template <class L>
concept HasLoss = requires(const L layer, Dry<LossPass> pass) { layer.loss(pass); };
template <class L>
concept HasPredict = requires(const L layer, Dry<PredictPass> pass) { layer.predict(pass, Matrix<float>{}); };
template <class L>
concept HasColumns = std::convertible_to<decltype(std::declval<const L&>().columns()), std::vector<Column>>;
template <class L>
concept WeighsTokens = bool{L::weighs_tokens};

// The next six functions read a layer's optional members, and give the default where it has none.

template <class L>
std::vector<Column> declared_columns([[maybe_unused]] const L& layer) {
  if constexpr (HasColumns<L>) {
    return layer.columns();
  } else {
    return {};
  }
}

template <class L>
Index auxiliary_size([[maybe_unused]] const L& layer) {
  if constexpr (requires { layer.auxiliary_size(); }) {
    return layer.auxiliary_size();
  } else {
    return 0;
  }
}

template <class L>
bool needs_whole_step([[maybe_unused]] const L& layer) {
  if constexpr (requires { layer.needs_whole_step(); }) {
    return layer.needs_whole_step();
  } else {
    return false;
  }
}

template <class L>
bool has_stages([[maybe_unused]] const L& layer) {
  if constexpr (requires { layer.has_stages(); }) {
    return layer.has_stages();
  } else {
    return false;
  }
}

template <class L>
bool decodes([[maybe_unused]] const L& layer) {
  if constexpr (requires { layer.decodes(); }) {
    return layer.decodes();
  } else {
    return false;
  }
}

template <class L>
Index max_positions([[maybe_unused]] const L& layer) {
  if constexpr (requires { layer.max_positions(); }) {
    return layer.max_positions();
  } else {
    return 0;
  }
}

}  // namespace detail

/// The columns that some parts or layers declare, each once. A layer that is made of them returns this from
/// its own `columns()`.
template <class... Parts>
std::vector<Column> columns_of(const Parts&... parts) {
  std::vector<Column> all;
  (detail::merge_columns(all, detail::declared_columns(parts)), ...);
  return all;
}

/// A layer maps a matrix of hidden states to one of the same shape.
///
/// `params()` declares its tensors. Their size, layout, initialisation, weight decay and names all follow
/// from that. `forward` and `backward` are templates over the stream and the scalar type. They only queue
/// work, and must not need more scratch for fewer sequences. docs/composing.md has a whole layer.
///
/// These members are optional:
/// - `std::vector<Column> columns() const` declares the inputs that the layer reads from `pass.columns`.
/// - `Index auxiliary_size() const` is the number of sums that it reports: see `ForwardPass`.
/// - `bool needs_whole_step() const` says that its backward pass needs those sums over the whole step, which
///   can then have only one wave.
/// - `bool has_stages() const` must be true if its parameters lie in several segments: see `Stage`.
/// - `bool decodes() const` says that it can generate text: it either treats each token alone, or finds the
///   earlier tokens in `pass.cache`. A model generates only if all of its layers say so.
/// - `Index max_positions() const` is the most tokens of a sequence that it can take. Generation ends there.
template <class L>
concept Layer = std::copyable<L> && detail::HasParams<L> && detail::HasForward<L, detail::Dry<ForwardPass>> &&
                detail::HasBackward<L, detail::Dry<BackwardPass>>;

/// A model's first layer. Its one parameter is a table with a row for each token id. It may declare columns.
template <class L>
concept InputLayer =
    std::copyable<L> && detail::HasParams<L> && detail::HasForward<L, detail::Dry<EmbedPass>> &&
    detail::HasBackward<L, detail::Dry<EmbedBackwardPass>>;

/// A model's last layer. If it is `tied`, it is given the first layer's table. It may declare columns. It is
/// given weighted batches and objectives only if it declares `static constexpr bool weighs_tokens = true`.
template <class L>
concept HeadLayer = std::copyable<L> && detail::HasParams<L> && detail::HasTied<L> && detail::HasLoss<L> &&
                    detail::HasPredict<L>;

// The concepts below are the same three, for the places where users hand in a type. They stop the compiler
// with the missing member in words, because nvcc does not say why a deduced type fails a concept. `bool{}`
// keeps clang from repeating the explanation.
namespace detail {

template <class L>
struct ExplainParams {
  static_assert(bool{std::copyable<L>}, "a layer must be copyable and assignable");
  static_assert(bool{HasParams<L>}, "a layer needs: std::vector<Param> params() const");
};

template <class L>
struct ExplainLayer : std::bool_constant<Layer<L>>, ExplainParams<L> {
  static_assert(
      bool{HasForward<L, Dry<ForwardPass>>},
      "a Layer needs: template <class Stream, class T> void forward(ForwardPass<Stream, T>&) const");
  static_assert(
      bool{HasBackward<L, Dry<BackwardPass>>},
      "a Layer needs: template <class Stream, class T> void backward(BackwardPass<Stream, T>&) const");
};

template <class L>
struct ExplainInputLayer : std::bool_constant<InputLayer<L>>, ExplainParams<L> {
  static_assert(
      bool{HasForward<L, Dry<EmbedPass>>},
      "an InputLayer needs: template <class Stream, class T> void forward(EmbedPass<Stream, T>&) const");
  static_assert(bool{HasBackward<L, Dry<EmbedBackwardPass>>},
                "an InputLayer needs: template <class Stream, class T> "
                "void backward(EmbedBackwardPass<Stream, T>&) const");
};

template <class L>
struct ExplainHeadLayer : std::bool_constant<HeadLayer<L>>, ExplainParams<L> {
  static_assert(bool{HasTied<L>}, "a HeadLayer needs: bool tied");
  static_assert(bool{HasLoss<L>},
                "a HeadLayer needs: template <class Stream, class T> void loss(LossPass<Stream, T>&) const");
  static_assert(bool{HasPredict<L>},
                "a HeadLayer needs: template <class Stream, class T> "
                "void predict(PredictPass<Stream, T>&, Matrix<float> logits) const");
};

template <class L>
concept CheckedLayer = ExplainLayer<L>::value;
template <class L>
concept CheckedInputLayer = ExplainInputLayer<L>::value;
template <class L>
concept CheckedHeadLayer = ExplainHeadLayer<L>::value;

}  // namespace detail
}  // namespace megatrain
