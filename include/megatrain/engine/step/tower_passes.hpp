// Takes the images of one wave through a tower's layers, as wave_passes.hpp takes its text through the
// others. A micro-batch without images is passed over.
#pragma once

#include <cstddef>
#include <optional>

#include "megatrain/engine/step/activation_stash.hpp"
#include "megatrain/engine/step/hidden_states.hpp"
#include "megatrain/engine/step/layer_caller.hpp"
#include "megatrain/engine/step/saved_input.hpp"

namespace megatrain::detail {

/// Every member only queues work on the stream. Each does nothing for a model without a tower.
template <Backend B, Scalar T>
class TowerPasses {
 public:
  using Stream = typename B::Stream;

  /// All arguments must outlive it. `text` has the hidden states of the wave's tokens.
  TowerPasses(Stream& stream, const Workload& workload, const ImageBuffers& buffers,
              const LayerCaller<Stream, T>& layers, ActivationStash<B>& stash, const HiddenStates<T>& text)
      : stream_(&stream),
        workload_(&workload),
        layers_(&layers),
        stash_(&stash),
        text_(&text),
        patches_(buffers.patch_states, buffers.patch_slot_bytes, workload.tower.shape.width,
                 [](const MicroBatch& micro) { return micro.images.patches.tokens(); }) {}

  /// Takes the patches forward through one of the tower's tiles. It `saves` if a backward pass will follow.
  void forward(Wave wave, const BoundTile<T>& tile, bool saves) {
    for (std::size_t number = 0; number < wave.size(); ++number) {
      if (wave[number].images.empty()) continue;
      const Matrix<T> input = patches_.current(wave, number);
      const auto call_layer = [&, this](Saved saved) {
        save_input(*stream_, saved, input);
        layers_->forward(tile, call(wave[number], saved), input, patches_.next(wave, number),
                         /*reports_sums=*/false);
      };
      if (saves) {
        stash_->write(tile.index, static_cast<Index>(number), call_layer);
      } else {
        call_layer(Saved{});
      }
      patches_.advance(number);
    }
  }

  void backward(Wave wave, const BoundTile<T>& tile, float grad_scale) {
    for (std::size_t number = 0; number < wave.size(); ++number) {
      if (wave[number].images.empty()) continue;
      const Matrix<T> output_grad = patches_.current(wave, number);
      if (tile.index == tower().layers) begin_backward(wave[number].images, output_grad);
      stash_->read(tile.index, static_cast<Index>(number), [&, this](Saved saved) {
        const Matrix<T> input = take_saved_input(saved, output_grad);
        layers_->backward(tile, call(wave[number], saved), input, output_grad, patches_.next(wave, number),
                          grad_scale);
      });
      patches_.advance(number);
    }
  }

  /// Call this behind the forward pass of every tile but the head.
  void insert_features(Wave wave, Index tile) const {
    const std::optional<Index> feature = tower().feature_after(tile);
    for (std::size_t number = 0; feature && number < wave.size(); ++number)
      insert_feature(*stream_, text_->current(wave, number), wave[number].images, *feature);
  }

  /// Call this before the backward pass of every tile but the head.
  void take_feature_grads(Wave wave, Index tile) const {
    const std::optional<Index> feature = tower().feature_after(tile);
    const bool is_needed = feature && workload_->groups.backward_tiles().contains(tower().layers);
    for (std::size_t number = 0; number < wave.size(); ++number) {
      const StagedImages& images = wave[number].images;
      const Matrix<T> text_grad = text_->current(wave, number);
      if (is_needed) take_feature_grad(*stream_, text_grad, images, *feature);
      // The tower has replaced the embeddings of these tokens, so the table gets no gradient from them.
      if (tile == 0 && !images.empty()) zero_rows(*stream_, text_grad, images.text_rows);
    }
  }

 private:
  [[nodiscard]] const TowerTiles& tower() const { return workload_->tower; }

  [[nodiscard]] LayerCall call(const MicroBatch& micro, const Saved& saved) const {
    return {.scratch = layers_->scratch(),
            .saved = saved,
            .sequences = micro.images.patches,
            .images = &micro.images};
  }

  /// Zeroes the gradients of all that the text has not read. That is the last layer's output, and the
  /// features that are meant for more layers than the text has.
  void begin_backward(const StagedImages& images, Matrix<T> output_grad) const {
    zero(*stream_, output_grad.flat());
    const Index text_layers = workload_->tiles() - 2 - tower().layers;
    for (Index unread = text_layers + 1; unread < tower().shape.features; ++unread)
      zero(*stream_, images.for_pass<T>().feature(unread).flat());
  }

  Stream* stream_;
  const Workload* workload_;
  const LayerCaller<Stream, T>* layers_;
  ActivationStash<B>* stash_;
  const HiddenStates<T>* text_;
  HiddenStates<T> patches_;
};

}  // namespace megatrain::detail
