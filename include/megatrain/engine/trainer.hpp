// The ready trainer. It plans the memory, allocates it, and then runs layer-major steps on the streamed
// passes. This file is the public face and the construction. step/step_runner.hpp has the step itself.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "megatrain/engine/generation/backend_decoder.hpp"
#include "megatrain/engine/generation/generation_planner.hpp"
#include "megatrain/engine/planner.hpp"
#include "megatrain/engine/planning/agreement.hpp"
#include "megatrain/engine/planning/measure.hpp"
#include "megatrain/engine/step/step_runner.hpp"
#include "megatrain/engine/streamed_passes.hpp"
#include "megatrain/objectives/objective.hpp"

namespace megatrain {

/// Trains a model that may be far larger than the device.
///
///   Trainer trainer(backend, make_model(config), AdamW{}, {.batch_size = 8, .seq_len = 1024});
///   for (const Batch& batch : batches) std::cout << trainer.step(batch, 1e-4).loss << '\n';
///
/// The trainer owns the weights, the optimizer's state, and all memory that a step needs. It allocates that
/// memory once, in its constructor. The backend and the collective must outlive it. `T` is the type of the
/// matrix multiplications and the activations.
///
/// A batch that is refused changes nothing, and nor does a layer that throws outside a step. After any other
/// failure the trainer refuses all batches, because its state may be partly updated.
///
/// With a `collective`, the trainer is one of several ranks. All ranks make the same calls, each with the
/// whole batch, and all get the whole batch's results. A rank that fails alone must end the program, because
/// the others are waiting for it.
///
/// A trainer takes long to compile. To compile it once for several translation units, declare
/// `extern template class megatrain::Trainer<...>;` in a header, and the same without `extern` in one unit.
template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T = bf16>
class Trainer {
 public:
  /// Throws OutOfMemory, before it allocates, if no plan fits.
  Trainer(B& backend, M model, const O& optimizer, const TrainerOptions& options,
          AnyCollective<typename B::Stream> collective = {});
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  /// Takes one optimizer step on the mean cross-entropy of the batch's targets. It returns when the loss and
  /// the gradient's norm are known, and the updates go on in the background. A step whose gradient is not
  /// finite is skipped, and `TrainerOptions::max_skipped_steps` in a row throw.
  StepResult step(const Batch& batch, double learning_rate);

  /// Takes one optimizer step on another loss. That costs one more pass through the head; or one more through
  /// the whole model, if the objective couples samples that lie in different waves. With several ranks, each
  /// calls its objective equally often and with the same arguments, on the thread that called `step`.
  StepResult step(const Batch& batch, double learning_rate, const AnyObjective& objective);

  /// The same, for an `Objective` or a `TokenObjective`. The objective is not copied.
  template <detail::EitherObjective Loss>
  StepResult step(const Batch& batch, double learning_rate, const Loss& objective) {
    return step(batch, learning_rate, AnyObjective::referring_to(objective));
  }

  /// Makes a forward pass, and changes no weight. So do the next three calls.
  Evaluation evaluate(const Batch& batch);

  /// The log-probability of each sample: the sum over its targets.
  std::vector<double> log_probabilities(const Batch& batch);

  /// The log-probability of each token's target, and 0 where there is none.
  std::vector<float> token_log_probabilities(const Batch& batch);

  /// The logits of the token after `context`. If layers declare columns, `columns` gives them, with a row for
  /// each token of the context. `images` are as those of a `Prompt`, with their pixels.
  ///
  /// A trainer with `TrainerOptions::generation` prefills just the context, if that is a prompt which its
  /// decoder takes. Otherwise the context has 1 to `seq_len` tokens, and costs a pass of a whole sequence.
  std::vector<float> predict(const std::vector<Token>& context, const Columns& columns = {},
                             const std::vector<Image>& images = {});

  /// Makes a forward pass up to the head, and sets `states` to the last layer's output for each token, in the
  /// trainer's scalar type. With several ranks, each gets the rows of its own shard, which another trainer on
  /// the same ranks takes as a column. Give it the same `states` each time, and it allocates only once. It
  /// returns where the time went.
  TimeSplit hidden_states(const Batch& batch, ColumnValues& states);

  /// Opens a `Decoder`, calls its `generate`, and closes it. The decoder is that of
  /// `TrainerOptions::generation`, or else one that is planned for these prompts.
  std::vector<Completion> generate(const std::vector<Prompt>& prompts, const Sampling& sampling = {},
                                   const GenerationCallbacks& callbacks = {});

  /// Finishes pending updates, and lends the trainer's weights and idle memory to a decoder. The trainer
  /// refuses all other calls while that lives. Throws OutOfMemory if it does not fit, and InvalidArgument if
  /// the model cannot generate.
  Decoder decoder(const GenerationOptions& options);

  /// The same, for the work of `TrainerOptions::generation`, which always fits.
  Decoder decoder();

  /// Finishes pending updates first. The store may then be read and written until the trainer's next call.
  ParameterStore& parameters();

  /// The plan in use, and its cost.
  [[nodiscard]] const Forecast& forecast() const;

  /// The device memory in which the trainer works, and which has nothing that matters between its calls. It
  /// never moves. It may be used only during a loan.
  [[nodiscard]] DeviceView<std::byte> idle_memory() const;

  /// Waits until the device is done with `idle_memory()`. Updates on the host go on during the loan.
  IdleMemoryLoan lend_idle_memory();

  /// What the streams and the optimizer's workers did since the last call, if `TrainerOptions::trace` is on.
  std::vector<TimelineSpan> take_timeline();

 private:
  using Stream = typename B::Stream;

  Forecast make_plan(B& backend, const O& optimizer);

  // Each member is built from those above it. The buffers come before the passes, so that the passes' streams
  // finish their work before that memory is freed.
  B* backend_;
  AnyCollective<Stream> collective_;
  M model_;
  detail::ModelCallsFor<M, Stream, T> model_calls_;
  detail::Workload workload_;
  Machine machine_;  // `make_plan` fills it in.
  Forecast forecast_;
  DeviceArena<B> own_working_memory_;     // It is empty if the working memory is borrowed.
  DeviceView<std::byte> working_memory_;  // The step's buffers lie at its start, and the passes' behind them.
  detail::BorrowingBuffers<B, detail::StepBuffers> buffers_;
  StreamedPasses<B, O, T> passes_;
  detail::StepRunner<B, T> runner_;
};

namespace detail {

/// Plans a run that is about to start on `machine`, or throws. `ranks` is null for a rank that is alone.
inline Forecast plan_to_run(Workload& workload, const Machine& machine, Ranks* ranks) {
  limit_budgets(workload.options, machine);
  if (ranks != nullptr) return agree_on_plan(*ranks, workload, machine);
  Forecast forecast = plan_workload(workload, machine);
  if (!forecast.fits) throw OutOfMemory(forecast.problem);
  return forecast;
}

}  // namespace detail

// The members are defined outside the class, and so are not inline. That lets `extern template` keep the
// compiler from instantiating them.

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
Trainer<B, M, O, T>::Trainer(B& backend, M model, const O& optimizer, const TrainerOptions& options,
                             AnyCollective<typename B::Stream> collective)
    : backend_(&backend),
      collective_(std::move(collective)),
      model_(std::move(model)),
      model_calls_(model_),
      workload_(detail::make_generating_workload<T>(model_, detail::StateFormat::of(optimizer, dtype_of<T>),
                                                    options, backend.info().kernels, collective_.size())),
      forecast_(make_plan(backend, optimizer)),
      own_working_memory_(backend, options.borrowed_memory.empty() ? forecast_.idle_bytes : 0),
      working_memory_(options.borrowed_memory.empty()
                          ? own_working_memory_.template allocate<std::byte>("working", forecast_.idle_bytes)
                          : options.borrowed_memory),
      buffers_(backend, working_memory_, workload_, forecast_.plan, workload_.profile(forecast_.plan)),
      passes_(backend, workload_.layouts, optimizer,
              buffers_->with_memory(workload_.streaming_options(forecast_.plan), buffers_.rest()),
              collective_),
      runner_(backend, collective_.others(), model_calls_, workload_, forecast_.plan, *buffers_, passes_) {}

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
Trainer<B, M, O, T>::~Trainer() = default;

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
Forecast Trainer<B, M, O, T>::make_plan(B& backend, const O& optimizer) {
  // Measuring the machine's rates takes about a second, which a small model is not worth. Beside a trainer
  // that lends its memory, there is no room for it.
  const TrainerOptions& options = workload_.options;
  const bool measures =
      model_.parameters() >= Machine::least_measured_parameters && options.borrowed_memory.empty();
  const Machine own = measures ? measure_machine<T>(backend, optimizer, options.threads, options.disk)
                               : describe_machine(backend, options.disk);
  machine_ = join_machines(backend, collective_, own);
  return detail::plan_to_run(workload_, machine_, collective_.others());
}

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
StepResult Trainer<B, M, O, T>::step(const Batch& batch, double learning_rate) {
  return runner_.step(batch, learning_rate, AnyObjective());
}

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
StepResult Trainer<B, M, O, T>::step(const Batch& batch, double learning_rate,
                                     const AnyObjective& objective) {
  return runner_.step(batch, learning_rate, objective);
}

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
Evaluation Trainer<B, M, O, T>::evaluate(const Batch& batch) {
  return runner_.evaluate(batch);
}

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
std::vector<double> Trainer<B, M, O, T>::log_probabilities(const Batch& batch) {
  const std::vector<float> of_tokens = runner_.token_log_probabilities(batch);  // This checks the batch.
  return detail::sum_by_sample(batch.sample_numbers(), of_tokens);
}

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
std::vector<float> Trainer<B, M, O, T>::token_log_probabilities(const Batch& batch) {
  return runner_.token_log_probabilities(batch);
}

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
std::vector<float> Trainer<B, M, O, T>::predict(const std::vector<Token>& context, const Columns& columns,
                                                const std::vector<Image>& images) {
  const bool is_prompt = forecast_.generation && columns.empty() && !context.empty() &&
                         detail::count(context) < forecast_.generation->plan.shape.longest &&
                         (images.empty() || forecast_.generation->plan.shape.images);
  if (!is_prompt) return runner_.predict(context, columns, images);
  const Prompt prompt{.tokens = context, .max_new_tokens = 1, .images = images};
  return generate({prompt}, {.temperature = 0, .return_logits = true}).front().logits;
}

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
std::vector<Completion> Trainer<B, M, O, T>::generate(const std::vector<Prompt>& prompts,
                                                      const Sampling& sampling,
                                                      const GenerationCallbacks& callbacks) {
  if (workload_.options.generation) return decoder().generate(prompts, sampling, callbacks);
  // Ranks with different prompts would plan different decoders, so they compare those first.
  if (Ranks* const ranks = collective_.others()) detail::require_same_prompts(*ranks, prompts, sampling);
  if (prompts.empty()) return {};
  return decoder(detail::options_for_prompts(prompts, workload_)).generate(prompts, sampling, callbacks);
}

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
Decoder Trainer<B, M, O, T>::decoder(const GenerationOptions& options) {
  runner_.require_idle();
  Ranks* const ranks = collective_.others();
  const GenerationForecast plan = detail::plan_in_idle_memory(workload_, machine_, forecast_, options, ranks);
  auto device = std::make_unique<detail::BackendDecoder<B, T>>(*backend_, passes_, model_calls_, workload_,
                                                               plan, working_memory_);
  return {std::move(device), ranks, plan, workload_.vocabulary(), workload_.tower};
}

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
Decoder Trainer<B, M, O, T>::decoder() {
  if (!workload_.options.generation)
    throw InvalidArgument(
        "the trainer has no TrainerOptions::generation, so give its decoder options of its own");
  return decoder(*workload_.options.generation);
}

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
TimeSplit Trainer<B, M, O, T>::hidden_states(const Batch& batch, ColumnValues& states) {
  return runner_.hidden_states(batch, states);
}

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
ParameterStore& Trainer<B, M, O, T>::parameters() {
  return passes_.parameters();
}

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
const Forecast& Trainer<B, M, O, T>::forecast() const {
  return forecast_;
}

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
DeviceView<std::byte> Trainer<B, M, O, T>::idle_memory() const {
  return working_memory_;
}

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
IdleMemoryLoan Trainer<B, M, O, T>::lend_idle_memory() {
  return passes_.lend_working_memory();
}

template <detail::CheckedBackend B, detail::CheckedModel M, detail::CheckedOptimizer O, Scalar T>
std::vector<TimelineSpan> Trainer<B, M, O, T>::take_timeline() {
  return passes_.take_timeline();
}

}  // namespace megatrain
