// A model as the engine sees it, with its type erased. `ModelOutline` has the facts about its layers, and
// `ModelCalls` runs them. So the step and the profiler are compiled once for each backend and scalar type,
// and only this file's templates and the layers themselves are compiled for each type of model.
#pragma once

#include <vector>

#include "megatrain/engine/step/tower_tiles.hpp"
#include "megatrain/layers/model.hpp"

namespace megatrain::detail {

/// The values of a layer's optional members, which the `Layer` concept describes.
struct LayerTraits {
  std::vector<Column> columns{};
  Index auxiliary_size = 0;
  bool needs_whole_step = false;
  bool has_stages = false;
  bool decodes = false;
  Index max_positions = 0;
};

/// Both lists have an entry for each tile: the input layer first, and the head last.
struct ModelOutline {
  std::vector<Layout> layouts;
  std::vector<LayerTraits> traits{};
  bool tied = false;                // The head uses the input layer's table.
  bool head_weighs_tokens = false;  // The head honours `LossPass::loss_weights`.
  TowerTiles tower{};
};

template <class M>
ModelOutline outline_of(const M& model) {
  ModelOutline outline{.layouts = model.layouts(),
                       .tied = model.head.tied,
                       .head_weighs_tokens = WeighsTokens<decltype(model.head)>};
  if constexpr (HasTower<decltype(model.input)>)
    outline.tower = {.shape = model.input.tower.shape, .layers = model.tower_layers()};
  outline.traits.push_back({.columns = declared_columns(model.input)});
  for (Index tile = 1; tile <= model.tower_layers() + model.layers(); ++tile) {
    model.with_layer(tile, [&](const auto& layer) {
      outline.traits.push_back({.columns = detail::declared_columns(layer),
                                .auxiliary_size = detail::auxiliary_size(layer),
                                .needs_whole_step = detail::needs_whole_step(layer),
                                .has_stages = detail::has_stages(layer),
                                .decodes = detail::decodes(layer),
                                .max_positions = detail::max_positions(layer)});
    });
  }
  outline.traits.push_back({.columns = declared_columns(model.head)});
  return outline;
}

/// Calls a model's layers on one type of stream, in one scalar type. A virtual call costs nothing that shows
/// beside the kernels which a layer launches.
template <class Stream, Scalar T>
class ModelCalls {
 public:
  virtual ~ModelCalls() = default;

  virtual void embed(EmbedPass<Stream, T>& pass) const = 0;
  virtual void embed_backward(EmbedBackwardPass<Stream, T>& pass) const = 0;
  /// `tile` is that of a layer between the input layer and the head.
  virtual void forward(Index tile, ForwardPass<Stream, T>& pass) const = 0;
  virtual void backward(Index tile, BackwardPass<Stream, T>& pass) const = 0;
  virtual void loss(LossPass<Stream, T>& pass) const = 0;
  virtual void predict(PredictPass<Stream, T>& pass, Matrix<float> logits) const = 0;
};

/// Implements `ModelCalls` for a `Model`, which must outlive it.
template <class M, class Stream, Scalar T>
class ModelCallsFor final : public ModelCalls<Stream, T> {
 public:
  explicit ModelCallsFor(const M& model) : model_(&model) {}

  void embed(EmbedPass<Stream, T>& pass) const override { model_->input.forward(pass); }

  void embed_backward(EmbedBackwardPass<Stream, T>& pass) const override { model_->input.backward(pass); }

  void forward(Index tile, ForwardPass<Stream, T>& pass) const override {
    model_->with_layer(tile, [&](const auto& layer) { layer.forward(pass); });
  }

  void backward(Index tile, BackwardPass<Stream, T>& pass) const override {
    model_->with_layer(tile, [&](const auto& layer) { layer.backward(pass); });
  }

  void loss(LossPass<Stream, T>& pass) const override { model_->head.loss(pass); }

  void predict(PredictPass<Stream, T>& pass, Matrix<float> logits) const override {
    model_->head.predict(pass, logits);
  }

 private:
  const M* model_;
};

}  // namespace megatrain::detail
