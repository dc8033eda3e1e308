// Shows the training library's events to the user.
#pragma once

#include <optional>
#include <string>

#include "app/reports/progress.hpp"
#include "app/reports/terminal.hpp"
#include "training/run/run_listener.hpp"

namespace command {

/// Warnings, notices and slow tasks go to standard error. The report of a run goes to standard output. A
/// class that derives from this one can show the progress in another way.
class Console : public RunListener {
 public:
  /// From now on, the console shows the progress of a run of so many `steps`, of which some may be `taken`.
  virtual void begin_training(Index taken, Index steps);
  /// Needs `begin_training`. `elapsed` is the time that the step took together with its evaluation.
  virtual void report_step(const StepRecord& record, double elapsed);
  /// Takes the progress bar away, to make room for other lines.
  void clear_progress();
  /// Does the same for the line of a slow task, until that task next reports.
  void clear_task() { task_line_.clear(); }

  void on_warning(const std::string& message) override;
  void on_notice(const std::string& message) override;
  void on_task(const std::string& task) override;
  void on_weights_progress(const WeightsProgress& progress) override;
  void on_batch(const BatchProgress& progress) override;
  void on_pass_progress(double share) override;
  void on_generation_progress(const megatrain::GenerationProgress& progress, double seconds) override;
  void on_token_rows_trained(const std::string& tokens) override;
  void on_checkpoint_saved(const CheckpointSaved& checkpoint) override;
  void on_export_written(const ExportWritten& written) override;

  void on_data_opened(const Workload& workload, const Datasets& data) override;
  void on_schedule_chosen(const ScheduleSpec& schedule, const Workload& workload,
                          const Data& training) override;
  void on_reference_begun() override;
  void on_reference_complete(double seconds) override;
  void on_step_begun(Index step) override;

 private:
  [[nodiscard]] bool is_due(double seconds) const;
  void show_task_status(const std::string& status, double seconds);

  StatusLine task_line_{Output::errors};
  double task_shown_at_ = 0;  // In seconds since the present task began.
  std::optional<Progress> progress_;
};

}  // namespace command
