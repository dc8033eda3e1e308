// megatrain train: checks everything, allocates, steps, and exports.
#include <filesystem>
#include <iostream>
#include <memory>
#include <optional>
#include <string>

#include "defaults.hpp"
#include "job.hpp"
#include "megatrain/core/system.hpp"
#include "progress.hpp"
#include "records.hpp"
#include "reports.hpp"
#include "run_folder.hpp"
#include "sample.hpp"
#include "summary.hpp"
#include "text.hpp"
#include "verbs.hpp"

namespace command {
namespace {

void print(const std::string& lines) { std::cout << lines << std::flush; }

class Run {
 public:
  /// Refuses all that can be refused, the quickest checks first. It writes nothing but tokenized data.
  explicit Run(const Options& given) : job_(given), folder_(job_.options) {
    Options& options = job_.options;
    if (!options.trace.empty()) TraceFile::check_target(options.trace);
    print(describe_job(job_));
    job_.require_fit();

    if (!options.data.empty()) {
      data_ = job_.open_data(options.data, !options.no_shuffle);
      print(describe_data("data", *data_));
    }
    if (!options.eval_data.empty()) {
      held_out_ = job_.open_data(options.eval_data, true);
      print(describe_data("eval data", *held_out_));
    }
    if (options.export_type.empty()) options.export_type = options.dtype;
    if (options.export_type != "none") {
      export_
          .emplace(job_.model, dtype_named(options.export_type), data_ && data_->byte_level, job_.threads())
          .check(folder_.model());
    }
    if (data_ && job_.trains()) {
      choose_length(options);
      const Index steps =
          options.steps ? *options.steps : data_->set.steps_for_epochs(options.epochs.value_or(1));
      schedule_ = choose_schedule(options, job_.model, steps);
      print(describe_training(job_, schedule_, *data_));
    }
  }

  void execute() {
    engine_ = job_.start();
    print(describe_plan(job_, engine_->forecast(), false));
    open_outputs();
    if (data_ && job_.trains()) {
      train(data_->set);
    } else if (held_out_) {
      print(field("eval loss", fixed(mean_loss(evaluate(*engine_, held_out_->set)), 4)));
    }
    if (export_) export_model(*export_);
    if (data_ && data_->byte_level && job_.trains() && !job_.options.no_sample) {
      print(describe_sample(job_, *engine_, data_->set, step_seconds_));
    }
  }

 private:
  /// Comes after the allocation, so that a run that cannot start replaces nothing.
  void open_outputs() {
    Options& options = job_.options;
    folder_.create();
    options.out = folder_.path();
    OutputFile(folder_.options()).write(to_toml(options));
    metrics_ = std::make_unique<OutputFile>(folder_.metrics());
    if (!options.trace.empty()) {
      std::filesystem::create_directories(std::filesystem::absolute(options.trace).parent_path());
      trace_.emplace(options.trace);
    }
    print(field("output", options.out) + field("start-up", duration(clock_.seconds())));
  }

  void train(const megatrain::Dataset& data) {
    print("\n");
    Progress progress(schedule_.steps);
    Summary summary;
    for (Index step = 1; step <= schedule_.steps; ++step) {
      const Stopwatch clock;
      StepRecord record = take_step(data, step);
      if (held_out_ &&
          (step == schedule_.steps || step % job_.options.eval_every.value_or(schedule_.steps) == 0)) {
        record.eval_loss = mean_loss(evaluate(*engine_, held_out_->set));
      }
      metrics_->write(metrics_json(record));
      if (step == schedule_.steps) engine_->parameters();  // The last updates belong in the trace.
      if (trace_) trace_->append(engine_->take_timeline());
      progress.report(record, clock.seconds());
      summary.add(record);
      step_seconds_ = record.seconds;
    }
    print('\n' + summary.describe(job_, engine_->forecast()));
    if (trace_) print(field("trace", job_.options.trace + ", for ui.perfetto.dev"));
  }

  StepRecord take_step(const megatrain::Dataset& data, Index step) {
    const Stopwatch clock;
    StepRecord record{
        .step = step, .lr = schedule_(step), .flops_per_token = engine_->forecast().flops_per_token};
    try {
      record.result = engine_->step(data.batch(step), record.lr);
    } catch (const megatrain::NumericError& error) {
      throw megatrain::NumericError(text("step ", step, ": ", error.what()));
    }
    record.gpu_bytes = job_.device->used_bytes();
    record.host_bytes = megatrain::peak_host_bytes();
    record.seconds = clock.seconds();
    return record;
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
  std::unique_ptr<Engine> engine_;  // After `job_`, which holds its device.
  std::unique_ptr<OutputFile> metrics_;
  std::optional<TraceFile> trace_;
  double step_seconds_ = 0;
};

}  // namespace

void train(const Options& options) { Run(options).execute(); }

}  // namespace command
