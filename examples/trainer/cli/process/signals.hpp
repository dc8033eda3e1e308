// The signals that ask a run to stop, and the signal of a closed pipe, which does not. Signal handlers belong
// to the whole process, and so does all state here.
//
// Until a run has work to lose, each signal ends the process as usual. From then on signals are *deferred*:
// the first one is only noted, so that the run can finish its step and save. A second SIGINT or SIGTERM ends
// the process at once.
#pragma once

#include <cstdint>

#include "training/events/stop_request.hpp"

namespace command {

/// When the user is told, on standard error, that a deferred signal has come.
enum class StopNotice : std::uint8_t {
  /// Never, because another process tells the user: this is for the launcher and for followers.
  never,
  at_once,
  /// At once, except that a SIGTERM waits for `StopRequest::confirm`. This is for rank 0. When a rank dies,
  /// mpirun sends SIGTERM to all others, and then nothing can be saved, so nothing should be promised.
  sigterm_when_confirmed
};

/// Turns signals into a request to stop. The request's cause is the number of the first signal.
class SignalStop final : public StopRequest {
 public:
  explicit SignalStop(StopNotice notice) : notice_(notice) {}

  [[nodiscard]] int cause() const override;
  /// Acts as if this process had been sent the signal, and tells the user if that is still to be done.
  void confirm(int cause) override;
  /// Defers signals from now on.
  void expect_unsaved_work() override;
  [[nodiscard]] bool has_unsaved_work() const override { return defers_; }
  /// Defers SIGINT alone, and tells the user nothing of it.
  void begin_skippable_work() override;
  void end_skippable_work() override;

 private:
  StopNotice notice_;
  bool defers_ = false;
};

/// Whether a signal is one of those that `SignalStop` defers.
bool asks_to_stop(int number);

/// From now on, a reader of standard output that goes away ends only the printing, and not the process.
void survive_closed_pipes();
/// Whether that has happened.
bool pipe_was_closed();

}  // namespace command
