#include "training/run/sample_trainer.hpp"

#include <algorithm>
#include <cmath>
#include <exception>
#include <functional>
#include <string_view>
#include <utility>

#include "training/events/batch_loop.hpp"
#include "training/generation/sampling.hpp"
#include "training/model/model_identity.hpp"
#include "training/options/option_notes.hpp"
#include "training/run/batch_defaults.hpp"
#include "training/run/open_teacher.hpp"
#include "training/run/open_workload.hpp"
#include "training/run/run_identity.hpp"
#include "training/run/schedule.hpp"
#include "training/workload/allocation.hpp"
#include "training/workload/fit.hpp"
#include "training/workload/images.hpp"

namespace command {
namespace {

/// Puts a caller's objective into the form that the engine takes, for one step. No failure of it reaches the
/// engine, which could not go on after one, and would have to end all ranks.
class GuardedObjective {
 public:
  /// Both arguments must outlive this object.
  GuardedObjective(const SampleObjective& objective, const PackedSamples& packed)
      : objective_(&objective), packed_(&packed) {}

  [[nodiscard]] megatrain::AnyObjective for_engine() {
    if (!*objective_) return {};
    const auto call = [this](const megatrain::Batch& /*batch*/, const std::vector<float>& log_probabilities) {
      return this->value_at(log_probabilities);
    };
    return {call,
            std::nullopt};  // Without couples, the engine knows all log-probabilities at its second call.
  }

  void rethrow_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  megatrain::ObjectiveValue value_at(const std::vector<float>& log_probabilities) {
    // The engine's first call only tries the objective out, on zeros.
    if (!std::exchange(was_tried_, true)) return {.slopes = std::vector<double>(log_probabilities.size())};
    try {
      const SampleLoss value = (*objective_)(packed_->gather(log_probabilities));
      return {.loss = value.loss, .slopes = packed_->scatter(value.slopes)};
    } catch (const std::exception&) {
      // No gradient is finite with these slopes, so the engine skips the step, and changes nothing.
      failure_ = std::current_exception();
      return {.loss = NAN, .slopes = std::vector<double>(log_probabilities.size(), NAN)};
    }
  }

  const SampleObjective* objective_;
  const PackedSamples* packed_;
  bool was_tried_ = false;
  std::exception_ptr failure_;
};

std::string_view bytes_of_tokens(const std::vector<megatrain::Token>& tokens) {
  return {reinterpret_cast<const char*>(tokens.data()), tokens.size() * sizeof(megatrain::Token)};
}

bool any_sample_has_images(const std::vector<TokenSample>& samples) {
  return std::ranges::any_of(samples, [](const TokenSample& sample) { return !sample.images.empty(); });
}

}  // namespace

SampleTrainer::SampleTrainer(const Options& options, Listener& listener, StopRequest& stop)
    : listener_(&listener),
      stop_(&stop),
      workload_(open_workload(options, request_model(options, ModelUse::training), nullptr, listener, stop)),
      opened_model_(workload_.model),
      export_type_(options.exports.type.value_or(ExportType::none) == ExportType::none
                       ? options.precision.dtype
                       : weights_type(*options.exports.type)),
      usual_learning_rate_(choose_schedule(options.schedule, workload_, 0, listener).learning_rate.peak),
      expects_images_(options.data.preparation.max_pixels.has_value()) {
  require_fit(workload_);
  require_suitable_backend(workload_, 1);
  // A model that cannot be written is refused before it is trained.
  if (options.exports.type != ExportType::none) static_cast<void>(prepare_export(ExportKind::model));

  Notes setup = note_model(*opened_model_, listener);
  setup.merge(note_teacher(workload_, listener));
  setup.merge(note_decisive_options(with_batch(options, workload_.batch)));
  provenance_ = starting_provenance(*opened_model_, listener);
  provenance_.setup = hash_identity(setup);
  provenance_.run = provenance_.setup;
  provenance_.dtype = workload_.precision.dtype;
  history_.add(provenance_.setup);
}

StepRecord SampleTrainer::step(const std::vector<TokenSample>& samples, const SampleNotes& notes,
                               double learning_rate, const SampleObjective& objective) {
  // 1. Refuse all that the engine would. Among ranks, its own refusal would end them all.
  if (!std::isfinite(learning_rate) || learning_rate < 0)
    throw UsageError(text("the learning rate ", learning_rate, " is not a number of 0 or more"));
  if (objective && workload_.has_teacher())
    throw UsageError("a trainer with a teacher learns from that, so a step takes no objective of its own");
  PackedSamples packed = pack(samples);
  const BatchSpec& limits = workload_.batch;
  if (packed.rows() > limits.sequences) {
    throw UsageError(text("these ", counted(std::ssize(samples), "sample"), " fill ", packed.rows(),
                          " sequences of ", limits.seq_len, ", and --batch-size is ", limits.sequences,
                          "; give a step fewer records, or raise --batch-size"));
  }
  const megatrain::Batch batch = packed.take_batch(0, packed.rows());
  if (batch.supervised_tokens() == 0) throw UsageError("these samples have no token to train on");
  if (!engine_ && batch.images.empty() && !expects_images_) require_images_for_tower(workload_);
  Engine& engine = engine_for(notes, !batch.images.empty());
  require_trained_markers(notes);

  // 2. Run forward and backward. The engine returns while its updates may still be under way.
  const Stopwatch clock;
  StepRecord record = begin_record(engine.forecast(), steps_taken() + 1, learning_rate);
  GuardedObjective guarded(objective, packed);
  is_within_step_ = true;
  try {
    record.result = engine.run(
        calls::Step{.batch = batch, .learning_rate = learning_rate, .objective = guarded.for_engine()});
  } catch (const megatrain::NumericError& error) {
    is_within_step_ = false;
    guarded.rethrow_failure();
    // With clipping, the step has changed nothing. Without it, the step has updated some tiles, so it counts.
    if (workload_.optimizer.clip == 0) count_step(batch, learning_rate, notes);
    throw megatrain::NumericError(text("step ", record.step, ": ", error.what()));
  }
  is_within_step_ = false;
  guarded.rethrow_failure();

  // 3. Note what the weights are now.
  count_step(batch, learning_rate, notes);
  measure_step(record, workload_, clock);
  return record;
}

std::optional<std::vector<float>> SampleTrainer::log_probabilities(const std::vector<TokenSample>& samples,
                                                                   const SampleNotes& notes) {
  PackedSamples packed = pack(samples);
  Engine& engine = engine_for(notes, any_sample_has_images(samples));
  const Index most_rows = workload_.batch.sequences;
  std::vector<float> of_tokens;
  BatchLoop(*listener_, *stop_)
      .run("scoring", (packed.rows() + most_rows - 1) / most_rows, [&](Index number) {
        const Index first = number * most_rows;
        const std::vector<float> of_batch = engine.run(
            calls::ScoreTokens{packed.take_batch(first, std::min(most_rows, packed.rows() - first))});
        of_tokens.insert(of_tokens.end(), of_batch.begin(), of_batch.end());
      });
  if (std::ssize(of_tokens) < packed.rows() * workload_.batch.seq_len) return std::nullopt;
  return packed.gather(of_tokens);
}

Generated SampleTrainer::generate(const Prompts& prompts, const AnswerRequest& request, PromptImages images) {
  require_room(prompts, *workload_.model);
  Listener silent;  // The model's settings have the same faults at every call.
  const bool is_first = !std::exchange(has_generated_, true);
  const AnswerSettings settings =
      answer_settings(request.sampling, request.samples, *workload_.model, is_first ? *listener_ : silent);
  Engine& engine = engine_for({.markers = prompts.markers}, prompts.images().pictures > 0);

  megatrain::ChatSettings ends = prompts.chat;
  ends.stop_tokens.insert(learnt_.chat.stop_tokens.begin(), learnt_.chat.stop_tokens.end());
  calls::Generate call{
      .sampling = settings.sampling,
      .work = generation_options(prompts, request.samples, settings.max_new_tokens, *workload_.model)};
  call.sampling.stop_tokens = stop_tokens(*workload_.model, ends);
  call.sampling.seed = request.seed ? static_cast<std::uint64_t>(*request.seed) : workload_.seed;
  for (const PromptRecord& prompt : prompts.all) {
    const Index number = request.seed ? std::ssize(call.prompts) : answered_prompts_++;
    call.prompts.push_back(
        request_for(prompt, number, request.samples, settings.max_new_tokens, *workload_.model));
    call.prompts.back().images = std::move(images.at(call.prompts.size() - 1));
  }
  try {
    return run_generation(engine, std::move(call), *listener_, *stop_);
  } catch (const megatrain::OutOfMemory& error) {
    const std::string message =
        error.what();  // Its advice, behind the semicolon, is for users of the library.
    throw megatrain::OutOfMemory(message.substr(0, message.find(';')) +
                                 "; lower max_new_tokens, or export the model and call megatrain.generate");
  }
}

Export SampleTrainer::prepare_export(ExportKind kind) const {
  if (kind == ExportKind::adapter && !opened_model_->has_adapters())
    throw UsageError("there is no adapter to export; add --lora RANK, or export the whole model");
  Listener silent;  // These markers add no rows to those that are trained.
  const auto model = std::make_shared<const ModelSource>(
      workload_.model->adapted_to_data(learnt_.chat, learnt_.markers, silent));
  return {model,
          {.kind = kind,
           .type = export_type_,
           .byte_level = learnt_.is_byte_level,
           .threads = workload_.hardware.threads()}};
}

void SampleTrainer::export_to(const Export& format, const std::filesystem::path& folder) {
  if (!engine_) {
    listener_->on_export_written(format.write(folder, provenance_, *listener_));
    return;
  }
  ExportWritten written;
  engine_for({}).run(calls::ReadParameters{[&, this](const megatrain::ParameterStore& store) {
    written = format.write(folder, provenance_, *listener_, &store);
  }});
  listener_->on_export_written(written);
}

/// The first call allocates the engine, for a model that is adapted to these `notes`, and that takes images
/// if that call has any.
Engine& SampleTrainer::engine_for(const SampleNotes& notes, bool has_images) {
  if (is_within_step_)
    throw megatrain::Error(
        "a step has failed and left the weights partly updated, so the trainer cannot go on");
  if (engine_ && has_images && !workload_.images) {
    throw UsageError(
        "the trainer has no memory for images, since its first records had none. Make a new trainer, and "
        "give it max_pixels, or give its first call a record with an image");
  }
  if (engine_) return *engine_;

  workload_.model =
      std::make_shared<ModelSource>(opened_model_->adapted_to_data({}, notes.markers, *listener_));
  workload_.images.reset();  // An earlier call may have failed to allocate.
  if (has_images || expects_images_) {
    // Later samples may fill whole sequences with images.
    workload_ = with_images(workload_, {}, *listener_);
    require_fit(workload_);
  }
  learnt_.markers = notes.markers;
  std::unique_ptr<Engine> engine = allocate_engine(workload_, std::nullopt, *listener_);
  load_starting_weights(*engine, *workload_.model, *listener_);
  stop_->expect_unsaved_work();
  engine_ = std::move(engine);
  return *engine_;
}

/// The engine cannot begin to train a row later, and with that row frozen the model might never learn to
/// stop.
void SampleTrainer::require_trained_markers(const SampleNotes& notes) {
  for (const auto& [id, marker] : notes.markers) {
    if (learnt_.markers.contains(id)) continue;
    Listener silent;
    const ModelSource needed = workload_.model->adapted_to_data({}, {{id, marker}}, silent);
    if (needed.origin().tuning.token_rows != workload_.model->origin().tuning.token_rows) {
      throw UsageError(
          text(needed.name(), " has never learnt ", printable(marker),
               ", and its row is frozen, since the trainer's first records did not have it. Make a new "
               "trainer, and give its first call a record with that token"));
    }
    learnt_.markers.emplace(id, marker);
  }
}

PackedSamples SampleTrainer::pack(const std::vector<TokenSample>& samples) const {
  const Index vocabulary = workload_.vocabulary();
  const auto require_known = [&](megatrain::Token token) {
    if (token < 0 || token >= vocabulary)
      throw UsageError(
          text("the token ", token, " is outside the model's vocabulary of ", grouped(vocabulary)));
  };
  for (const TokenSample& sample : samples) {
    std::ranges::for_each(sample.inputs, require_known);
    for (const megatrain::Token target : sample.targets) {
      if (target != megatrain::no_target) require_known(target);
    }
  }
  return {samples, workload_.batch.seq_len};
}

void SampleTrainer::count_step(const megatrain::Batch& batch, double learning_rate,
                               const SampleNotes& notes) {
  history_.add(bytes_of_tokens(batch.tokens));
  history_.add(bytes_of_tokens(batch.targets));
  for (const megatrain::Image& image : batch.images) {
    const std::string_view pixels(reinterpret_cast<const char*>(image.pixels.data()), image.pixels.size());
    history_.add(text(std::hash<std::string_view>()(pixels)));  // That is far quicker than adding each byte.
  }
  history_.add(exact(learning_rate));
  learnt_.is_byte_level = notes.is_byte_level && (steps_taken() == 0 || learnt_.is_byte_level);
  ++provenance_.step;
  provenance_.run = history_.hex();
  learnt_.chat.stop_tokens.insert(notes.chat.stop_tokens.begin(), notes.chat.stop_tokens.end());
  if (!notes.chat.templates.empty()) learnt_.chat.templates = notes.chat.templates;
  if (!notes.chat.image_settings.empty()) learnt_.chat.image_settings = notes.chat.image_settings;
}

}  // namespace command
