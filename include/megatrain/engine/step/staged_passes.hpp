// Takes one wave through a layer that has two stages, such as a block with experts. staged_wave.hpp draws its
// memory.
#pragma once

#include <cstddef>

#include "megatrain/engine/step/hidden_states.hpp"
#include "megatrain/engine/step/layer_caller.hpp"
#include "megatrain/engine/step/saved_input.hpp"
#include "megatrain/engine/step/staged_wave.hpp"

namespace megatrain::detail {

/// Both passes only queue work on the stream.
template <class Stream, Scalar T>
class StagedPasses {
 public:
  /// All arguments must outlive it. The hidden states have that `width`.
  StagedPasses(Stream& stream, const StepBuffers& buffers, const LayerCaller<Stream, T>& layers,
               HiddenStates<T>& hidden, Index width)
      : stream_(&stream), buffers_(&buffers), layers_(&layers), hidden_(&hidden), width_(width) {}

  /// `record` is the wave's, or has no memory if nothing is saved. See `LayerCaller::forward` for the last
  /// argument.
  void forward(Wave wave, const BoundTile<T>& tile, const Saved& record, bool reports_sums) {
    const StagedWave<T> staged = staged_wave(wave, tile.index, record);
    const Index bytes = first_stage_bytes(tile.index, record);

    // 1. The first stage of each micro-batch writes its rows of the wave's middle state.
    for (std::size_t number = 0; number < wave.size(); ++number) {
      LayerCall call = first_stage_call(wave, number, staged, bytes);
      const Matrix<T> input = hidden_->current(wave, number);
      save_input(*stream_, call.saved, input);
      layers_->forward(tile, call, input, rows_of(wave, number, staged.middle), reports_sums);
    }

    // 2. The second stage takes all tokens at once, so that it binds each of its segments only once.
    const Matrix<T> output = states_of_wave(wave, staged);
    layers_->forward(tile, second_stage_call(wave, staged), staged.middle, output, reports_sums);
    if (wave.size() == 1) return;

    // 3. Its output goes back into the micro-batches' slots.
    for (std::size_t number = 0; number < wave.size(); ++number)
      copy(*stream_, hidden_->current(wave, number).flat(), rows_of(wave, number, output).flat());
  }

  void backward(Wave wave, const BoundTile<T>& tile, const Saved& record, float grad_scale) {
    const StagedWave<T> staged = staged_wave(wave, tile.index, record);
    const Index bytes = first_stage_bytes(tile.index, record);
    const Matrix<T> wave_grad = states_of_wave(wave, staged);

    // 1. Join the micro-batches' gradients, and compute the middle state again if it was not saved.
    for (std::size_t number = 0; number < wave.size(); ++number) {
      if (wave.size() > 1)
        copy(*stream_, rows_of(wave, number, wave_grad).flat(), hidden_->current(wave, number).flat());
      if (staged.saves_middle()) continue;
      LayerCall call = first_stage_call(wave, number, staged, bytes);
      const Matrix<T> input = take_saved_input(call.saved, hidden_->current(wave, number));
      layers_->forward(tile, call, input, rows_of(wave, number, staged.middle), /*reports_sums=*/false);
    }

    // 2. The second stage turns the output's gradient into that of the middle state, in place.
    layers_->backward(tile, second_stage_call(wave, staged), staged.middle, wave_grad, wave_grad, grad_scale);

    // 3. The first stage of each micro-batch sets the gradient of its input.
    for (std::size_t number = 0; number < wave.size(); ++number) {
      LayerCall call = first_stage_call(wave, number, staged, bytes);
      const Matrix<T> input = take_saved_input(call.saved, hidden_->current(wave, number));
      layers_->backward(tile, call, input, rows_of(wave, number, wave_grad), hidden_->next(wave, number),
                        grad_scale);
      hidden_->advance(number);
    }
  }

 private:
  /// The bytes that the first stage of one micro-batch has in the record.
  [[nodiscard]] Index first_stage_bytes(Index tile, const Saved& record) const {
    return record.memory.empty() ? 0 : view_of(buffers_->saved)[tile].micro_batch_bytes;
  }

  [[nodiscard]] StagedWave<T> staged_wave(Wave wave, Index tile, const Saved& record) const {
    return {layers_->scratch(), record, count(wave) * first_stage_bytes(tile, record), wave_tokens(wave),
            width_};
  }

  static LayerCall first_stage_call(Wave wave, std::size_t number, const StagedWave<T>& staged, Index bytes) {
    return {.stage = Stage::first,
            .scratch = staged.scratch,
            .saved = staged.first_stage_saved(static_cast<Index>(number), bytes),
            .sequences = wave[number].sequences,
            .columns = wave[number].columns};
  }

  static LayerCall second_stage_call(Wave wave, const StagedWave<T>& staged) {
    return {.stage = Stage::second,
            .scratch = staged.scratch,
            .saved = staged.second_stage_saved,
            .sequences = wave_sequences(wave),
            .columns = wave_columns(wave)};
  }

  /// One micro-batch's rows of a matrix that has a row for each token of the wave.
  static Matrix<T> rows_of(Wave wave, std::size_t number, Matrix<T> whole) {
    return whole.slice_rows(wave[number].first_token - wave[0].first_token, wave[number].sequences.tokens());
  }

  /// The matrix that has the second stage's output, or its gradient. A wave of one micro-batch uses that
  /// one's own slot, and so needs no copy between the two.
  [[nodiscard]] Matrix<T> states_of_wave(Wave wave, const StagedWave<T>& staged) const {
    return wave.size() == 1 ? hidden_->current(wave, 0) : staged.output;
  }

  Stream* stream_;
  const StepBuffers* buffers_;
  const LayerCaller<Stream, T>* layers_;
  HiddenStates<T>* hidden_;
  Index width_;
};

}  // namespace megatrain::detail
