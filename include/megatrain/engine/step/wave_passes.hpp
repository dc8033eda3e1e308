// Takes one wave of micro-batches through a model, layer by layer: all pass a layer before the next is bound.
#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "megatrain/engine/step/activation_stash.hpp"
#include "megatrain/engine/step/batch_feed.hpp"

namespace megatrain::detail {

template <Backend B, class M, class Passes, Scalar T>
class WavePasses {
 public:
  /// All four must outlive it.
  WavePasses(B& backend, const M& model, const Workload& workload, const StepBuffers& buffers, Passes& passes)
      : model_(&model),
        workload_(&workload),
        buffers_(&buffers),
        passes_(&passes),
        stash_(backend, PassAccess::timed_pipeline(passes), buffers) {
    for (Index at = 0; at < buffers.hidden.size; at += buffers.hidden_bytes)
      hidden_.push_back(buffers.hidden.slice(at, buffers.hidden_bytes));
  }

  /// Both passes, within a step. Below the lowest trained tile nothing is saved, and backward ends at it.
  /// `weigh`, if given, is called between them, when the tokens' losses are on their way into the results.
  void train(Wave wave, float grad_scale, const std::function<void(Wave)>& weigh) {
    const Index lowest = workload_->groups.lowest_trained_tile();
    passes_->forward(0, head(),
                     [&](const BoundTile<T>& tile) { forward(wave, tile, true, tile.index >= lowest); });
    if (workload_->needs_one_wave) passes_->all_reduce(buffers_->auxiliary);
    passes_->backward(head(), head() + 1, [&](const BoundTile<T>& tile) {
      if (weigh) {
        loss(wave, tile, 0);
        weigh(wave);
      }
      loss(wave, tile, grad_scale);
    });
    passes_->backward(lowest, head(), [&](const BoundTile<T>& tile) { backward(wave, tile, grad_scale); });
  }

  /// Leaves each token's loss in the results. `correct` is empty, or has the batch's `LossPass::correct`.
  void evaluate(Wave wave, DeviceView<Token> correct) {
    infer(wave, [&](const BoundTile<T>& tile) { loss(wave, tile, 0, correct); });
  }

  /// Leaves the logits of one token of the first micro-batch in the results.
  void predict(Wave wave, Index token) {
    infer(wave, [&](const BoundTile<T>& tile) {
      PredictPass<Stream, T> pass{
          stream(),      scratch(), tile.weights, tile.table, hidden(0, wave[0]).slice_rows(token, 1),
          tile.tied_rows};
      model_->head.predict(pass, Matrix<float>(buffers_->results.data, 1, workload_->vocabulary()));
    });
  }

  /// What a layer threw in `evaluate` or `predict`, if anything but the device's failure. Those change no
  /// weight, so the pass is brought to an orderly end, and the model stays usable.
  std::exception_ptr take_failure() { return std::exchange(failure_, nullptr); }

 private:
  using Stream = typename B::Stream;

  Stream& stream() { return passes_->stream(); }
  [[nodiscard]] Scratch scratch() const { return Scratch(buffers_->scratch); }
  [[nodiscard]] Index head() const { return workload_->tiles() - 1; }

  [[nodiscard]] DeviceView<float> auxiliary(Index tile) const {
    const auto starts = view_of(workload_->auxiliary_starts);
    return buffers_->auxiliary.slice(starts[tile], starts[tile + 1] - starts[tile]);
  }

  /// The hidden states of the wave's micro-batch `part`, or their gradient.
  [[nodiscard]] Matrix<T> hidden(std::size_t part, const MicroBatch& micro) const {
    return {hidden_[part].template as<T>().data, micro.sequences.tokens(), workload_->width()};
  }

  /// Calls `f(part, micro, in, out)` for each micro-batch. What it writes to `out` is the next call's `in`.
  template <class F>
  void advance(Wave wave, F f, bool writes = true) {
    for (std::size_t part = 0; part < wave.size(); ++part) {
      f(static_cast<Index>(part), wave[part], hidden(part, wave[part]),
        hidden(hidden_.size() - 1, wave[part]));
      if (writes) std::swap(hidden_[part], hidden_.back());
    }
  }

  template <class AtHead>
  void infer(Wave wave, AtHead at_head) {
    for (Index i = 0; i <= head() && !failure_; ++i) {
      passes_->forward(i, i + 1, [&](const BoundTile<T>& tile) {
        try {
          i == head() ? at_head(tile) : forward(wave, tile, false, false);
        } catch (const DeviceError&) {
          throw;
        } catch (...) {
          failure_ = std::current_exception();
        }
      });
    }
  }

  /// A layer's call, but for its matrices.
  struct Call {
    const BoundTile<T>* tile;
    Stage stage;
    Scratch scratch;
    Saved saved;
    Sequences sequences;
  };

  Pass<Stream, T> pass_of(const Call& call, Matrix<const T> in) {
    return {stream(), call.scratch, call.saved, call.sequences, call.tile->weights, in, call.stage};
  }

  void layer_forward(const Call& call, Matrix<const T> in, Matrix<T> out, bool reports) {
    ForwardPass<Stream, T> pass{pass_of(call, in), out};
    if (reports) pass.auxiliary = auxiliary(call.tile->index);
    model_->with_layer(call.tile->index, [&](const auto& layer) { layer.forward(pass); });
  }

  void layer_backward(const Call& call, Matrix<const T> in, Matrix<const T> out_grad, Matrix<T> in_grad,
                      float grad_scale) {
    BackwardPass<Stream, T> pass{
        pass_of(call, in),           call.tile->grads,   out_grad, in_grad, grad_scale,
        auxiliary(call.tile->index), buffers_->auxiliary};
    model_->with_layer(call.tile->index, [&](const auto& layer) { layer.backward(pass); });
  }

  /// A record starts with the input.
  Saved with_input(Saved saved, Matrix<T> in) {
    if (!saved.memory.empty()) copy(stream(), saved.memory.matrix<T>(in.rows, in.cols).flat(), in.flat());
    return saved;
  }

  void forward(Wave wave, const BoundTile<T>& tile, bool reports, bool saves) {
    if (has_stages(tile)) {
      const auto run = [&](Saved record) { forward_in_stages(wave, tile, record, reports); };
      return saves ? stash_.write(tile.index, 0, run) : run({});
    }
    advance(wave, [&](Index part, const MicroBatch& micro, Matrix<T> in, Matrix<T> out) {
      if (tile.index == 0) {
        EmbedPass<Stream, T> pass{stream(), scratch(),    micro.weight_rows,          tile.weights[0],
                                  out,      micro.tokens, tile.weights.trained_rows()};
        model_->input.forward(pass);
        return;
      }
      const auto run = [&](Saved saved) {
        layer_forward({&tile, Stage::whole, scratch(), with_input(saved, in), micro.sequences}, in, out,
                      reports);
      };
      saves ? stash_.write(tile.index, part, run) : run({});
    });
  }

  /// With a scale, the hidden states become their gradients.
  void loss(Wave wave, const BoundTile<T>& tile, float grad_scale, DeviceView<Token> correct = {}) {
    advance(
        wave,
        [&](Index, const MicroBatch& micro, Matrix<T> in, Matrix<T> out) {
          LossPass<Stream, T> pass{{stream(), scratch(), tile.weights, tile.table, in, tile.tied_rows},
                                   micro.targets,
                                   buffers_->results.slice(micro.first_token, in.rows),
                                   grad_scale,
                                   tile.grads,
                                   tile.table_grad,
                                   out,
                                   micro.loss_weights,
                                   micro.sequences,
                                   micro.target_rows,
                                   tile.tied_rows_grad};
          if (!correct.empty()) pass.correct = correct.slice(micro.first_token, in.rows);
          model_->head.loss(pass);
        },
        grad_scale != 0);
  }

  void backward(Wave wave, const BoundTile<T>& tile, float grad_scale) {
    if (has_stages(tile))
      return stash_.read(tile.index, 0,
                         [&](Saved record) { backward_in_stages(wave, tile, record, grad_scale); });
    advance(wave, [&](Index part, const MicroBatch& micro, Matrix<T> in, Matrix<T> out) {
      if (tile.index == 0) {
        EmbedBackwardPass<Stream, T> pass{stream(), scratch(),    micro.gradient_rows,      tile.grads[0],
                                          in,       micro.tokens, tile.grads.trained_rows()};
        model_->input.backward(pass);
        return;
      }
      stash_.read(tile.index, part, [&](Saved saved) {
        const auto input = saved.memory.matrix<T>(in.rows, in.cols);
        layer_backward({&tile, Stage::whole, scratch(), saved, micro.sequences}, input, in, out, grad_scale);
      });
    });
  }

  [[nodiscard]] bool has_stages(const BoundTile<T>& tile) const {
    bool found = false;
    model_->with_layer(tile.index, [&](const auto& layer) { found = detail::has_stages(layer); });
    return found;
  }

  [[nodiscard]] Index part_bytes(const BoundTile<T>& tile, const Saved& record) const {
    return record.memory.empty() ? 0 : view_of(buffers_->stashes)[tile.index].part_bytes;
  }

  [[nodiscard]] StagedWave<T> stage(Wave wave, const BoundTile<T>& tile, const Saved& record) const {
    return {scratch(), record, count(wave) * part_bytes(tile, record), whole_wave(wave).tokens(),
            workload_->width()};
  }

  /// Calls `f(call, rows, hidden)` for each micro-batch's first stage. `rows` gives its share of a wave's
  /// matrix.
  template <class F>
  void for_each_first_stage(Wave wave, const BoundTile<T>& tile, const StagedWave<T>& staged, F f) {
    for (std::size_t part = 0; part < wave.size(); ++part) {
      const MicroBatch& micro = wave[part];
      const auto rows = [&](Matrix<T> all) {
        return all.slice_rows(micro.first_token - wave[0].first_token, micro.sequences.tokens());
      };
      const Saved saved = staged.first(static_cast<Index>(part), part_bytes(tile, staged.second));
      f(Call{&tile, Stage::first, staged.scratch, saved, micro.sequences}, rows, hidden(part, micro));
    }
  }

  void forward_in_stages(Wave wave, const BoundTile<T>& tile, const Saved& record, bool reports) {
    const StagedWave<T> staged = stage(wave, tile, record);
    for_each_first_stage(wave, tile, staged, [&](Call call, auto rows, Matrix<T> in) {
      call.saved = with_input(call.saved, in);
      layer_forward(call, in, rows(staged.middle), reports);
    });
    layer_forward({&tile, Stage::second, staged.scratch, staged.second, whole_wave(wave)}, staged.middle,
                  staged.outer, reports);
    for_each_first_stage(wave, tile, staged, [&](const Call&, auto rows, Matrix<T> out) {
      copy(stream(), out.flat(), rows(staged.outer).flat());
    });
  }

  void backward_in_stages(Wave wave, const BoundTile<T>& tile, const Saved& record, float grad_scale) {
    // The next record is needed before the next layer's segments, which would else be sent first.
    if (tile.index > workload_->groups.lowest_trained_tile()) stash_.send_ahead(tile.index - 1);
    const StagedWave<T> staged = stage(wave, tile, record);
    for_each_first_stage(wave, tile, staged, [&](Call call, auto rows, Matrix<T> grad) {
      copy(stream(), rows(staged.outer).flat(), grad.flat());
      const auto input = call.saved.memory.template matrix<T>(grad.rows, grad.cols);
      if (!staged.saves_middle()) layer_forward(call, input, rows(staged.middle), false);
    });
    layer_backward({&tile, Stage::second, staged.scratch, staged.second, whole_wave(wave)}, staged.middle,
                   staged.outer, staged.outer, grad_scale);
    for_each_first_stage(wave, tile, staged, [&](Call call, auto rows, Matrix<T> grad) {
      const auto input = call.saved.memory.template matrix<T>(grad.rows, grad.cols);
      layer_backward(call, input, rows(staged.outer), grad, grad_scale);
    });
  }

  const M* model_;
  const Workload* workload_;
  const StepBuffers* buffers_;
  Passes* passes_;
  ActivationStash<B> stash_;
  std::vector<DeviceView<std::byte>> hidden_;
  std::exception_ptr failure_;
};

}  // namespace megatrain::detail
