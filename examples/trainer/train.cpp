// megatrain train: checks everything, allocates or resumes, steps, saves, and exports.
#include <algorithm>
#include <cmath>
#include <filesystem>
#include <iostream>
#include <memory>
#include <optional>
#include <string>

#include "defaults.hpp"
#include "disk_room.hpp"
#include "job.hpp"
#include "megatrain/core/system.hpp"
#include "metrics_file.hpp"
#include "progress.hpp"
#include "records.hpp"
#include "reports.hpp"
#include "run_checkpoints.hpp"
#include "run_folder.hpp"
#include "sample.hpp"
#include "signals.hpp"
#include "summary.hpp"
#include "text.hpp"
#include "verbs.hpp"

namespace command {
namespace {

void print(const std::string& lines) { std::cout << lines << std::flush; }

class Run {
 public:
  /// Refuses all that can be refused, the quickest checks first. It replaces nothing.
  explicit Run(const Options& given) : job_(given), folder_(job_.options) {
    Options& options = job_.options;
    if (!options.trace.empty()) TraceFile::check_target(options.trace);
    print(describe_job(job_));
    const Index tier_bytes = job_.require_fit();

    if (!options.data.empty()) {
      data_ = job_.open_data(options.data, !options.no_shuffle);
      print(describe_data("data", *data_));
    }
    if (!options.eval_data.empty()) {
      held_out_ = job_.open_data(options.eval_data, true);
      print(describe_data("eval data", *held_out_));
    }
    if (options.export_type.empty()) options.export_type = options.dtype;
    if (data_ && job_.trains()) {
      choose_length(options);
      steps_ = options.steps ? *options.steps : data_->set.steps_for_epochs(options.epochs.value_or(1));
      schedule_ = choose_schedule(options, job_.model, steps_);
      print(describe_training(job_, schedule_, *data_));
    }
    last_step_ = std::min(steps_, options.stop_after.value_or(steps_));
    identity_ = identify(job_, data_, steps_);
    if (options.export_type != "none" && last_step_ == steps_)
      export_.emplace(job_.model, dtype_named(options.export_type), byte_level(), job_.threads());
    checkpoints_.emplace(job_, folder_.checkpoints(), identity_, byte_level());
    if (options.resume) look_back();
    if (!finished_) check_room(tier_bytes);
  }

  /// Returns the exit status.
  int execute() {
    if (finished_) {
      print(field("finished",
                  "the run in " + folder_.path().string() + " is complete, so nothing is left to do"));
      return 0;
    }
    start();
    if (step_ < last_step_) train(data_->set);
    if (step_ < steps_ || stop_signal() != 0) return stop();

    if (held_out_ && steps_ == 0) print(field("eval loss", fixed(held_out_loss().value_or(NAN), 4)));
    if (export_) export_model(*export_);
    folder_.write_record({identity_, true, job_.options.export_type});
    if (byte_level() && job_.trains() && !job_.options.no_sample && stop_signal() == 0) {
      print(describe_sample(job_, *engine_, data_->set, step_seconds_));
    }
    if (!save_failure_.empty())
      throw megatrain::IoError("the run has ended, but its last checkpoint was not saved: " + save_failure_);
    return 0;
  }

 private:
  [[nodiscard]] bool byte_level() const { return data_ && data_->byte_level; }

  /// Finds what --resume goes on from.
  void look_back() {
    const Options& options = job_.options;
    const std::optional<RunRecord> record = folder_.read_record();
    const std::string changes = record ? describe_changes(record->identity, identity_) : "";
    const bool same = record && changes.empty();
    finished_ = same && record->finished &&
                (!export_ || (record->exported == options.export_type && folder_.has_model()));
    if (finished_) return;

    saved_step_ = checkpoints_->find();
    if (saved_step_ > steps_) {
      throw UsageError(text("the checkpoint is of step ", *saved_step_, ", beyond this run's ",
                            counted(steps_, "step"), "; raise --steps"));
    }
    if (saved_step_) return;
    if (!same && !options.overwrite && (folder_.has_model() || (record && record->finished)))
      folder_.refuse_earlier_run(changes);
    print(field("resume",
                "there is no checkpoint in " + folder_.path().string() + " yet, so the run starts afresh"));
  }

  void check_room(Index tier_bytes) {
    const Options& options = job_.options;
    if (export_) export_->check(folder_.model());
    if (steps_ == 0) return;
    const Index from = saved_step_.value_or(0);
    Writes writes{.checkpoint_bytes = checkpoints_->bytes(),
                  .existing = saved_step_ ? checkpoints_->count() : 0,
                  .export_bytes = export_ ? export_->bytes() : 0,
                  .tier_bytes = tier_bytes};
    if (from < last_step_ && asks_for_checkpoints()) {
      const Index every = options.save_every.value_or(steps_);
      writes.saves = (last_step_ - 1) / every - from / every + 1;
      require_writable(folder_.checkpoints(), "--out");
    }
    check_disk_room(options, folder_.checkpoints(), writes);
  }

  void start() {
    if (saved_step_) {
      saved_step_ = step_ = checkpoints_->resume(engine_);
      print(field("resume", text("after step ", step_, " of ", steps_)));
    } else {
      engine_ = job_.start();
    }
    step_seconds_ = engine_->forecast().step_seconds;
    print(describe_plan(job_, engine_->forecast(), false));
    open_outputs();
  }

  /// Comes after the allocation, so that a run that cannot start replaces nothing.
  void open_outputs() {
    Options& options = job_.options;
    folder_.create();
    options.out = folder_.path();
    if (!saved_step_) checkpoints_->start_afresh(folder_.checkpoints());
    folder_.write_record({.identity = identity_});
    OutputFile(folder_.options()).write(to_toml(options));
    if (saved_step_) rewind_metrics(folder_.metrics(), step_, [&] { return evaluation_due(); });
    metrics_.emplace(folder_.metrics(), saved_step_ ? std::ios::app : std::ios::trunc);
    if (!options.trace.empty()) {
      std::filesystem::create_directories(std::filesystem::absolute(options.trace).parent_path());
      trace_.emplace(options.trace);
    }
    if (step_ < last_step_) defer_signals();
    print(field("output", options.out) + field("start-up", duration(clock_.seconds())));
  }

  void train(const megatrain::Dataset& data) {
    print("\n");
    Progress& progress = progress_.emplace(steps_);
    job_.progress = [this](double share) { progress_->within(share); };
    Summary summary;
    do {
      const Stopwatch clock;
      StepRecord record = take_step(data, progress);
      record.eval_loss = evaluation_due();
      metrics_->write(metrics_json(record));
      if (step_ == last_step_) engine_->parameters();  // The last updates belong in the trace.
      if (trace_) trace_->append(engine_->take_timeline());
      progress.report(record, clock.seconds());
      summary.add(record);
      step_seconds_ = record.seconds;
      if (save_due()) {
        progress.clear();
        try_to_save();
      }
    } while (step_ < last_step_ && stop_signal() == 0);
    progress.clear();
    print('\n' + summary.describe(job_, engine_->forecast()));
    if (trace_) print(field("trace", job_.options.trace + ", for ui.perfetto.dev"));
  }

  StepRecord take_step(const megatrain::Dataset& data, Progress& progress) {
    const Stopwatch clock;
    const Index step = step_ + 1;
    progress.begin(step);
    StepRecord record{
        .step = step, .lr = schedule_(step), .flops_per_token = engine_->forecast().flops_per_token};
    try {
      record.result = engine_->step(data.batch(step), record.lr);
    } catch (const megatrain::NumericError& error) {
      progress.clear();
      // With clipping, the step changed nothing. Its weights may be spoilt, so they never hide an earlier
      // checkpoint.
      if (asks_for_checkpoints() && job_.options.clip > 0 && !saved_step_) try_to_save();
      throw megatrain::NumericError(text("step ", step, ": ", error.what()));
    }
    step_ = step;
    record.gpu_bytes = job_.device->used_bytes();
    record.host_bytes = megatrain::peak_host_bytes();
    record.seconds = clock.seconds();
    return record;
  }

  /// Empty if a signal cuts it short.
  std::optional<double> held_out_loss() {
    const megatrain::Evaluation result = evaluate(*engine_, held_out_->set);
    return stop_signal() == 0 ? std::optional(mean_loss(result)) : std::nullopt;
  }

  std::optional<double> evaluation_due() {
    const bool due = held_out_ && (step_ == steps_ || step_ % job_.options.eval_every.value_or(steps_) == 0);
    return due ? held_out_loss() : std::nullopt;
  }

  [[nodiscard]] bool asks_for_checkpoints() const {
    return job_.options.save_every || job_.options.stop_after;
  }

  /// A run that ends early is saved by `stop`.
  [[nodiscard]] bool save_due() const {
    if (step_ == steps_) return asks_for_checkpoints();
    return step_ < last_step_ && step_ % job_.options.save_every.value_or(steps_) == 0;
  }

  void save() {
    metrics_->sync();  // A checkpoint never gets ahead of the metrics.
    print(checkpoints_->save(*engine_, step_));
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

  int stop() {
    if (saved_step_ != step_) save();
    print(field("stopped",
                text("after step ", step_, " of ", steps_, "; go on with --resume --out ", job_.options.out,
                     step_ < last_step_ || step_ == steps_ ? "" : ", and a later --stop-after or none")));
    return stop_signal() == 0 ? 0 : 128 + stop_signal();
  }

  void export_model(const Export& result) {
    const Stopwatch clock;
    result.write(engine_->parameters(), folder_.model());
    print(field("exported", text(folder_.model().string(), ", ", format_bytes(result.bytes()), " of ",
                                 job_.options.export_type, " in ", duration(clock.seconds()))));
  }

  Stopwatch clock_;
  Job job_;
  RunFolder folder_;

  std::optional<Data> data_;
  std::optional<Data> held_out_;
  std::optional<Export> export_;
  megatrain::Schedule schedule_{};
  Notes identity_;
  std::optional<RunCheckpoints> checkpoints_;
  std::unique_ptr<Engine> engine_;  // After `job_`, which holds its device.
  std::optional<OutputFile> metrics_;
  std::optional<TraceFile> trace_;
  std::optional<Progress> progress_;

  Index steps_ = 0;      // Of the whole run.
  Index last_step_ = 0;  // That this process is to take.
  Index step_ = 0;       // The last one taken.
  std::optional<Index> saved_step_;
  bool finished_ = false;  // Before this process began.
  std::string save_failure_;
  double step_seconds_ = 0;
};

}  // namespace

int train(const Options& options) { return Run(options).execute(); }

}  // namespace command
