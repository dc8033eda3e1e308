// Carries out a trainer's calls on whole batches: it checks a batch, uploads this rank's shard, takes that
// through the model wave by wave, and gathers the results of all ranks. Start reading at `train`.
#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <functional>
#include <numeric>
#include <vector>

#include "megatrain/engine/step/batch_checks.hpp"
#include "megatrain/engine/step/batch_feed.hpp"
#include "megatrain/engine/step/objective_weights.hpp"
#include "megatrain/engine/step/prediction_batch.hpp"
#include "megatrain/engine/step/results.hpp"
#include "megatrain/engine/step/wave_passes.hpp"

namespace megatrain::detail {

/// The sum of the losses, each times its weight. Empty `weights` mean 1 for every token.
inline double weighted_sum(const std::vector<float>& losses, HostView<const float> weights) {
  if (weights.empty()) return std::accumulate(losses.begin(), losses.end(), 0.0);
  return std::inner_product(losses.begin(), losses.end(), weights.begin(), 0.0);
}

/// `Trainer` forwards its calls to this class, and documents them. It owns no device memory and no streams.
template <Backend B, Scalar T>
class StepRunner {
 public:
  using Stream = typename B::Stream;
  using Passes = StreamedPassesBase<B, T>;

  /// All arguments must outlive it. `ranks` is null for a rank that is alone.
  StepRunner(B& backend, Ranks* ranks, const ModelCalls<Stream, T>& model, const Workload& workload,
             const Plan& plan, const StepBuffers& buffers, Passes& passes)
      : ranks_(ranks),
        workload_(&workload),
        plan_(&plan),
        buffers_(&buffers),
        passes_(&passes),
        feed_(buffers, workload, plan),
        waves_(backend, model, workload, buffers, passes),
        wave_uploaded_(backend.make_event()) {}

  StepResult step(const Batch& batch, double learning_rate, const AnyObjective& objective) {
    check(batch, workload_->columns);
    if (objective.empty()) return train(batch, learning_rate, view_of(batch.weights), {});
    return train_on_objective(batch, learning_rate, objective);
  }

  Evaluation evaluate(const Batch& batch) {
    check(batch, workload_->columns);
    const BatchShard shard = own_shard(batch);
    begin_batch(batch, shard, view_of(batch.weights));
    const Mirrored<Token> correct_marks = feed_.correct_marks();
    zero(passes_->stream(), correct_marks.device);
    for_each_wave([&](Wave wave) { waves_.evaluate(wave, correct_marks.device); });
    queue_download(correct_marks);
    const HostView<float> own_losses = finish_inference(shard.tokens);

    const Index own_correct = std::count(correct_marks.host.begin(), correct_marks.host.end(), 1);
    const Index correct = sum_over_ranks(ranks_, own_correct);
    return {.loss_sum = weighted_sum(gather_shards(ranks_, own_losses, batch), view_of(batch.weights)),
            .targets = batch.supervised_tokens(),
            .correct = correct};
  }

  std::vector<float> token_log_probabilities(const Batch& batch) {
    check(batch, workload_->columns);
    const std::vector<float> losses = token_losses(batch);
    return log_probabilities_from(view_of(losses));
  }

  TimeSplit hidden_states(const Batch& batch, ColumnValues& states) {
    check(batch, prediction_columns(*workload_));
    const BatchShard shard = own_shard(batch);
    states.type = column_type_of<T>;
    states.width = workload_->width();
    states.is_shard = ranks_ != nullptr;
    // Room for the largest batch is reserved at once, so that a later one never needs a second buffer.
    const Index row_bytes = column_row_bytes(states.type, states.width);
    states.bytes.reserve(static_cast<std::size_t>(workload_->tokens() * row_bytes));
    states.bytes.resize(static_cast<std::size_t>(shard.tokens * row_bytes));

    begin_batch(batch, shard, {});
    for_each_wave([&, this](Wave wave) {
      waves_.download_hidden_states(wave, view_of(states.bytes).template as<T>());
    });
    const TimeSplit time = passes_->synchronize();
    finish_inference(0);
    return time;
  }

  std::vector<float> predict(const std::vector<Token>& context, const Columns& columns,
                             const std::vector<Image>& images) {
    if (const std::exception_ptr failure = workload_->profile(*plan_).predict_failure)
      std::rethrow_exception(failure);
    const Batch batch = prediction_batch(context, columns, images, workload_->options.seq_len);
    check(batch, prediction_columns(*workload_));
    begin_batch(batch, BatchShard::whole(batch), {});  // Every rank computes the one sequence.
    for_each_wave([&](Wave wave) { waves_.predict(wave, count(context) - 1); });
    const HostView<float> logits = finish_inference(workload_->vocabulary());
    return {logits.begin(), logits.end()};
  }

  void require_idle() const {
    passes_->require_not_lent();
    require(!busy_, "the trainer takes no batch while one is under way, or after one has failed");
  }

 private:
  /// One optimizer step on a batch that has been checked. `weights` is empty, or has one for each of its
  /// tokens. `set_weights` is empty, or replaces them between the passes of each wave: see
  /// `WavePasses::train`.
  StepResult train(const Batch& batch, double learning_rate, HostView<const float> weights,
                   const std::function<void(Wave)>& set_weights) {
    // 1. Refuse what cannot be trained on. Nothing has changed up to the end of `begin_step`.
    const Index targets = batch.supervised_tokens();
    require(targets > 0, "the batch has no targets to train on");
    require(weights.empty() || workload_->head_weighs_tokens,
            "the batch has weights, but the model's head does not declare weighs_tokens");
    const BatchShard shard = own_shard(batch);
    passes_->begin_step(learning_rate, ceil_div(shard.tokens, workload_->wave_tokens(*plan_)));

    // 2. Upload this rank's shard. The layers' auxiliary sums start from zero.
    busy_ = true;
    const Mirrored<float> auxiliary = buffers_->auxiliary;
    zero(passes_->stream(), auxiliary.device);
    begin_batch(batch, shard, weights);

    // 3. Take each wave through the model and back. The loss is a mean over the targets of all ranks, so the
    //    gradients of all waves and ranks simply add up.
    const float grad_scale = 1 / static_cast<float>(targets);
    for_each_wave([&](Wave wave) { waves_.train(wave, grad_scale, set_weights); });

    // 4. Queue the downloads of the losses and the auxiliary sums. A step that needs one wave has added up
    //    the ranks' sums already, before its backward pass.
    if (!workload_->needs_one_wave) passes_->all_reduce(auxiliary.device);
    const Mirrored<float> own_losses = buffers_->results.first(shard.tokens);
    queue_download(own_losses);
    copy(passes_->pipeline().download, auxiliary.host, auxiliary.device);

    // 5. The host waits here until the gradient's norm is known, and with it those downloads are done. The
    //    updates then go on in the background, and the next batch's forward pass waits for them tile by tile.
    StepResult result{passes_->end_step()};
    const std::vector<float> losses = gather_shards(ranks_, own_losses.host, batch);
    busy_ = false;
    count_skipped_steps(result.skipped());

    result.loss = weighted_sum(losses, weights) / static_cast<double>(targets);
    result.tokens = batch.real_tokens();
    result.targets = targets;
    result.auxiliary.assign(auxiliary.host.begin(), auxiliary.host.end());
    return result;
  }

  /// The objective's slopes become the tokens' weights, and they depend on the tokens' losses. So the losses
  /// must be known before the backward pass starts. There are two ways to get them.
  StepResult train_on_objective(const Batch& batch, double learning_rate, const AnyObjective& any_objective) {
    ObjectiveWeights objective(batch, any_objective);
    std::vector<float> weights(batch.tokens.size());
    std::function<void(Wave)> set_weights;
    if (objective.couples_stay_within_waves(own_shard(batch).tokens, workload_->wave_tokens(*plan_))) {
      // A wave's weights depend only on its own losses, which cost one more pass through the head.
      set_weights = [&, this](Wave wave) { weigh_wave(batch, wave, objective); };
    } else {
      // They depend on other waves too, so the whole batch first makes a forward pass through the model.
      const std::vector<float> losses = token_losses(batch);
      objective.update(view_of(losses));
      objective.write_weights(0, view_of(weights));
    }
    StepResult result = train(batch, learning_rate, view_of(weights), set_weights);
    result.loss = objective.loss();
    result.log_probabilities = objective.sample_log_probabilities();
    result.token_log_probabilities = objective.token_log_probabilities();
    return result;
  }

  /// Runs between a wave's two passes. The host waits for the wave's losses, and the device then waits for
  /// the weights that the host makes of them.
  void weigh_wave(const Batch& batch, Wave wave, ObjectiveWeights& objective) {
    const BatchShard shard = own_shard(batch);
    const Index first = wave.front().first_token;
    const Index tokens = wave_tokens(wave);
    Stream& stream = passes_->stream();

    const Mirrored<float> wave_losses = buffers_->results.slice(first, tokens);
    copy(stream, wave_losses.host, wave_losses.device);
    stream.synchronize();

    // The host still has the losses of the earlier waves. Those of the later ones are not known yet.
    const HostView<float> own_losses = buffers_->results.host.first(shard.tokens);
    std::fill(own_losses.begin() + first + tokens, own_losses.end(), 0.0F);
    const std::vector<float> losses = gather_shards(ranks_, own_losses, batch);
    objective.update(view_of(losses));

    const Mirrored<float> wave_weights = buffers_->loss_weights.slice(first, tokens);
    objective.write_weights(shard.first_token + first, wave_weights.host);
    copy(stream, wave_weights.device, wave_weights.host);
  }

  void count_skipped_steps(bool skipped) {
    skipped_in_a_row_ = skipped ? skipped_in_a_row_ + 1 : 0;
    require<NumericError>(!skipped || skipped_in_a_row_ < workload_->options.max_skipped_steps,
                          "the gradient was not finite in ", skipped_in_a_row_,
                          " steps in a row; lower the learning rate, or check the weights and the data");
  }

  /// The unweighted loss of each token of a batch that has been checked.
  std::vector<float> token_losses(const Batch& batch) {
    const BatchShard shard = own_shard(batch);
    begin_batch(batch, shard, view_of(batch.weights));
    for_each_wave([&](Wave wave) { waves_.evaluate(wave, {}); });
    return gather_shards(ranks_, finish_inference(shard.tokens), batch);
  }

  /// The ranks compare their batches first, so that all of them refuse a batch if any does.
  void check(const Batch& batch, const std::vector<Column>& declared_columns) const {
    require_idle();
    if (ranks_ != nullptr) require_same_batch(*ranks_, batch);
    check_batch(batch, *workload_, declared_columns);
  }

  [[nodiscard]] BatchShard own_shard(const Batch& batch) const {
    return ranks_ != nullptr ? BatchShard::of(batch, ranks_->rank(), ranks_->size())
                             : BatchShard::whole(batch);
  }

  /// Queues the upload of the shard's inputs, and makes the compute stream wait for it.
  void begin_batch(const Batch& batch, const BatchShard& shard, HostView<const float> weights) {
    busy_ = true;
    waves_.begin_batch();
    // Every rank selects the table's rows for the whole batch, because the ranks share the table.
    passes_->select_rows(view_of(batch.tokens));
    feed_.stage(
        batch, shard, weights, [&](Token id) { return passes_->weight_row(id); },
        [&](Token id) { return passes_->gradient_row(id); });

    TimedPipeline<B>& pipeline = PassAccess::timed_pipeline(*passes_);
    pipeline.queue_upload("batch", -1, feed_.staged_indices().device, feed_.staged_indices().host);
    copy(pipeline.upload, feed_.staged_weights().device, feed_.staged_weights().host);
    pipeline.mark_upload_wait();
    pipeline.order(pipeline.upload, pipeline.compute);
  }

  /// Calls `run` for each wave of the batch that was begun, behind the upload of its columns and images.
  void for_each_wave(const std::function<void(Wave)>& run) {
    for (const Wave wave : feed_.waves()) {
      if (!workload_->columns.empty() || !workload_->tower.empty()) upload_wave(wave);
      run(wave);
    }
  }

  /// All waves use the same memory for those, on the host and on the device. The host waits until the
  /// last wave's rows have left its side. The copy runs on the compute stream, and so behind the layers that
  /// read those rows. On the upload stream, that wait would hold up the prefetch of the next weights.
  void upload_wave(Wave wave) {
    wave_uploaded_.synchronize();
    for (const Mirrored<std::byte>& rows : feed_.stage_wave(wave))
      copy(passes_->stream(), rows.device, rows.host);
    passes_->stream().record(wave_uploaded_);
  }

  /// Queues a download behind the work that is on the compute stream.
  template <class U>
  void queue_download(Mirrored<U> values) {
    StreamPipeline<B>& pipeline = passes_->pipeline();
    pipeline.order(pipeline.compute, pipeline.download);
    copy(pipeline.download, values.host, values.device);
  }

  /// Waits for a pass outside a step, and returns the first `size` results that it has left. If a layer threw
  /// in it, this throws the same, now that the trainer can take further batches.
  HostView<float> finish_inference(Index size) {
    const Mirrored<float> results = buffers_->results.first(size);
    queue_download(results);
    passes_->synchronize();
    busy_ = false;
    if (const std::exception_ptr failure = waves_.take_failure()) std::rethrow_exception(failure);
    return results.host;
  }

  Ranks* ranks_;
  const Workload* workload_;
  const Plan* plan_;
  const StepBuffers* buffers_;
  Passes* passes_;
  BatchFeed feed_;
  WavePasses<B, T> waves_;
  typename B::Event wave_uploaded_;
  int skipped_in_a_row_ = 0;
  bool busy_ = false;  // A failure leaves it set, because queued work may still be using the batch's buffers.
};

}  // namespace megatrain::detail
