#include "app/reports/console.hpp"

#include <algorithm>
#include <cmath>

#include "app/reports/generation_report.hpp"
#include "app/reports/run_report.hpp"

namespace command {

void Console::begin_training(Index /*taken*/, Index steps) { progress_.emplace(steps); }

void Console::report_step(const StepRecord& record, double elapsed) { progress_->report(record, elapsed); }

void Console::clear_progress() {
  if (progress_) progress_->clear();
}

void Console::on_warning(const std::string& message) { warn(message); }

void Console::on_notice(const std::string& message) { print_aside("megatrain: " + message + '\n'); }

void Console::on_task(const std::string& task) {
  task_shown_at_ = 0;
  if (task.empty()) {
    task_line_.clear();
  } else {
    task_line_.show(task);
  }
}

/// A terminal's line is drawn five times a second, and a log gets a line every half minute. `seconds` is the
/// time since the task began.
bool Console::is_due(double seconds) const {
  return seconds - task_shown_at_ >= (task_line_.on_terminal() ? 0.2 : 30);
}

void Console::show_task_status(const std::string& status, double seconds) {
  task_shown_at_ = seconds;
  if (task_line_.on_terminal()) {
    task_line_.show(status);
  } else {
    on_notice(status);
  }
}

void Console::on_weights_progress(const WeightsProgress& progress) {
  const bool is_last = task_line_.on_terminal() && progress.done == progress.bytes;
  if (progress.done == 0 || (!is_due(progress.seconds) && !is_last)) return;
  const double rate = static_cast<double>(progress.done) / std::max(progress.seconds, 1e-6);
  const std::string status =
      text(progress.task, "  ", format_bytes(progress.done), " of ", format_bytes(progress.bytes), "  ",
           format_bytes(std::llround(rate)), "/s  ETA ",
           duration(static_cast<double>(progress.bytes - progress.done) / rate));
  show_task_status(status, progress.seconds);
}

void Console::on_generation_progress(const megatrain::GenerationProgress& progress, double seconds) {
  if (is_due(seconds)) show_task_status(generation_status(progress, seconds), seconds);
}

void Console::on_batch(const BatchProgress& progress) {
  std::string status = text(progress.task, " batch ", progress.done + 1, '/', progress.batches);
  if (progress.done > 0) {
    const double seconds_per_batch = progress.seconds / static_cast<double>(progress.done);
    status += "  ETA " + duration(seconds_per_batch * static_cast<double>(progress.batches - progress.done));
  }
  task_line_.show(status);
}

void Console::on_pass_progress(double share) {
  if (progress_) progress_->show_share_of_step(share);
}

void Console::on_token_rows_trained(const std::string& tokens) {
  print(
      field("token rows", "those of " + tokens + " are trained too, since the model has never learnt them"));
}

void Console::on_checkpoint_saved(const CheckpointSaved& checkpoint) {
  print(field("saved", text(checkpoint.folder.string(), ", ", format_bytes(checkpoint.bytes), " in ",
                            duration(checkpoint.seconds))));
}

void Console::on_export_written(const ExportWritten& written) {
  print(field("exported", text(written.folder.string(), ", ", format_bytes(written.bytes), " of ",
                               written.type, " in ", duration(written.seconds))));
}

void Console::on_data_opened(const Workload& workload, const Datasets& data) {
  print(describe_batch(workload) + describe_datasets(data));
}

void Console::on_schedule_chosen(const ScheduleSpec& schedule, const Workload& workload,
                                 const Data& training) {
  print(describe_schedule(schedule, training) + describe_optimizer(workload.optimizer));
}

void Console::on_reference_begun() { print(field("reference", "the starting model scores the data")); }

void Console::on_reference_complete(double seconds) {
  print(field("", "it has scored the data in " + duration(seconds)));
}

void Console::on_step_begun(Index step) {
  if (progress_) progress_->begin_step(step);
}

}  // namespace command
