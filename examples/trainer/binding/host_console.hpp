// Connects the events, the reports and the stop request of the training code to a `Host`.
#pragma once

#include <exception>
#include <string>

#include "app/reports/console.hpp"
#include "binding/host.hpp"
#include "training/events/stop_request.hpp"
#include "training/support/stopwatch.hpp"

namespace command {

/// Ends work that has nothing to lose. It is no `megatrain::Error`, so that nobody takes it for a fault of a
/// file.
struct Interrupted : std::exception {
  [[nodiscard]] const char* what() const noexcept override { return "the work was interrupted"; }
};

/// Until there is work to lose, a signal ends the command at once. A host must live on, so an exception takes
/// the place of that.
class HostStop final : public StopRequest {
 public:
  /// `host` must outlive this object.
  explicit HostStop(Host& host) : host_(&host) {}

  [[nodiscard]] int cause() const override { return host_->stop_cause(); }
  void confirm(int cause) override { host_->request_stop(cause); }
  void expect_unsaved_work() override;
  [[nodiscard]] bool has_unsaved_work() const override { return has_unsaved_work_; }

  /// Throws `Interrupted` if a stop is requested and nothing is at stake. Among ranks it never does, since
  /// the others may be waiting for this one.
  void interrupt_if_harmless() const;

 private:
  Host* host_;
  bool has_unsaved_work_ = false;
};

/// Gives the host what the command would draw on a terminal's last line. Plain lines reach it by a
/// `Redirection`.
class HostConsole final : public Console {
 public:
  /// Both arguments must outlive this object.
  HostConsole(Host& host, const HostStop& stop) : host_(&host), stop_(&stop) {}

  void begin_training(Index taken, Index steps) override;
  void report_step(const StepRecord& record, double elapsed) override;

  void on_task(const std::string& task) override;
  void on_weights_progress(const WeightsProgress& progress) override;
  void on_batch(const BatchProgress& progress) override;
  void on_pass_progress(double share) override;
  void on_generation_progress(const megatrain::GenerationProgress& progress, double seconds) override;
  void on_step_begun(Index step) override;

 private:
  void show_if_due(const std::string& task, double share);

  Host* host_;
  const HostStop* stop_;
  Stopwatch since_shown_;
  Index running_step_ = 0;  // It is 0 between steps, and while other tasks run.
};

}  // namespace command
