#include "training/run/training_run.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <utility>
#include <vector>

#include "megatrain/io/checkpoints/checkpoint.hpp"
#include "training/data/reward_functions.hpp"
#include "training/events/batch_loop.hpp"
#include "training/run/reference_pass.hpp"
#include "training/workload/allocation.hpp"
#include "training/workload/fit.hpp"

namespace command {

TrainingRun::TrainingRun(ResolvedRun resolved, RunListener& listener, StopRequest& stop)
    : spec_(std::move(resolved.spec)),
      data_(std::move(resolved.data)),
      listener_(&listener),
      stop_(&stop),
      provenance_(spec_.starting_provenance) {}

void TrainingRun::start() {
  std::unique_ptr<Engine> engine = allocate_engine(spec_.workload, fixed_plan(), *listener_);
  load_starting_weights(*engine, *spec_.workload.model, *listener_);
  if (spec_.workload.answers && spec_.workload.answers->keeps_starting_weights) {
    spec_.workload.model->require_starting_weights();
    engine->run(calls::KeepWeights{});
  }
  engine_ = std::move(engine);
  begin_data("");
}

void TrainingRun::begin_data(const std::string& state) {
  const RunStart start{.steps_taken = steps_taken(), .steps = spec_.steps, .stop = stop_};
  if (data_.held_out) data_.held_out->begin(start);
  if (!data_.training) return;
  RunStart with_state = start;
  with_state.state = state;
  data_.training->begin(with_state);
}

/// A checkpoint is compared only once, so that its warnings are not repeated when it is loaded.
void TrainingRun::accept(const megatrain::Checkpoint& checkpoint) {
  if (checkpoint.path() == accepted_.folder) return;
  accepted_ = accept_checkpoint(spec_, checkpoint, *listener_);
  newest_checkpoint_ = checkpoint.path();
}

std::optional<Index> TrainingRun::find_checkpoint(CheckpointStore& store) {
  std::optional<Index> found_step;
  store.use_newest([&](const megatrain::Checkpoint& checkpoint) {
    accept(checkpoint);
    found_step = checkpoint.state().step;
  });
  return found_step;
}

bool TrainingRun::complete_reference(const std::function<std::filesystem::path()>& locate_file) {
  const auto starting_model = [this]() -> Engine& {
    spec_.workload.model->require_starting_weights();
    if (!engine_) start();
    return *engine_;
  };
  const ReferencePass pass{.starting_model = starting_model, .locate_file = locate_file};
  return run_reference_pass(pass, spec_, data_, *listener_, *stop_);
}

void TrainingRun::resume(CheckpointStore& store) {
  bool has_loaded = false;
  std::string data_state;
  // Damage may show only while the tensors are read. The store then calls this again, with an older
  // checkpoint.
  store.use_newest([&](const megatrain::Checkpoint& checkpoint) {
    if (spec_.resume.keeps_plan) engine_.reset();  // The engine so far may have another checkpoint's plan.
    accept(checkpoint);
    if (!engine_ && spec_.workload.model->has_frozen_weights())
      start();  // A checkpoint lacks frozen weights.
    if (!engine_) engine_ = allocate_engine(spec_.workload, fixed_plan(), *listener_);
    const ScopedTask task(*listener_, "loading " + checkpoint.path().string());
    engine_->run(calls::LoadCheckpoint{&checkpoint});
    const auto& files = checkpoint.state().files;
    data_state = files.contains(data_state_file) ? files.at(data_state_file) : "";
    has_loaded = true;
  });
  if (!has_loaded)
    throw megatrain::IoError(newest_checkpoint_.string() + " was removed while the run started");
  provenance_ = accepted_.provenance;
  begin_data(data_state);
}

megatrain::Forecast TrainingRun::forecast() const {
  return for_whole_steps(engine_->forecast(), spec_.workload);
}

std::optional<StepRecord> TrainingRun::step() {
  const Stopwatch clock;
  const Index number = steps_taken() + 1;
  listener_->on_step_begun(number);
  StepRecord record = begin_record(forecast(), number, spec_.schedule.learning_rate(number));

  // 1. Build the batch. If the data's files, its images or the rewards fail here, the weights can still be
  // saved.
  Data::Step take_step;
  try {
    take_step = data_.training->step(number, *engine_);
  } catch (const WorkAbandoned&) {
    return std::nullopt;
  } catch (const RewardFailure&) {
    has_unsaved_failure_ = true;
    throw;
  }
  record.completions = data_.training->take_completions();

  // 2. Run forward and backward. The engine returns while its updates may still be under way.
  try {
    is_within_step_ = true;
    record.result = take_step(*engine_, record.learning_rate, record.figures);
    is_within_step_ = false;
  } catch (const megatrain::NumericError& error) {
    // With clipping, the step has changed nothing. Without it, the step has updated some tiles, so it counts.
    if (spec_.workload.optimizer.clip == 0) count_step();
    throw megatrain::NumericError(text("step ", number, ": ", error.what()));
  }
  count_step();
  skipped_in_a_row_ = record.result.skipped() ? skipped_in_a_row_ + 1 : 0;

  // 3. Measure the step. An evaluation does not count toward its time.
  measure_step(record, spec_.workload, clock);

  // 4. Evaluate, which waits for the updates.
  record.initial_evaluation = std::exchange(initial_scores_, std::nullopt);
  try {
    record.evaluation = evaluate_if_due();
  } catch (const RewardFailure&) {
    has_unsaved_failure_ = true;
    record.evaluation_failure = std::current_exception();
  } catch (const ImageFailure&) {
    record.evaluation_failure = std::current_exception();
  }
  return record;
}

void TrainingRun::count_step() {
  ++provenance_.step;
  provenance_.evaluation.reset();  // That loss belonged to the weights before this step.
}

std::optional<Scores> TrainingRun::evaluate() {
  if (!data_.held_out) return std::nullopt;
  Scores scores;
  try {
    scores = data_.held_out->evaluate(*engine_, BatchLoop(*listener_, *stop_));
  } catch (const WorkAbandoned&) {
    return std::nullopt;
  }
  if (stop_->is_requested()) return std::nullopt;
  provenance_.evaluation = RecordedEvaluation{.data = spec_.evaluation.fingerprint, .loss = scores.loss};
  return scores;
}

std::optional<Scores> TrainingRun::evaluate_starting_model() {
  initial_scores_ = evaluate();
  if (initial_scores_) provenance_.initial_evaluation = provenance_.evaluation;
  return initial_scores_;
}

std::optional<Scores> TrainingRun::evaluate_if_due() {
  const Index taken = steps_taken();
  const Index every = spec_.evaluation.every;
  const bool is_due = taken > 0 && (taken == spec_.steps || (every > 0 && taken % every == 0));
  return is_due ? evaluate() : std::nullopt;
}

bool TrainingRun::gives_finite_logits() {
  constexpr Index most_tokens = 16;
  std::vector<megatrain::Token> tokens = data_.training->first_tokens();
  const Index count = std::min({std::ssize(tokens), spec_.workload.batch.seq_len, most_tokens});
  tokens.resize(static_cast<std::size_t>(count));
  const std::vector<float> logits = engine_->run(calls::Predict{tokens});
  return std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); });
}

void TrainingRun::refuse_diverged_end() {
  constexpr const char* way_out =
      ", so nothing is exported; lower the learning rate, or check the weights and the data";
  // A single bad gradient can be a fluke, unless it is the run's only one.
  if (skipped_in_a_row_ >= std::min<Index>(2, spec_.steps)) {
    throw megatrain::NumericError(
        text("the gradient was not finite in the last ", counted(skipped_in_a_row_, "step"), way_out));
  }
  const bool has_bad_loss = provenance_.evaluation && !std::isfinite(provenance_.evaluation->loss);
  if (has_bad_loss || !gives_finite_logits())
    throw megatrain::NumericError(text("after the last step the model's output is not finite", way_out));
}

void TrainingRun::save(CheckpointStore& store, SaveCause cause) {
  CheckpointSaved saved;
  {
    const ScopedTask task(*listener_, text("saving step ", steps_taken()));
    engine_->run(calls::FinishUpdates{});  // Their time does not count as that of saving.
    Notes notes = checkpoint_notes(spec_, engine_->forecast().plan, provenance_);
    if (has_unsaved_failure_) notes[failed_rewards_note] = "yes";
    std::map<std::string, std::string> files;
    std::string data_state = data_.training ? data_.training->state_after(steps_taken()) : "";
    if (!data_state.empty()) files[data_state_file] = std::move(data_state);
    saved = store.save(*engine_, steps_taken(), std::move(notes), std::move(files), cause);
  }
  has_unsaved_failure_ = false;
  newest_checkpoint_ = saved.folder;
  listener_->on_checkpoint_saved(saved);
}

void TrainingRun::export_to(const Export& format, const std::filesystem::path& folder) {
  ExportWritten written;
  engine_->run(calls::ReadParameters{[&](const megatrain::ParameterStore& store) {
    written = format.write(folder, provenance_, *listener_, &store);
  }});
  listener_->on_export_written(written);
}

}  // namespace command
