#include "binding/host_console.hpp"

#include <algorithm>

#include "app/reports/metrics.hpp"
#include "training/team/team.hpp"

namespace command {

void HostStop::expect_unsaved_work() {
  interrupt_if_harmless();
  has_unsaved_work_ = true;
}

void HostStop::interrupt_if_harmless() const {
  if (!has_unsaved_work_ && team() == nullptr && is_requested()) throw Interrupted();
}

void HostConsole::begin_training(Index taken, Index steps) { host_->begin_steps(taken, steps); }

void HostConsole::report_step(const StepRecord& record, double /*elapsed*/) {
  on_task("");
  warn_if_incomplete(record);
  host_->report_step(metrics_json(record));
}

void HostConsole::on_task(const std::string& task) {
  // The end of a task is reported by a destructor, which must not throw.
  if (!task.empty()) stop_->interrupt_if_harmless();
  running_step_ = 0;
  host_->show_task(task, 0);
}

void HostConsole::on_weights_progress(const WeightsProgress& progress) {
  show_if_due(progress.task,
              static_cast<double>(progress.done) / static_cast<double>(std::max<Index>(progress.bytes, 1)));
}

void HostConsole::on_batch(const BatchProgress& progress) {
  running_step_ = 0;
  show_if_due(progress.task, static_cast<double>(progress.done) / static_cast<double>(progress.batches));
}

void HostConsole::on_generation_progress(const megatrain::GenerationProgress& progress, double /*seconds*/) {
  running_step_ = 0;
  show_if_due("generating", static_cast<double>(progress.finished) /
                                static_cast<double>(std::max<Index>(progress.completions, 1)));
}

void HostConsole::on_step_begun(Index step) {
  running_step_ = step;
  since_shown_ = {};
}

/// No exception may cross a pass of the engine. None is thrown here, since a run has work to lose once it
/// takes steps.
void HostConsole::on_pass_progress(double share) {
  if (running_step_ > 0) show_if_due(text("step ", running_step_), share);
}

/// Each call of the host takes Python's lock, so there are at most five a second.
void HostConsole::show_if_due(const std::string& task, double share) {
  if (since_shown_.seconds() < 0.2) return;
  since_shown_ = {};
  host_->show_task(task, share);
  stop_->interrupt_if_harmless();
}

}  // namespace command
