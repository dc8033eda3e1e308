// megatrain train: allocates or resumes, steps, saves, and exports.
#include <filesystem>
#include <iostream>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "cli/folder/run_saver.hpp"
#include "cli/folder/snapshots.hpp"
#include "cli/process/signals.hpp"
#include "cli/reports/progress.hpp"
#include "cli/reports/records.hpp"
#include "cli/reports/reports.hpp"
#include "cli/reports/summary.hpp"
#include "cli/verbs/checked_run.hpp"
#include "cli/verbs/divergence.hpp"
#include "cli/verbs/reference_pass.hpp"
#include "cli/verbs/verbs.hpp"
#include "training/run/sample.hpp"
#include "training/support/text.hpp"
#include "training/tokens/token_cache.hpp"

namespace command {
namespace {

class Run {
 public:
  /// `run` must outlive it.
  Run(CheckedRun& run, Stopwatch start_up)
      : run_(run),
        start_up_(start_up),
        metrics_(run.folder),
        saver_(run, metrics_),
        snapshots_(run.job.options, run.folder, run.snapshot, run.export_bytes()) {}

  /// Returns the exit status.
  int execute() {
    if (!start()) {
      print(field("stopped", "while the starting model scored the pairs; go on with" + saver_.resume_line()));
      return 128 + stop_signal();
    }
    try {
      if (step() < run_.last_step) train(*run_.lessons.data);
      if (step() < run_.steps || stop_signal() != 0) {
        saver_.stop(*engine_);
        return stop_signal() == 0 ? 0 : 128 + stop_signal();
      }
      saver_.finish(*engine_);
      print(snapshots_.describe_best());
    } catch (const megatrain::NumericError& error) {
      clear_progress();
      throw megatrain::NumericError(text(error.what(), keep_after_divergence(run_, *engine_, saver_)));
    } catch (const std::exception& error) {
      clear_progress();
      if (within_step_ || step() == 0) throw;
      throw megatrain::IoError(text(error.what(), ".\n", saver_.rescue(*engine_)));
    }
    if (run_.byte_level() && run_.job.trains() && !run_.job.options.no_sample && stop_signal() == 0)
      print(describe_sample(run_.job, *engine_, *run_.lessons.data, step_seconds_));
    saver_.check_all_written();
    return 0;
  }

 private:
  /// The last one taken.
  [[nodiscard]] Index step() const { return run_.provenance.step; }

  void clear_progress() {
    if (progress_) progress_->clear();
  }

  /// Makes the engine, with the weights that the next step starts from. Returns false if a signal ended that.
  bool start() {
    const bool resumes = run_.checkpoint_step.has_value();
    if (!resumes) {
      engine_ = run_.job.start();
      open_folder();  // Only after the allocation, so that a run that cannot start replaces nothing.
    }
    // This comes before any checkpoint is loaded, so that the reference stays the starting model.
    if (!complete_reference(run_, engine_)) return false;
    if (resumes) resume();
    step_seconds_ = engine_->forecast().step_seconds;
    print(describe_plan(run_.job, engine_->forecast(), false));

    snapshots_.find_best(run_.provenance.run, run_.held_out_fingerprint);
    if (resumes) {
      // The evaluation of this step may have been cut short, or made on other data.
      const std::optional<Scores> scores = evaluate_if_due();
      metrics_.rewind(step(), scores);
      snapshots_.write_missing(*engine_, run_.provenance);
    } else if (run_.lessons.held_out) {
      evaluate_starting_model();
    }
    const Options& options = run_.job.options;
    if (!options.trace.empty()) {
      std::filesystem::create_directories(std::filesystem::absolute(options.trace).parent_path());
      trace_.emplace(options.trace);
    }
    saver_.start(resumes ? std::optional(step()) : std::nullopt);
    if (step() < run_.last_step) {
      defer_signals();
      print(saver_.describe_clock());
    }
    print(field("output", options.out) + field("start-up", duration(start_up_.seconds())));
    return true;
  }

  void resume() {
    const Index saved_step = run_.checkpoints->resume(engine_);
    if (const std::optional<Provenance>& saved = run_.checkpoints->provenance()) {
      const std::string data = run_.provenance.data;
      run_.provenance = *saved;
      run_.provenance.data = data;
      run_.provenance.dtype = run_.job.options.dtype;
    }
    run_.provenance.step = saved_step;
    print(field("resume", text("after step ", step(), " of ", run_.steps)));
    open_folder();
  }

  void open_folder() {
    Options& options = run_.job.options;
    run_.folder.create();
    options.out = run_.folder.path();
    if (!run_.checkpoint_step) {
      run_.checkpoints->start_afresh();
      // Under --resume they are this run's own, from before a kill.
      if (!options.resume) run_.earlier.remove_snapshots_and_scores();
      metrics_.start_afresh();
    }
    run_.folder.write_record(run_.record(false));
    OutputFile(run_.folder.options()).write(to_toml(options));
    std::set<std::string> tokens;
    for (const Data* data : {run_.lessons.data.get(), run_.lessons.held_out.get()}) {
      if (data != nullptr) tokens.insert(data->notes.cached.begin(), data->notes.cached.end());
    }
    pin_tokens(run_.folder.path(), tokens);
  }

  void train(const Data& data) {
    print("\n");
    Progress& progress = progress_.emplace(run_.steps);
    run_.job.progress = [this](double share) { progress_->within(share); };
    Summary summary;
    do {
      const Stopwatch clock;
      StepRecord record = take_step(data, progress);
      record.initial_evaluation = std::exchange(initial_, std::nullopt);
      record.evaluation = evaluate_if_due();
      metrics_.append(metrics_json(record));
      if (step() == run_.last_step) engine_->finish_updates();  // The last updates belong in the trace.
      append_to_trace();
      std::cout.clear();  // A log on a disk that was full for a moment goes on.
      progress.report(record, clock.seconds());
      summary.add(record);
      step_seconds_ = record.seconds;
      if (step() == run_.steps) refuse_diverged_end(run_, *engine_, skipped_in_a_row_);
      save_what_is_due();
    } while (step() < run_.last_step && stop_signal() == 0);
    progress.clear();
    print('\n' + summary.describe(run_.job, engine_->forecast()));
    if (trace_) print(field("trace", run_.job.options.trace + ", for ui.perfetto.dev"));
  }

  StepRecord take_step(const Data& data, Progress& progress) {
    const Stopwatch clock;
    const Index next = step() + 1;
    progress.begin(next);
    const megatrain::Forecast& forecast = engine_->forecast();
    StepRecord record{.step = next,
                      .lr = run_.schedule(next),
                      .flops_per_token = forecast.flops_per_token,
                      .predicted_seconds = forecast.step_seconds,
                      .planned_gpu_bytes = forecast.gpu_bytes,
                      .planned_host_bytes = forecast.host_bytes};
    const Data::Step take = data.step(next);
    try {
      within_step_ = true;
      record.result = take(*engine_, record.lr, record.figures);
      within_step_ = false;
    } catch (const megatrain::NumericError& error) {
      // With clipping the step has changed nothing. Without it, it has updated some tiles.
      if (run_.job.options.clip == 0) count_step();
      throw megatrain::NumericError(text("step ", next, ": ", error.what()));
    }
    count_step();
    skipped_in_a_row_ = record.result.skipped() ? skipped_in_a_row_ + 1 : 0;
    if (!record.result.auxiliary.empty())
      record.experts = megatrain::expert_load(run_.job.model.model(), record.result.auxiliary);
    record.usage = run_.job.device->usage();
    record.seconds = clock.seconds();
    return record;
  }

  void count_step() {
    ++run_.provenance.step;
    run_.provenance.evaluation.reset();
  }

  void append_to_trace() {
    if (run_.job.options.trace.empty()) return;
    const std::vector<megatrain::TimelineSpan> spans = engine_->take_timeline();
    try {
      if (trace_) trace_->append(spans);
    } catch (const megatrain::IoError& error) {
      warn(text("the trace ends here: ", error.what()));
      trace_.reset();
    }
  }

  void save_what_is_due() {
    if (snapshots_.is_due(run_.provenance)) {
      clear_progress();
      snapshots_.write_due(*engine_, run_.provenance);
    }
    const std::optional<RunCheckpoints::Cause> cause = saver_.cause_to_save();
    // A timed checkpoint takes the place of the one before it, so it must not have spoilt weights.
    if (!cause || (cause == RunCheckpoints::Cause::clock && !gives_finite_logits(run_, *engine_))) return;
    clear_progress();
    saver_.try_to_save(*engine_, *cause);
  }

  /// Empty if a signal cuts it short.
  std::optional<Scores> evaluate() {
    Scores scores = run_.lessons.held_out->evaluate(*engine_);
    if (stop_signal() != 0) return std::nullopt;
    run_.provenance.evaluation = {run_.held_out_fingerprint, scores.loss};
    return scores;
  }

  std::optional<Scores> evaluate_if_due() {
    const Index every = run_.job.options.eval_every.value_or(run_.steps);
    const bool due = run_.lessons.held_out && step() > 0 && (step() == run_.steps || step() % every == 0);
    return due ? evaluate() : std::nullopt;
  }

  void evaluate_starting_model() {
    initial_ = evaluate();
    if (!initial_) return;
    run_.provenance.initial_evaluation = run_.provenance.evaluation;
    print(field("eval loss", describe_scores(*initial_) + (run_.steps > 0 ? ", before the first step" : "")));
  }

  CheckedRun& run_;  // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members): a Run is never copied.
  Stopwatch start_up_;
  MetricsFile metrics_;
  RunSaver saver_;
  Snapshots snapshots_;
  std::unique_ptr<Engine> engine_;
  std::optional<TraceFile> trace_;
  std::optional<Progress> progress_;
  std::optional<Scores> initial_;  // Until the first step's line has it.

  bool within_step_ = false;  // A step that fails may have updated some tiles and not others.
  Index skipped_in_a_row_ = 0;
  double step_seconds_ = 0;
};

}  // namespace

int train(const Options& options) {
  const Stopwatch start_up;
  std::optional<CheckedRun> run(options);
  if (run->found == CheckedRun::Found::other_run) {
    print(field("resume", "the folder holds another run, which --overwrite replaces"));
    Options afresh = options;
    afresh.resume = afresh.allow_changes = false;
    run.emplace(afresh);
  }
  if (run->found == CheckedRun::Found::work_to_do) return Run(*run, start_up).execute();

  const bool merges = run->found == CheckedRun::Found::finished_adapter;
  if (merges) merge_finished_adapter(*run);
  // A kill may have come between the export and this. The exports of version 0.1 do not say whose they are.
  if (!began_in_version_0_1(run->job.options)) remove_superseded(*run);
  print(field("finished", "the run in " + run->folder.path().string() + " is complete" +
                              (merges ? "" : ", so nothing is left to do")));
  return 0;
}

}  // namespace command
