// Takes one wave through a model in layer-major order: all its micro-batches pass a layer before the next
// layer is bound. So a layer's weights cross the link once for each pass, however many micro-batches use
// them.
#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <utility>

#include "megatrain/engine/step/activation_stash.hpp"
#include "megatrain/engine/step/hidden_states.hpp"
#include "megatrain/engine/step/layer_caller.hpp"
#include "megatrain/engine/step/staged_passes.hpp"
#include "megatrain/engine/step/tower_passes.hpp"
#include "megatrain/engine/streamed_passes.hpp"

namespace megatrain::detail {

/// The streamed passes bind each tile and take its gradient. This class is what runs in their callbacks. It
/// only queues work, on their compute stream.
template <Backend B, Scalar T>
class WavePasses {
 public:
  using Stream = typename B::Stream;
  using Passes = StreamedPassesBase<B, T>;

  /// All arguments must outlive it.
  WavePasses(B& backend, const ModelCalls<Stream, T>& model, const Workload& workload,
             const StepBuffers& buffers, Passes& passes)
      : workload_(&workload),
        buffers_(&buffers),
        passes_(&passes),
        fp8_(buffers.fp8),
        layers_(passes.stream(), model, workload, buffers, fp8_),
        stash_(backend, PassAccess::timed_pipeline(passes), buffers),
        hidden_(buffers.hidden_states, buffers.hidden_slot_bytes, workload.width(),
                [](const MicroBatch& micro) { return micro.sequences.tokens(); }),
        staged_(passes.stream(), buffers, layers_, hidden_, workload.width()),
        tower_(passes.stream(), workload, buffers.images, layers_, stash_, hidden_) {}
  WavePasses(const WavePasses&) = delete;
  WavePasses& operator=(const WavePasses&) = delete;

  /// Call this before the first wave of each batch, since the weights may have changed.
  void begin_batch() { fp8_.begin_batch(); }

  /// Runs both passes, within a step. The gradients are those of `grad_scale` times the weighted losses.
  ///
  /// If `set_weights` is given, the head first computes only the losses. `set_weights` is called when those
  /// are queued, and must queue the upload of the wave's loss weights on the compute stream.
  void train(Wave wave, float grad_scale, const std::function<void(Wave)>& set_weights) {
    // 1. Go forward up to the head. A tile that has no backward pass saves nothing.
    const BackwardTiles& backward_tiles = workload_->groups.backward_tiles();
    passes_->forward(0, head(), [&, this](const BoundTile<T>& tile) {
      forward(wave, tile, {.reports_sums = true, .saves = backward_tiles.contains(tile.index)});
    });

    // 2. If a layer's backward pass needs auxiliary sums over the whole step, add those of the other ranks.
    if (workload_->needs_one_wave) passes_->all_reduce(buffers_->auxiliary.device);

    // 3. The head computes the losses and at once their gradient, which replaces the hidden states.
    passes_->backward(head(), head() + 1, [&, this](const BoundTile<T>& tile) {
      if (set_weights) {
        loss(wave, tile, /*grad_scale=*/0);
        set_weights(wave);
      }
      loss(wave, tile, grad_scale);
    });

    // 4. Go backward down to the lowest trained tile.
    for (Index i = head() - 1; i >= backward_tiles.lowest; --i) {
      if (!backward_tiles.contains(i)) continue;
      passes_->backward(i, i + 1, [&, this](const BoundTile<T>& tile) { backward(wave, tile, grad_scale); });
    }
  }

  /// Leaves each token's loss in the results. `correct_marks` is empty, or has `LossPass::correct` for the
  /// whole shard.
  void evaluate(Wave wave, DeviceView<Token> correct_marks) {
    infer(wave, [&, this](const BoundTile<T>& tile) { loss(wave, tile, /*grad_scale=*/0, correct_marks); });
  }

  /// Leaves the logits of one token of the wave's first micro-batch in the results.
  void predict(Wave wave, Index token) {
    infer(wave,
          [&](const BoundTile<T>& tile) { layers_.predict(tile, wave[0], hidden_.current(wave, 0), token); });
  }

  /// Queues the download of the hidden states that the head would get. `to` has a row for each token of the
  /// shard. The head is not visited, so its weights stay where they are.
  void download_hidden_states(Wave wave, HostView<T> to) {
    infer(wave, {});
    for (std::size_t number = 0; number < wave.size() && !failure_; ++number) {
      const DeviceView<T> states = hidden_.current(wave, number).flat();
      copy(stream(), to.slice(wave[number].first_token * workload_->width(), states.size), states);
    }
  }

  /// Returns what a layer threw in `evaluate` or `predict`, if anything, and forgets it. Until then, those
  /// two do nothing.
  std::exception_ptr take_failure() { return std::exchange(failure_, nullptr); }

 private:
  struct ForwardMode {
    bool reports_sums = false;  // The layers add to their auxiliary sums.
    bool saves = false;         // A backward pass will follow, so the layer saves activations for it.
  };

  Stream& stream() { return passes_->stream(); }
  [[nodiscard]] Index head() const { return workload_->tiles() - 1; }
  [[nodiscard]] bool has_stages(Index tile) const { return view_of(workload_->traits)[tile].has_stages; }

  /// A forward pass outside a step. It changes no weight, so a layer that throws does no harm. The exception
  /// is therefore kept from the streamed passes, which would refuse all further work after it. Without
  /// `at_head`, the pass ends before the head.
  void infer(Wave wave, const std::function<void(const BoundTile<T>&)>& at_head) {
    const Index last = at_head ? head() : head() - 1;
    for (Index i = 0; i <= last && !failure_; ++i) {
      passes_->forward(i, i + 1, [&, this](const BoundTile<T>& tile) {
        try {
          if (tile.index == head()) {
            at_head(tile);
          } else {
            forward(wave, tile, {.reports_sums = false, .saves = false});
          }
        } catch (const DeviceError&) {
          throw;
        } catch (...) {
          failure_ = std::current_exception();
        }
      });
    }
  }

  /// Calls `fill(saved)` with the tile's record of that number, or with no memory if nothing is saved.
  template <class Fill>
  void write_record(Index tile, std::size_t number, ForwardMode mode, Fill fill) {
    if (mode.saves) {
      stash_.write(tile, static_cast<Index>(number), fill);
    } else {
      fill(Saved{});
    }
  }

  [[nodiscard]] LayerCall whole_call(const MicroBatch& micro, const Saved& saved) const {
    return {.stage = Stage::whole,
            .scratch = layers_.scratch(),
            .saved = saved,
            .sequences = micro.sequences,
            .columns = micro.columns};
  }

  /// Takes the wave forward through any tile but the head.
  void forward(Wave wave, const BoundTile<T>& tile, ForwardMode mode) {
    fp8_.begin_visit(tile.index);
    if (workload_->tower.contains(tile.index)) {
      tower_.forward(wave, tile, mode.saves);
    } else if (has_stages(tile.index)) {
      write_record(tile.index, 0, mode,
                   [&, this](Saved record) { staged_.forward(wave, tile, record, mode.reports_sums); });
    } else {
      forward_whole(wave, tile, mode);
    }
    tower_.insert_features(wave, tile.index);
  }

  void forward_whole(Wave wave, const BoundTile<T>& tile, ForwardMode mode) {
    for (std::size_t number = 0; number < wave.size(); ++number) {
      const MicroBatch& micro = wave[number];
      const Matrix<T> input = hidden_.current(wave, number);
      const Matrix<T> output = hidden_.next(wave, number);
      if (tile.index == 0) {
        layers_.embed(tile, micro, output);
      } else {
        write_record(tile.index, number, mode, [&, this](Saved saved) {
          save_input(stream(), saved, input);
          layers_.forward(tile, whole_call(micro, saved), input, output, mode.reports_sums);
        });
      }
      hidden_.advance(number);
    }
  }

  /// With a `grad_scale` of 0 the hidden states stay as they are. Otherwise their gradients replace them.
  void loss(Wave wave, const BoundTile<T>& tile, float grad_scale, DeviceView<Token> correct_marks = {}) {
    for (std::size_t number = 0; number < wave.size(); ++number) {
      layers_.loss(tile, wave[number], hidden_.current(wave, number), hidden_.next(wave, number), grad_scale,
                   correct_marks);
      if (grad_scale != 0) hidden_.advance(number);
    }
  }

  /// Takes the wave's gradients backward through any tile but the head.
  void backward(Wave wave, const BoundTile<T>& tile, float grad_scale) {
    fp8_.begin_visit(tile.index);
    tower_.take_feature_grads(wave, tile.index);
    if (workload_->tower.contains(tile.index)) {
      tower_.backward(wave, tile, grad_scale);
    } else if (has_stages(tile.index)) {
      stash_.read(tile.index, 0,
                  [&, this](Saved record) { backward_in_stages(wave, tile, record, grad_scale); });
    } else {
      backward_whole(wave, tile, grad_scale);
    }
  }

  void backward_whole(Wave wave, const BoundTile<T>& tile, float grad_scale) {
    for (std::size_t number = 0; number < wave.size(); ++number) {
      const MicroBatch& micro = wave[number];
      const Matrix<T> output_grad = hidden_.current(wave, number);
      const Matrix<T> input_grad = hidden_.next(wave, number);
      if (tile.index == 0) {
        layers_.embed_backward(tile, micro, output_grad);
      } else {
        stash_.read(tile.index, static_cast<Index>(number), [&, this](Saved saved) {
          const Matrix<T> input = take_saved_input(saved, output_grad);
          layers_.backward(tile, whole_call(micro, saved), input, output_grad, input_grad, grad_scale);
        });
      }
      hidden_.advance(number);
    }
  }

  void backward_in_stages(Wave wave, const BoundTile<T>& tile, const Saved& record, float grad_scale) {
    // The next layer needs its record before its segments, whose uploads would otherwise be queued first.
    // A tower may have no record for the first micro-batch.
    const Index next = tile.index - 1;
    if (next >= workload_->groups.lowest_trained_tile() && !workload_->tower.contains(next))
      stash_.prefetch(next);
    staged_.backward(wave, tile, record, grad_scale);
  }

  const Workload* workload_;
  const StepBuffers* buffers_;
  Passes* passes_;
  Fp8Keeper fp8_;
  LayerCaller<Stream, T> layers_;
  ActivationStash<B> stash_;
  HiddenStates<T> hidden_;
  StagedPasses<Stream, T> staged_;
  TowerPasses<B, T> tower_;
  std::exception_ptr failure_;
};

}  // namespace megatrain::detail
