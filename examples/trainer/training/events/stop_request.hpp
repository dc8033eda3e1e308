// How a caller asks the training library to stop. The library itself installs no signal handler.
#pragma once

namespace command {

/// The library looks at the request between steps and between batches. This base class never asks to stop;
/// the command derives a class from it that listens to signals.
class StopRequest {
 public:
  StopRequest() = default;
  StopRequest(const StopRequest&) = delete;
  StopRequest& operator=(const StopRequest&) = delete;
  virtual ~StopRequest() = default;

  /// Returns 0 until a stop is requested, and from then on the caller's own code for the cause. The library
  /// only carries that code from rank to rank.
  [[nodiscard]] virtual int cause() const { return 0; }
  [[nodiscard]] bool is_requested() const { return cause() != 0; }

  /// Rank 0 learns in this way that a rank, perhaps rank 0 itself, was asked to stop, and that all ranks are
  /// still there to save the run.
  virtual void confirm(int /*cause*/) {}

  /// The library calls this before it begins work that ending the process would lose. From then on, the
  /// caller should turn an interruption into a request. It may be called many times.
  virtual void expect_unsaved_work() {}
  /// Whether `expect_unsaved_work` has been called. Rank 0 passes this on, so that no other rank ends before
  /// the run is saved.
  [[nodiscard]] virtual bool has_unsaved_work() const { return false; }

  /// Between these two calls, an interruption is a request to stop only the work at hand, such as one answer
  /// in a chat. The second call withdraws that request.
  virtual void begin_skippable_work() {}
  virtual void end_skippable_work() {}
};

}  // namespace command
