// The ready trainer: plans memory, then runs layer-major steps on the streamed passes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "megatrain/engine/planning/agreement.hpp"
#include "megatrain/engine/planning/measure.hpp"
#include "megatrain/engine/step/batch_share.hpp"
#include "megatrain/engine/step/objective_weights.hpp"
#include "megatrain/engine/step/wave_passes.hpp"
#include "megatrain/engine/streamed_passes.hpp"

namespace megatrain {

struct StepResult : StepOutcome {
  double loss = 0;   ///< The mean over the targets, each times its weight; or an objective's loss.
  Index tokens = 0;  ///< Without padding.
  Index targets = 0;
  std::vector<float> auxiliary{};  ///< The layers' auxiliary sums over the step, one layer's after another.
  /// After a step on an objective: each sample's, before the update.
  std::vector<double> log_probabilities{};
  std::vector<float> token_log_probabilities{};  ///< Likewise, each token's.
};

struct Evaluation {
  double loss_sum = 0;
  Index targets = 0;
  /// The targets that are the argmax of their logits. The batch's weights do not count here. It is 0 for a
  /// head that does not set `LossPass::correct`.
  Index correct = 0;
};

/// A batch that is refused changes nothing, and nor does a layer that throws outside a step. After any other
/// failure on the way, the trainer refuses all batches.
///
/// With a `collective` it is one of several ranks. All make the same calls, each with the whole batch, and
/// all get the whole batch's results. A rank that fails alone must end the program: the others are waiting
/// for it.
template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T = bf16>
class Trainer {
 public:
  /// Throws OutOfMemory, before it allocates, if no plan fits.
  Trainer(B& backend, M model, const O& optimizer, const TrainerOptions& options,
          AnyCollective<typename B::Stream> collective = {})
      : collective_(std::move(collective)),
        model_(std::move(model)),
        workload_(detail::make_workload<T>(model_, detail::StateFormat::of(optimizer, dtype_of<T>), options,
                                           backend.info().kernels, collective_.size())),
        forecast_(
            plan(join_machines(backend, collective_,
                               model_.parameters() < Machine::least_measured_parameters
                                   ? describe_machine(backend, options.disk)
                                   : measure_machine<T>(backend, optimizer, options.threads, options.disk)))),
        profile_(workload_.profile(forecast_.plan)),
        buffers_(backend, {}, workload_, forecast_.plan, profile_),
        passes_(backend, workload_.layouts, optimizer,
                buffers_->lend_to(workload_.streaming_options(forecast_.plan)), collective_),
        waves_(backend, model_, workload_, *buffers_, passes_) {}

  /// One optimizer step. A step whose gradient is not finite is skipped, and too many in a row throw.
  StepResult step(const Batch& batch, double learning_rate) {
    check(batch);
    return take_step(batch, learning_rate);
  }

  /// A step on another loss. It costs one more pass through the head; or through the whole model, if the
  /// objective couples samples that lie in different waves.
  template <detail::EitherObjective Loss>
  StepResult step(const Batch& batch, double learning_rate, const Loss& objective) {
    return step(batch, learning_rate, AnyObjective::referring_to(objective));
  }

  StepResult step(const Batch& batch, double learning_rate, const AnyObjective& objective) {
    if (objective.empty()) return step(batch, learning_rate);
    check(batch);
    detail::ObjectiveWeights bound(batch, objective);
    return step_on(batch, learning_rate, bound);
  }

  Evaluation evaluate(const Batch& batch) {
    check(batch);
    working_ = true;
    const Index own_tokens = feed_share(batch);
    const Index first = detail::BatchColumns::correct * own_tokens;
    const DeviceView<Token> marks = buffers_->numbers.slice(first, own_tokens);
    const HostView<Token> host_marks = buffers_->host_numbers.slice(first, own_tokens);
    zero(passes_.stream(), marks);
    for_each_wave([&](detail::Wave wave) { waves_.evaluate(wave, marks); });
    fetch(host_marks, marks);
    const HostView<float> losses = finish_inference(own_tokens);
    Index correct = std::ranges::count(host_marks, 1);
    if (Ranks* ranks = collective_.others()) correct = detail::sum_over(*ranks, correct);
    return {.loss_sum = sum(batch, of_all_ranks(batch, losses)),
            .targets = batch.supervised_tokens(),
            .correct = correct};
  }

  /// Of each sample's targets together.
  std::vector<double> log_probabilities(const Batch& batch) {
    const std::vector<float> of_tokens = token_log_probabilities(batch);
    return detail::sum_by_sample(batch.sample_numbers(), of_tokens);
  }

  std::vector<float> token_log_probabilities(const Batch& batch) {
    return detail::log_probabilities_from(token_losses(batch));
  }

  /// The logits of the token after `context`, which has 1 to `seq_len` tokens. It costs a whole forward pass.
  std::vector<float> predict(const std::vector<Token>& context) {
    if (profile_.cannot_predict) std::rethrow_exception(profile_.cannot_predict);
    const Index length = workload_.options.seq_len;
    detail::require(!context.empty() && detail::count(context) <= length, "predict takes 1 to ", length,
                    " tokens, not ", context.size());
    Batch batch{1, length, context, std::vector<Token>(static_cast<std::size_t>(length), no_target)};
    batch.tokens.resize(batch.targets.size(), context.back());
    // The filler is a sample of its own, because LongRoPE chooses its factors by a sample's length.
    batch.positions.resize(batch.tokens.size());
    const auto filler = batch.positions.begin() + detail::count(context);
    std::iota(batch.positions.begin(), filler, 0);
    std::iota(filler, batch.positions.end(), 0);
    check(batch);
    working_ = true;
    passes_.select_rows(view_of(batch.tokens));
    feed(batch, 0);  // Every rank computes it all.
    for_each_wave([&](detail::Wave wave) { waves_.predict(wave, detail::count(context) - 1); });
    const HostView<float> logits = finish_inference(workload_.vocabulary());
    return {logits.begin(), logits.end()};
  }

  /// Finishes pending updates first. The store may be read and written until the trainer's next call.
  ParameterStore& parameters() { return passes_.parameters(); }

  [[nodiscard]] const Forecast& forecast() const { return forecast_; }

  /// What the streams and the optimizer's workers did since the last call, if `trace` is on.
  std::vector<TimelineSpan> take_timeline() { return passes_.take_timeline(); }

 private:
  using Passes = StreamedPasses<B, O, T>;

  Forecast plan(const Machine& machine) {
    // A budget beyond what is free is no use.
    Budgets& budgets = workload_.options.budgets;
    if (budgets.gpu_bytes > machine.gpu_bytes) budgets.gpu_bytes = 0;
    if (budgets.host_bytes > machine.host_bytes) budgets.host_bytes = 0;
    detail::require(budgets.disk_bytes == 0 || !workload_.options.disk.empty(),
                    "a disk budget needs a folder to use");
    if (budgets.disk_bytes > machine.disk_bytes) budgets.disk_bytes = 0;
    if (Ranks* ranks = collective_.others()) return detail::agree_on_plan(*ranks, workload_, machine);
    Forecast result = detail::plan_workload(workload_, machine);
    if (!result.fits) throw OutOfMemory(result.problem);
    return result;
  }

  void check(const Batch& batch) const {
    detail::require(!working_, "the trainer takes no batch while one is under way, or after one has failed");
    if (Ranks* ranks = collective_.others()) detail::require_same_batch(*ranks, batch);
    detail::check_batch(batch, workload_);
  }

  /// `weigh`, if given, is called between the passes of each wave.
  StepResult take_step(const Batch& batch, double learning_rate,
                       const std::function<void(detail::Wave)>& weigh = {}) {
    const Index targets = batch.supervised_tokens();
    detail::require(targets > 0, "the batch has no targets to train on");
    detail::require(batch.weights.empty() || detail::WeighsTokens<decltype(model_.head)>,
                    "the batch has weights, but the model's head does not declare weighs_tokens");
    const Index parts =
        detail::ceil_div(detail::ceil_div(batch.sequences, collective_.size()), forecast_.plan.micro_batch);
    passes_.begin_step(learning_rate, detail::ceil_div(parts, workload_.wave_size(forecast_.plan)));
    working_ = true;
    zero(passes_.stream(), buffers_->auxiliary);
    const Index own_tokens = feed_share(batch);
    for_each_wave([&](detail::Wave wave) { waves_.train(wave, 1 / static_cast<float>(targets), weigh); });
    if (!workload_.needs_one_wave) passes_.all_reduce(buffers_->auxiliary);
    const HostView<float> losses = fetch_results(own_tokens);
    const HostView<float> auxiliary = buffers_->host_auxiliary;
    copy(passes_.pipeline().download, auxiliary, buffers_->auxiliary);
    const StepOutcome outcome = passes_.end_step();
    const double loss = sum(batch, of_all_ranks(batch, losses)) / static_cast<double>(targets);
    working_ = false;
    skipped_ = outcome.skipped() ? skipped_ + 1 : 0;
    detail::require<NumericError>(
        skipped_ == 0 || skipped_ < workload_.options.max_skipped_steps, "the gradient was not finite in ",
        skipped_, " steps in a row; lower the learning rate, or check the weights and the data");
    return {outcome, loss, batch.real_tokens(), targets, {auxiliary.begin(), auxiliary.end()}};
  }

  StepResult step_on(Batch batch, double learning_rate, detail::ObjectiveWeights& objective) {
    const Index share = detail::ceil_div(batch.sequences, collective_.size()) * batch.length;
    const Index wave_tokens = workload_.wave_size(forecast_.plan) * forecast_.plan.micro_batch * batch.length;
    const bool in_passing = objective.couples_stay_within_waves(share, wave_tokens);
    if (!in_passing) objective.update(token_losses(batch));
    batch.weights.resize(batch.tokens.size());
    objective.write_weights(0, view_of(batch.weights));
    const auto weigh = [&](detail::Wave wave) {
      const Index first = wave.front().first_token, size = detail::whole_wave(wave).tokens();
      const HostView<float> losses = buffers_->host_results.first(share);
      const HostView<float> weights = buffers_->host_loss_weights.slice(first, size);
      copy(passes_.stream(), losses.slice(first, size), buffers_->results.slice(first, size));
      passes_.stream().synchronize();
      std::fill(losses.begin() + first + size, losses.end(), 0.0F);
      objective.update(of_all_ranks(batch, losses));
      objective.write_weights(collective_.rank() * share + first, weights);
      copy(passes_.stream(), buffers_->loss_weights.slice(first, size), weights);
    };
    StepResult result = in_passing ? take_step(batch, learning_rate, weigh) : take_step(batch, learning_rate);
    result.loss = objective.loss();
    result.log_probabilities = objective.sample_log_probabilities();
    result.token_log_probabilities = objective.token_log_probabilities();
    return result;
  }

  static double sum(const Batch& batch, HostView<float> losses) {
    if (batch.weights.empty()) return std::accumulate(losses.begin(), losses.end(), 0.0);
    return std::inner_product(losses.begin(), losses.end(), batch.weights.begin(), 0.0);
  }

  void feed(const Batch& batch, Index filler) {
    detail::feed_batch(passes_, *buffers_, batch, filler, forecast_.plan.micro_batch, parts_);
  }

  /// Returns the tokens of this rank's share.
  Index feed_share(const Batch& batch) {
    passes_.select_rows(view_of(batch.tokens));
    if (collective_.size() == 1) {
      feed(batch, 0);
      return detail::count(batch.tokens);
    }
    const detail::BatchShare share(batch, collective_.rank(), collective_.size());
    feed(share.batch, share.filler);
    return detail::count(share.batch.tokens);
  }

  /// A number for each token, from those of this rank's share. They last until the next batch.
  HostView<float> of_all_ranks(const Batch& batch, HostView<float> own) {
    if (collective_.size() == 1) return own;
    joined_ = detail::join_shares(*collective_.others(), own, detail::count(batch.tokens));
    return view_of(joined_);
  }

  template <class F>
  void for_each_wave(F f) {
    const auto size = static_cast<std::size_t>(workload_.wave_size(forecast_.plan));
    for (std::size_t first = 0; first < parts_.size(); first += size) {
      f(detail::Wave(parts_).subspan(first, std::min(size, parts_.size() - first)));
    }
  }

  /// Ends a pass outside a step, and returns the first `results` that it has left.
  HostView<float> finish_inference(Index results) {
    const HostView<float> fetched = fetch_results(results);
    passes_.synchronize();
    working_ = false;
    if (const std::exception_ptr failure = waves_.take_failure()) std::rethrow_exception(failure);
    return fetched;
  }

  HostView<float> token_losses(const Batch& batch) {
    check(batch);
    working_ = true;
    const Index own_tokens = feed_share(batch);
    for_each_wave([&](detail::Wave wave) { waves_.evaluate(wave, {}); });
    return of_all_ranks(batch, finish_inference(own_tokens));
  }

  /// Queues a download behind the work on the compute stream.
  template <class Number>
  void fetch(HostView<Number> to, DeviceView<Number> from) {
    auto& pipeline = passes_.pipeline();
    pipeline.order(pipeline.compute, pipeline.download);
    copy(pipeline.download, to, from);
  }

  /// The view is valid once the pipeline has drained.
  HostView<float> fetch_results(Index size) {
    fetch(buffers_->host_results.first(size), buffers_->results.first(size));
    return buffers_->host_results.first(size);
  }

  AnyCollective<typename B::Stream> collective_;
  M model_;
  detail::Workload workload_;
  Forecast forecast_;
  detail::Profile profile_;
  detail::OwnedBuffers<B, detail::StepBuffers> buffers_;  // Before the passes, whose streams work on it.
  Passes passes_;
  detail::WavePasses<B, M, Passes, T> waves_;
  std::vector<detail::MicroBatch> parts_;
  std::vector<float> joined_;
  int skipped_ = 0;
  bool working_ = false;  // A failure leaves it set: queued work may still be using the batch's buffers.
};

}  // namespace megatrain
