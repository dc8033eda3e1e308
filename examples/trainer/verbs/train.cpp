// megatrain train: allocates or resumes, steps, saves, and exports.
#include <algorithm>
#include <cmath>
#include <filesystem>
#include <iostream>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "data/token_cache.hpp"
#include "reports/progress.hpp"
#include "reports/records.hpp"
#include "reports/reports.hpp"
#include "reports/summary.hpp"
#include "reports/text.hpp"
#include "run/export_lock.hpp"
#include "run/ownership.hpp"
#include "run/reference_file.hpp"
#include "run/signals.hpp"
#include "run/snapshots.hpp"
#include "verbs/checked_run.hpp"
#include "verbs/run_saver.hpp"
#include "verbs/sample.hpp"
#include "verbs/verbs.hpp"

namespace command {
namespace {

/// A run that lacks only its merged model gets it from its adapter, and needs no engine.
void merge_finished_adapter(const CheckedRun& run) {
  Options options = run.job.options;
  options.verb = Verb::export_checkpoint;
  options.adapter = run.folder.adapter();
  options.resumed = nullptr;
  options.yarn.reset();  // The adapter brings its positions, as it does the three settings below.
  options.lora.reset();
  options.freeze.clear();
  options.unfreeze.clear();
  const ModelSource model(options);
  const Export merged(model, run.export_choices(false));
  refuse_replacing_base(model, run.folder.model());
  const ExportLock lock(run.folder.model());
  refuse_foreign_model(run.folder.model(), merged.files());
  print(merged.write(run.folder.model(), run.provenance));
}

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
      throw megatrain::NumericError(text(error.what(), keep_after_divergence()));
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
  /// Thrown through the pass that scores the pairs.
  struct Stopped : std::exception {};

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
    if (!complete_reference()) return false;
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
      if (!options.resume) run_.earlier.remove_snapshots();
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

  /// Has the starting model score the pairs that are not scored yet. That comes before any checkpoint is
  /// loaded. It can take hours, so the scores are saved by the clock and on a signal, which returns false.
  bool complete_reference() {
    Lessons& lessons = run_.lessons;
    if (run_.job.options.resume) read_reference(run_.folder.reference(), run_.job, run_.identity, lessons);
    const Stopwatch watch;
    SaveClock clock(run_.job.options.save_minutes, 0);
    bool computed = false;
    const auto starting_model = [&]() -> Engine& {
      run_.job.model.require_starting_weights();
      if (!engine_) engine_ = run_.job.start();
      if (!std::exchange(computed, true)) {
        defer_signals();
        print(field("reference", "the starting model scores the pairs"));
      }
      if (stop_signal() != 0) throw Stopped{};
      if (clock.is_due()) {
        const Stopwatch saving;
        write_reference(run_.folder.reference(), run_.identity, lessons);
        clock.note_save(saving.seconds());
      }
      return *engine_;
    };
    try {
      if (run_.steps > 0) lessons.data->complete_reference(run_.steps, starting_model);
      if (lessons.held_out) lessons.held_out->complete_reference(0, starting_model);
      if (stop_signal() != 0) throw Stopped{};
    } catch (const Stopped&) {
      write_reference(run_.folder.reference(), run_.identity, lessons);
      return false;
    }
    if (!computed) return true;
    write_reference(run_.folder.reference(), run_.identity, lessons);
    print(field("", "it has scored them in " + duration(watch.seconds())));
    return true;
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
      if (step() == run_.steps) refuse_diverged_end();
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
    if (!cause || (cause == RunCheckpoints::Cause::clock && !gives_finite_logits())) return;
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

  /// No step has tried the weights that the last update left, so this runs them on a few tokens.
  bool gives_finite_logits() {
    std::vector<megatrain::Token> tokens = run_.lessons.data->first_tokens();
    tokens.resize(static_cast<std::size_t>(std::min({std::ssize(tokens), run_.job.seq_len(), Index{16}})));
    return std::ranges::all_of(engine_->predict(tokens), [](float logit) { return std::isfinite(logit); });
  }

  /// A single bad gradient has changed nothing, but a run that ends on several has diverged.
  void refuse_diverged_end() {
    constexpr const char* way_out =
        ", so nothing is exported; lower the learning rate, or check the weights and the data";
    if (skipped_in_a_row_ >= std::min<Index>(2, run_.steps))
      throw megatrain::NumericError(
          text("the gradient was not finite in the last ", counted(skipped_in_a_row_, "step"), way_out));
    const std::optional<RecordedEvaluation>& evaluation = run_.provenance.evaluation;
    if ((evaluation && !std::isfinite(evaluation->loss)) || !gives_finite_logits())
      throw megatrain::NumericError(text("after the last step the model's output is not finite", way_out));
  }

  /// Saves a diverged run, unless its weights are spoilt and an earlier checkpoint has better ones. Returns
  /// what to tell the user.
  std::string keep_after_divergence() {
    const bool is_all_there_is = step() < run_.steps && run_.job.options.clip > 0 && !saver_.has_checkpoint();
    if (step() > 0 && (is_all_there_is || gives_finite_logits()))
      saver_.try_to_save(*engine_, RunCheckpoints::Cause::request);
    return saver_.has_checkpoint() ? ". The newest checkpoint is " + run_.checkpoints->newest().string() : "";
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
  if (!began_in_version_0_1(run->job.options)) remove_superseded(*run);  // A kill may have come before that.
  print(field("finished", "the run in " + run->folder.path().string() + " is complete" +
                              (merges ? "" : ", so nothing is left to do")));
  return 0;
}

}  // namespace command
