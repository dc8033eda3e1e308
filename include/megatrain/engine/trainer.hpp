// The ready trainer: plans memory, then runs layer-major steps on the streamed passes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "megatrain/engine/activation_stash.hpp"
#include "megatrain/engine/batch_feed.hpp"
#include "megatrain/engine/planner.hpp"
#include "megatrain/engine/streamed_passes.hpp"

namespace megatrain {

struct StepResult : StepOutcome {
  double loss = 0;   ///< The mean over the targets.
  Index tokens = 0;  ///< Without padding.
  Index targets = 0;
};

struct Evaluation {
  double loss_sum = 0;
  Index targets = 0;
};

/// A batch that is refused changes nothing. After a failure on the way, the trainer refuses all batches.
template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T = bf16>
class Trainer {
 public:
  /// Throws OutOfMemory, before it allocates, if no plan fits.
  Trainer(B& backend, M model, const O& optimizer, const TrainerOptions& options)
      : model_(std::move(model)),
        workload_(detail::make_workload<T>(model_, detail::StateFormat::of(optimizer, dtype_of<T>), options,
                                           backend.info().kernels)),
        forecast_(plan(describe_machine(backend, options.disk))),
        buffers_(backend, {}, workload_, forecast_.plan, workload_.profile(forecast_.plan.micro_batch)),
        passes_(backend, workload_.layouts, optimizer, workload_.streaming(forecast_.plan)),
        stash_(backend, detail::PassAccess::timed(passes_), *buffers_),
        hidden_(buffers_->hidden) {}

  /// One optimizer step. A step whose gradient is not finite is skipped, and too many in a row throw.
  StepResult step(const Batch& batch, double learning_rate) {
    check(batch);
    const Index targets = batch.supervised_tokens();
    detail::require(targets > 0, "the batch has no targets to train on");
    const Index parts = detail::ceil_div(batch.sequences, forecast_.plan.micro_batch);
    passes_.begin_step(learning_rate, detail::ceil_div(parts, workload_.wave_size(forecast_.plan)));
    for_each_wave(batch, [&](Wave wave) {
      embed(wave);
      forward_saving(wave);
      passes_.backward(head(), head() + 1,
                       [&](const BoundTile<T>& tile) { loss(wave, tile, 1 / static_cast<float>(targets)); });
      backward(wave);
    });
    const auto losses = fetch_results(detail::count(batch.tokens));
    const StepOutcome outcome = passes_.end_step();
    working_ = false;
    skipped_ = outcome.skipped() ? skipped_ + 1 : 0;
    detail::require<NumericError>(
        skipped_ == 0 || skipped_ < workload_.options.max_skipped_steps, "the gradient was not finite in ",
        skipped_, " steps in a row; lower the learning rate, or check the weights and the data");
    return {outcome, sum(losses) / static_cast<double>(targets), batch.real_tokens(), targets};
  }

  Evaluation evaluate(const Batch& batch) {
    check(batch);
    for_each_wave(batch, [&](Wave wave) {
      infer(wave);
      passes_.forward(head(), head() + 1, [&](const BoundTile<T>& tile) { loss(wave, tile, 0); });
    });
    const auto losses = fetch_results(detail::count(batch.tokens));
    passes_.synchronize();
    working_ = false;
    return {sum(losses), batch.supervised_tokens()};
  }

  /// The logits of the token after `context`, which has 1 to `seq_len` tokens. It costs a whole forward pass.
  std::vector<float> predict(const std::vector<Token>& context) {
    const Index length = workload_.options.seq_len;
    detail::require(!context.empty() && detail::count(context) <= length, "predict takes 1 to ", length,
                    " tokens, not ", context.size());
    Batch batch{1, length, context, std::vector<Token>(static_cast<std::size_t>(length), no_target)};
    batch.tokens.resize(batch.targets.size(), context.back());  // No token sees those behind it.
    check(batch);
    for_each_wave(batch, [&](Wave wave) {
      infer(wave);
      passes_.forward(head(), head() + 1, [&](const BoundTile<T>& tile) {
        const auto last = hidden(0, wave[0]).slice_rows(detail::count(context) - 1, 1);
        PredictPass<Stream, T> pass{stream(), scratch(), tile.weights, tile.table, last};
        model_.head.predict(pass, Matrix<float>(buffers_->results.data, 1, workload_.vocabulary()));
      });
    });
    const auto logits = fetch_results(workload_.vocabulary());
    passes_.synchronize();
    working_ = false;
    return {logits.begin(), logits.end()};
  }

  /// Finishes pending updates first. The store may be read and written until the trainer's next call.
  ParameterStore& parameters() { return passes_.parameters(); }

  [[nodiscard]] const Forecast& forecast() const { return forecast_; }

  /// What the streams and the optimizer's workers did since the last call, if `trace` is on.
  std::vector<TimelineSpan> take_timeline() { return passes_.take_timeline(); }

 private:
  using Stream = typename B::Stream;
  using Wave = std::span<const detail::MicroBatch>;

  Forecast plan(const Machine& machine) {
    // A budget beyond what is free is no use.
    Budgets& budgets = workload_.options.budgets;
    if (budgets.gpu_bytes > machine.gpu_bytes) budgets.gpu_bytes = 0;
    if (budgets.host_bytes > machine.host_bytes) budgets.host_bytes = 0;
    detail::require(budgets.disk_bytes == 0 || !workload_.options.disk.empty(),
                    "a disk budget needs a folder to use");
    if (budgets.disk_bytes > machine.disk_bytes) budgets.disk_bytes = 0;
    Forecast result = detail::plan_workload(workload_, machine);
    if (!result.fits) throw OutOfMemory(result.problem);
    return result;
  }

  void check(const Batch& batch) const {
    detail::require(!working_, "the trainer takes no batch while one is under way, or after one has failed");
    detail::check_batch(batch, workload_);
  }

  Stream& stream() { return passes_.stream(); }
  [[nodiscard]] Scratch scratch() const { return Scratch(buffers_->scratch); }
  [[nodiscard]] Index head() const { return workload_.tiles() - 1; }
  static double sum(HostView<float> values) { return std::accumulate(values.begin(), values.end(), 0.0); }

  /// The hidden states of the wave's micro-batch `part`, or their gradient.
  [[nodiscard]] Matrix<T> hidden(std::size_t part, const detail::MicroBatch& micro) const {
    return {hidden_[part].template as<T>().data, micro.sequences.tokens(), workload_.width()};
  }

  /// Calls `f(micro, in, out)` for each micro-batch. What it writes to `out` is the next call's `in`.
  template <class F>
  void advance(Wave wave, F f) {
    for (std::size_t part = 0; part < wave.size(); ++part) {
      f(static_cast<Index>(part), wave[part], hidden(part, wave[part]),
        hidden(hidden_.size() - 1, wave[part]));
      std::swap(hidden_[part], hidden_.back());
    }
  }

  template <class F>
  void for_each_wave(const Batch& batch, F f) {
    working_ = true;
    passes_.select_rows(view_of(batch.tokens));
    detail::feed_batch(passes_, *buffers_, batch, forecast_.plan.micro_batch, parts_);
    const auto size = static_cast<std::size_t>(workload_.wave_size(forecast_.plan));
    for (std::size_t first = 0; first < parts_.size(); first += size) {
      f(Wave(parts_).subspan(first, std::min(size, parts_.size() - first)));
    }
  }

  void embed(Wave wave) {
    passes_.forward(0, 1, [&](const BoundTile<T>& tile) {
      advance(wave, [&](Index, const detail::MicroBatch& micro, Matrix<T>, Matrix<T> out) {
        EmbedPass<Stream, T> pass{stream(), scratch(), micro.weight_rows, tile.weights[0], out};
        model_.input.forward(pass);
      });
    });
  }

  void forward(const BoundTile<T>& tile, const detail::MicroBatch& micro, Saved saved, Matrix<T> in,
               Matrix<T> out) {
    ForwardPass<Stream, T> pass{{stream(), scratch(), saved, micro.sequences, tile.weights, in}, out};
    model_.with_layer(tile.index, [&](const auto& layer) { layer.forward(pass); });
  }

  void infer(Wave wave) {
    embed(wave);
    passes_.forward(1, head(), [&](const BoundTile<T>& tile) {
      advance(wave, [&](Index, const detail::MicroBatch& micro, Matrix<T> in, Matrix<T> out) {
        forward(tile, micro, {}, in, out);
      });
    });
  }

  void forward_saving(Wave wave) {
    passes_.forward(1, head(), [&](const BoundTile<T>& tile) {
      advance(wave, [&](Index part, const detail::MicroBatch& micro, Matrix<T> in, Matrix<T> out) {
        stash_.write(tile.index, part, [&](Saved saved) {
          copy(stream(), saved.memory.matrix<T>(in.rows, in.cols).flat(), in.flat());
          forward(tile, micro, saved, in, out);
        });
      });
    });
  }

  /// With a scale, the hidden states become their gradients.
  void loss(Wave wave, const BoundTile<T>& tile, float grad_scale) {
    advance(wave, [&](Index, const detail::MicroBatch& micro, Matrix<T> in, Matrix<T> out) {
      LossPass<Stream, T> pass{{stream(), scratch(), tile.weights, tile.table, in},
                               micro.targets,
                               buffers_->results.slice(micro.first_token, in.rows),
                               grad_scale,
                               tile.grads,
                               tile.table_grad,
                               out};
      model_.head.loss(pass);
    });
  }

  void backward(Wave wave) {
    passes_.backward(1, head(), [&](const BoundTile<T>& tile) {
      advance(wave, [&](Index part, const detail::MicroBatch& micro, Matrix<T> in, Matrix<T> out) {
        stash_.read(tile.index, part, [&](Saved saved) {
          const auto input = saved.memory.matrix<T>(in.rows, in.cols);
          BackwardPass<Stream, T> pass{
              {stream(), scratch(), saved, micro.sequences, tile.weights, input}, tile.grads, in, out};
          model_.with_layer(tile.index, [&](const auto& layer) { layer.backward(pass); });
        });
      });
    });
    passes_.backward(0, 1, [&](const BoundTile<T>& tile) {
      advance(wave, [&](Index, const detail::MicroBatch& micro, Matrix<T> in, Matrix<T>) {
        EmbedBackwardPass<Stream, T> pass{stream(),      scratch(), micro.gradient_rows,
                                          tile.grads[0], in,        micro.tokens};
        model_.input.backward(pass);
      });
    });
  }

  /// The view is valid once the pipeline has drained.
  HostView<float> fetch_results(Index size) {
    auto& pipeline = passes_.pipeline();
    pipeline.order(pipeline.compute, pipeline.download);
    copy(pipeline.download, buffers_->host_results.first(size), buffers_->results.first(size));
    return buffers_->host_results.first(size);
  }

  M model_;
  detail::Workload workload_;
  Forecast forecast_;
  detail::OwnedBuffers<B, detail::StepBuffers> buffers_;  // Before the passes, whose streams work on it.
  StreamedPasses<B, O, T> passes_;
  detail::ActivationStash<B> stash_;
  std::vector<DeviceView<std::byte>> hidden_;
  std::vector<detail::MicroBatch> parts_;
  int skipped_ = 0;
  bool working_ = false;  // A failure leaves it set: queued work may still be using the batch's buffers.
};

}  // namespace megatrain
