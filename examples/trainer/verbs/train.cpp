// megatrain train: allocates or resumes, steps, saves, and exports.
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "data/untrained_markers.hpp"
#include "reports/command_lines.hpp"
#include "reports/progress.hpp"
#include "reports/records.hpp"
#include "reports/reports.hpp"
#include "reports/summary.hpp"
#include "reports/text.hpp"
#include "run/metrics_file.hpp"
#include "run/reference_file.hpp"
#include "run/signals.hpp"
#include "run/snapshots.hpp"
#include "verbs/checked_run.hpp"
#include "verbs/sample.hpp"
#include "verbs/verbs.hpp"

namespace command {
namespace {

class Run {
 public:
  explicit Run(const Options& given)
      : run_(given),
        snapshots_(run_.job.options, run_.folder, run_.snapshot),
        saved_step_(run_.checkpoint_step) {}

  /// Returns the exit status.
  int execute() {
    if (run_.finished) {
      print(field("finished",
                  "the run in " + run_.folder.path().string() + " is complete, so nothing is left to do"));
      return 0;
    }
    start();
    try {
      if (step_ < run_.last_step) train(*run_.lessons.data);
      if (step_ < run_.steps || stop_signal() != 0) return stop();
      for (const Export& each : run_.exports) export_from(*engine_, each, run_.folder.path() / each.name());
      print(snapshots_.describe_best());
    } catch (const std::exception& error) {
      if (progress_) progress_->clear();
      if (within_step_ || step_ == 0) throw;
      throw megatrain::IoError(text(error.what(), ".\n", rescue()));
    }
    run_.folder.write_record({run_.identity, true, run_.job.options.export_type});
    if (run_.byte_level() && run_.job.trains() && !run_.job.options.no_sample && stop_signal() == 0) {
      print(describe_sample(run_.job, *engine_, *run_.lessons.data, step_seconds_));
    }
    if (!save_failure_.empty())
      throw megatrain::IoError("the run has ended, but its last checkpoint was not saved: " + save_failure_);
    return 0;
  }

 private:
  void start() {
    if (saved_step_) {
      read_reference(run_.folder.reference(), run_.identity, run_.lessons);
      complete_reference();
      saved_step_ = step_ = run_.checkpoints->resume(engine_);
      print(field("resume", text("after step ", step_, " of ", run_.steps)));
    } else {
      engine_ = run_.job.start();
      engine_->read([&](const megatrain::ParameterStore& store) {
        if (run_.lessons.data)
          warn_of_untrained_markers(run_.job.model, store, run_.lessons.data->notes.markers);
      });
      complete_reference();
    }
    step_seconds_ = engine_->forecast().step_seconds;
    print(describe_plan(run_.job, engine_->forecast(), false));
    open_outputs();
  }

  /// Before any checkpoint is loaded, so that the reference stays the starting model.
  void complete_reference() {
    const Stopwatch clock;
    bool computed = false;
    const auto starting_model = [&]() -> Engine& {
      if (!engine_) engine_ = run_.job.start();
      computed = true;
      return *engine_;
    };
    if (run_.steps > 0) run_.lessons.data->complete_reference(run_.steps, starting_model);
    if (run_.lessons.held_out) run_.lessons.held_out->complete_reference(0, starting_model);
    if (computed)
      print(field("reference", "the starting model scored the pairs in " + duration(clock.seconds())));
  }

  /// Comes after the allocation, so that a run that cannot start replaces nothing.
  void open_outputs() {
    Options& options = run_.job.options;
    run_.folder.create();
    options.out = run_.folder.path();
    if (!saved_step_) run_.checkpoints->start_afresh(run_.folder.checkpoints());
    run_.folder.write_record({.identity = run_.identity});
    write_reference(run_.folder.reference(), run_.identity, run_.lessons);
    OutputFile(run_.folder.options()).write(to_toml(options));
    if (saved_step_)
      rewind_metrics(
          run_.folder.metrics(), step_, [&] { return evaluation_due(); },
          [&](Index step, double loss) { snapshots_.remember(step, loss); });
    metrics_.emplace(run_.folder.metrics(), saved_step_ ? std::ios::app : std::ios::trunc);
    if (!options.trace.empty()) {
      std::filesystem::create_directories(std::filesystem::absolute(options.trace).parent_path());
      trace_.emplace(options.trace);
    }
    if (step_ == 0 && run_.lessons.held_out) initial_ = evaluate();
    if (initial_) {
      snapshots_.remember(0, initial_->loss);
      print(
          field("eval loss", describe_scores(*initial_) + (run_.steps > 0 ? ", before the first step" : "")));
    }
    if (step_ < run_.last_step) defer_signals();
    print(field("output", options.out) + field("start-up", duration(clock_.seconds())));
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
      record.evaluation = evaluation_due();
      metrics_->write(metrics_json(record));
      if (step_ == run_.last_step) engine_->finish_updates();  // The last updates belong in the trace.
      if (trace_) trace_->append(engine_->take_timeline());
      progress.report(record, clock.seconds());
      summary.add(record);
      step_seconds_ = record.seconds;
      if (snapshots_.is_due(step_)) progress.clear(), snapshots_.write(*engine_, step_);
      if (save_due()) {
        progress.clear();
        try_to_save();
      }
    } while (step_ < run_.last_step && stop_signal() == 0);
    progress.clear();
    print('\n' + summary.describe(run_.job, engine_->forecast()));
    if (trace_) print(field("trace", run_.job.options.trace + ", for ui.perfetto.dev"));
  }

  StepRecord take_step(const Data& data, Progress& progress) {
    const Stopwatch clock;
    const Index step = step_ + 1;
    progress.begin(step);
    const megatrain::Forecast& forecast = engine_->forecast();
    StepRecord record{.step = step,
                      .lr = run_.schedule(step),
                      .flops_per_token = forecast.flops_per_token,
                      .predicted_seconds = forecast.step_seconds,
                      .planned_gpu_bytes = forecast.gpu_bytes,
                      .planned_host_bytes = forecast.host_bytes};
    const Data::Step take = data.step(step);
    try {
      within_step_ = true;
      record.result = take(*engine_, record.lr, record.figures);
      within_step_ = false;
    } catch (const megatrain::NumericError& error) {
      progress.clear();
      // With clipping, the step changed nothing. Its weights may be spoilt, so they never hide an earlier
      // checkpoint.
      if (run_.asks_for_checkpoints() && run_.job.options.clip > 0 && !saved_step_) try_to_save();
      throw megatrain::NumericError(text("step ", step, ": ", error.what()));
    }
    step_ = step;
    if (!record.result.auxiliary.empty())
      record.experts = megatrain::expert_load(run_.job.model.model(), record.result.auxiliary);
    record.usage = run_.job.device->usage();
    record.seconds = clock.seconds();
    return record;
  }

  /// Empty if a signal cuts it short.
  std::optional<Scores> evaluate() {
    Scores scores = run_.lessons.held_out->evaluate(*engine_);
    return stop_signal() == 0 ? std::optional(std::move(scores)) : std::nullopt;
  }

  std::optional<Scores> evaluation_due() {
    const bool due = run_.lessons.held_out && step_ > 0 &&
                     (step_ == run_.steps || step_ % run_.job.options.eval_every.value_or(run_.steps) == 0);
    std::optional<Scores> scores = due ? evaluate() : std::nullopt;
    if (scores && snapshots_.is_best(scores->loss)) {
      if (progress_) progress_->clear();
      snapshots_.write_best(*engine_, step_, scores->loss);
    }
    return scores;
  }

  /// A run that ends early is saved by `stop`.
  [[nodiscard]] bool save_due() const {
    if (step_ == run_.steps) return run_.asks_for_checkpoints();
    return step_ < run_.last_step && step_ % run_.job.options.save_every.value_or(run_.steps) == 0;
  }

  void save() {
    try {
      metrics_->sync();  // So that a checkpoint does not get ahead of the metrics.
    } catch (const megatrain::IoError& error) {
      warn(error.what());
    }
    print(run_.checkpoints->save(*engine_, step_));
    saved_step_ = step_;
    save_failure_.clear();
  }

  /// Ending the run over a full disk would lose the very work that was to be saved.
  void try_to_save() {
    try {
      save();
    } catch (const megatrain::IoError& error) {
      save_failure_ = error.what();
      warn(text("step ", step_, " was not saved: ", save_failure_));
    }
  }

  /// Keeps the finished steps after a failure, as well as the disk allows. Returns what to tell the user.
  std::string rescue() {
    std::string unsaved;
    try {
      if (saved_step_ != step_) save();
      const std::filesystem::path& checkpoint = run_.checkpoints->newest();
      return text("Step ", step_, " is saved in ", checkpoint.string(),
                  step_ == run_.steps && !run_.exports.empty()
                      ? "; export it with" + export_line(checkpoint, run_.export_type())
                      : "; go on with" + resume_line());
    } catch (const std::exception& error) {
      unsaved = text("No checkpoint of step ", step_, " could be saved: ", error.what(), ".\n");
    }
    try {  // The weights alone are several times smaller.
      const Export weights =
          run_.exports.empty() ? run_.prepare_export(run_.job.model.has_adapters()) : run_.exports.front();
      const std::filesystem::path folder =
          unused_name(run_.folder.path() / text(weights.name(), "-step-", step_));
      export_from(*engine_, weights, folder);
      return unsaved + "Its weights are in " + folder.string();
    } catch (const std::exception& error) {
      return unsaved + "Nor could its weights: " + error.what();
    }
  }

  [[nodiscard]] std::string resume_line() const {
    std::vector<std::string> arguments{"train", "--config", run_.folder.options(), "--resume"};
    // The changes count as accepted once a checkpoint has them.
    if (run_.job.options.allow_changes && saved_step_ == run_.checkpoint_step)
      arguments.emplace_back("--allow-changes");
    return command_line(arguments);
  }

  int stop() {
    if (saved_step_ != step_) save();
    print(field("stopped", text("after step ", step_, " of ", run_.steps, "; go on with", resume_line())));
    return stop_signal() == 0 ? 0 : 128 + stop_signal();
  }

  Stopwatch clock_;
  CheckedRun run_;
  Snapshots snapshots_;
  std::unique_ptr<Engine> engine_;  // After `run_`, which holds its device.
  std::optional<OutputFile> metrics_;
  std::optional<TraceFile> trace_;
  std::optional<Progress> progress_;
  std::optional<Scores> initial_;  // Until the first step's line has it.

  Index step_ = 0;            // The last one taken.
  bool within_step_ = false;  // A step that fails may have updated some tiles and not others.
  std::optional<Index> saved_step_;
  std::string save_failure_;
  double step_seconds_ = 0;
};

}  // namespace

int train(const Options& options) { return Run(options).execute(); }

}  // namespace command
