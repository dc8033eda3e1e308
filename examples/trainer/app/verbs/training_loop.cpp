#include "app/verbs/training_loop.hpp"

#include <exception>
#include <iostream>
#include <vector>

#include "app/folder/ownership.hpp"
#include "app/folder/samples_file.hpp"
#include "app/reports/generation_report.hpp"
#include "app/reports/metrics.hpp"
#include "app/reports/plan_report.hpp"
#include "app/reports/summary.hpp"
#include "training/run/sample.hpp"
#include "training/tokens/token_cache.hpp"

namespace command {

void remove_superseded(const RunSpec& spec, const Provenance& final_weights, const RunPlaces& places) {
  if (spec.exports.at_end.empty()) return;
  places.checkpoints->remove_timed();
  places.earlier->remove_other_than(final_weights.run);
}

TrainingLoop::TrainingLoop(TrainingRun& run, const RunPlaces& places, std::optional<Index> checkpoint_step,
                           const OutputOptions& output, Console& console, StopRequest& stop)
    : run_(&run),
      places_(places),
      resumes_(checkpoint_step.has_value()),
      output_(&output),
      console_(&console),
      stop_(&stop),
      metrics_(*places.folder),
      completions_(*places.folder),
      saver_(run, *places.folder, *places.checkpoints, metrics_, checkpoint_step),
      snapshots_(run, *places.folder) {}

int TrainingLoop::execute(const Stopwatch& start_up) {
  const RunSpec& spec = run_->spec();
  if (!begin()) {
    print(field("stopped", "while the starting model scored the data; go on with" + saver_.resume_command()));
    return status_after_stop();
  }
  print(field("output", places_.folder->path()) + field("start-up", duration(start_up.seconds())));

  try {
    if (run_->steps_taken() < spec.last_step) take_steps();
    if (run_->steps_taken() < spec.steps || stop_->is_requested()) {
      saver_.stop();
      return status_after_stop();
    }
    saver_.finish();
    remove_superseded(spec, run_->provenance(), places_);
    print(snapshots_.describe_best());
  } catch (const megatrain::NumericError& error) {
    console_->clear_progress();
    throw megatrain::NumericError(text(error.what(), saver_.keep_after_divergence()));
  } catch (const std::exception& error) {
    console_->clear_progress();
    if (!run_->has_whole_steps() || run_->steps_taken() == 0) throw;
    throw megatrain::IoError(text(error.what(), ".\n", saver_.rescue()));
  }

  print_sample();
  saver_.check_all_written();
  return 0;
}

/// Makes the engine, with the weights that the next step starts from. Returns false if a stop was requested
/// before it had them.
bool TrainingLoop::begin() {
  const RunSpec& spec = run_->spec();

  // 1. A new run takes its folder only after its memory, so that a run which cannot start replaces nothing.
  if (!resumes_) {
    run_->start();
    open_folder();
  }

  // 2. The reference is scored before any checkpoint is loaded, since it must be the starting model.
  if (!run_->complete_reference([this] { return places_.folder->reference(); })) return false;
  if (resumes_) {
    run_->resume(*places_.checkpoints);
    print(field("resume", text("after step ", run_->steps_taken(), " of ", spec.steps)));
    open_folder();
  }
  step_seconds_ = run_->forecast().step_seconds;
  print(describe_plan(spec.workload, run_->forecast(), MemoryDetail::totals));

  // 3. Evaluate. The evaluation of the step that a run resumes from may have been cut short, or made on other
  //    data, and its snapshot may be missing.
  snapshots_.find_best();
  if (resumes_) {
    metrics_.rewind(run_->steps_taken(), run_->evaluate_if_due());
    snapshots_.write_missing();
  } else if (const std::optional<Scores> scores = run_->evaluate_starting_model()) {
    print(field("eval loss", describe_scores(*scores) + (spec.steps > 0 ? ", before the first step" : "")));
  }
  const Index sample_prompts = run_->data().sample_prompts ? run_->data().sample_prompts->count() : 0;
  if (!rewind_samples(places_.folder->samples(), run_->steps_taken(), sample_prompts))
    answer_sample_prompts_if_due();

  // 4. From here on there is work to lose, so a signal saves the run instead of ending it.
  if (!output_->trackers.empty()) relay_.emplace(output_->trackers, places_.folder->path());
  if (!output_->trace.empty()) trace_.emplace(output_->trace);
  saver_.start();
  if (run_->steps_taken() < spec.last_step) {
    stop_->expect_unsaved_work();
    print(saver_.describe_rhythm());
  }
  return true;
}

/// Makes the folder this run's own. A new run first removes what an earlier one has left there.
void TrainingLoop::open_folder() {
  const RunSpec& spec = run_->spec();
  RunFolder& folder = *places_.folder;
  folder.create();
  if (!resumes_) {
    places_.checkpoints->clear();
    // What the user kept in the checkpoints has stayed, and may be in the way.
    refuse_foreign_checkpoints(folder.checkpoints(), /*resumes=*/false);
    if (places_.checkpoints->count() > 0)
      throw megatrain::IoError("the earlier run's checkpoints cannot be removed; choose another --out");
    // Under --resume, the snapshots and the scores are this run's own, from before a kill.
    if (!spec.resume.is_asked) places_.earlier->remove_snapshots_and_scores();
    metrics_.start_afresh();
    remove_samples(folder.samples());
  }
  completions_.rewind(run_->steps_taken());
  folder.write_record(spec, run_->provenance(), /*is_finished=*/false);
  folder.write_options(spec.recorded_options);
  pin_tokens(folder.path(), run_->data().cached_files);
}

/// Begins at least one step, and goes on until the last one, or until a stop is requested.
void TrainingLoop::take_steps() {
  const RunSpec& spec = run_->spec();
  print("\n");
  console_->begin_training(run_->steps_taken(), spec.steps);
  Summary summary;
  do {
    const Stopwatch clock;
    const std::optional<StepRecord> taken = run_->step();
    if (!taken) break;
    const StepRecord& record = *taken;
    step_seconds_ = record.seconds;
    metrics_.append(metrics_json(record));
    completions_.append(record.completions);
    // The last step's updates belong in the trace, and no later step will wait for them.
    if (record.step == spec.last_step) run_->engine().run(calls::FinishUpdates{});
    append_to_trace();

    std::cout.clear();  // A log on a disk that was full for a moment goes on.
    console_->report_step(record, clock.seconds());
    summary.add(record);
    if (record.evaluation_failure) std::rethrow_exception(record.evaluation_failure);

    if (record.step == spec.steps) run_->refuse_diverged_end();
    save_what_is_due();
    answer_sample_prompts_if_due();
  } while (run_->steps_taken() < spec.last_step && !stop_->is_requested());

  console_->clear_progress();
  if (!summary.empty()) print('\n' + summary.describe(spec.workload, run_->forecast()));
  if (trace_) print(field("trace", output_->trace + ", for ui.perfetto.dev"));
}

void TrainingLoop::append_to_trace() {
  if (output_->trace.empty()) return;
  // The spans are taken even if the file has failed, or they would pile up in memory.
  const std::vector<megatrain::TimelineSpan> spans = run_->engine().run(calls::TakeTimeline{});
  try {
    if (trace_) trace_->append(spans);
  } catch (const megatrain::IoError& error) {
    warn(text("the trace ends here: ", error.what()));
    trace_.reset();
  }
}

void TrainingLoop::save_what_is_due() {
  if (snapshots_.is_due()) {
    console_->clear_progress();
    snapshots_.write_due();
  }
  const std::optional<SaveCause> cause = saver_.cause_to_save();
  if (!cause) return;
  // A timed checkpoint takes the place of the one before it, so it must not have spoilt weights.
  if (cause == SaveCause::clock && !run_->gives_finite_logits()) return;
  console_->clear_progress();
  saver_.try_to_save(*cause);
}

/// The prompts are answered before the first step, after the last, and every --eval-every steps. They only
/// show how the run goes, so a full disk does not end it.
void TrainingLoop::answer_sample_prompts_if_due() {
  SamplePrompts* prompts = run_->data().sample_prompts.get();
  const Index step = run_->steps_taken();
  const Index every = run_->spec().evaluation.every;
  const bool is_due = step == 0 || step == run_->spec().steps || (every > 0 && step % every == 0);
  if (prompts == nullptr || !is_due || stop_->is_requested()) return;
  console_->clear_progress();
  const std::optional<StepSamples> samples = prompts->answer(run_->engine(), step, *stop_);
  if (!samples) return;
  print(field("sample", text("step ", step, ": ", excerpt_of_text(samples->first_text))));
  try {
    append_samples(places_.folder->samples(), samples->lines);
  } catch (const megatrain::IoError& error) {
    warn(text("the samples of step ", step, " are not stored: ", error.what()));
  }
}

/// Shows what a byte-level model has learnt.
void TrainingLoop::print_sample() {
  const bool has_learnt_bytes = run_->data().is_byte_level() && run_->spec().workload.trains;
  if (!has_learnt_bytes || output_->no_sample || stop_->is_requested()) return;
  std::optional<ByteSample> sample;
  try {
    sample = sample_bytes(*run_, step_seconds_);
  } catch (const megatrain::OutOfMemory&) {
    print(field("sample", "none, since training leaves no memory for generating"));
    return;
  }
  if (!sample) {
    print(field("sample", "none, since each byte would take seconds"));
    return;
  }
  print(field("sample", text("the data's first ", counted(std::ssize(sample->prompt), "byte"), ", and ",
                             sample->continuation.size(), " from the model")));
  print('\n' + printable(sample->prompt + sample->continuation) + '\n');
}

/// As in a shell, a signal gives 128 plus its number. A run that --stop-after has ended has succeeded.
int TrainingLoop::status_after_stop() const { return stop_->is_requested() ? 128 + stop_->cause() : 0; }

}  // namespace command
