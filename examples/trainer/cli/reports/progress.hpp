// What a run shows while it lasts.
#pragma once

#include <cstdint>
#include <functional>
#include <ostream>
#include <string>

#include "cli/reports/records.hpp"
#include "training/support/text.hpp"

namespace command {

enum class Output : std::uint8_t { standard, errors };

/// A terminal's last line, which is drawn again and again. It shows nothing on a pipe.
class StatusLine {
 public:
  explicit StatusLine(Output output);
  StatusLine(const StatusLine&) = delete;
  StatusLine& operator=(const StatusLine&) = delete;
  ~StatusLine() { clear(); }

  /// From now on, all take their output for a pipe.
  static void turn_off() { turned_off_ = true; }

  [[nodiscard]] bool on_terminal() const { return on_terminal_; }
  void show(const std::string& status);
  void clear();

 private:
  static inline bool turned_off_ = false;

  int descriptor_;
  std::ostream* stream_;
  bool on_terminal_;
  bool shown_ = false;
};

/// Calls `work` with 0 to `batches` - 1 and shows how far it has got, unless a signal asks the run to stop.
void for_each_batch(const std::string& doing, Index batches, const std::function<void(Index)>& work);

/// A pipe gets a line for every step. A terminal keeps about twenty of them, above a bar with an ETA.
class Progress {
 public:
  explicit Progress(Index steps) : steps_(steps) {}

  void begin(Index step);
  /// Shows how much of a long step is done: a terminal after a second, and a pipe about every 30 s.
  void within(double share);

  /// `elapsed` is the time that the step took with its evaluation.
  void report(const StepRecord& record, double elapsed);
  /// Makes way for other lines.
  void clear() { status_.clear(); }

 private:
  [[nodiscard]] std::string line(const StepRecord& record) const;
  [[nodiscard]] std::string bar(const StepRecord& record) const;

  StatusLine status_{Output::standard};
  Index steps_;
  Index reports_ = 0;
  Index step_ = 0;
  Stopwatch step_clock_;
  double shown_at_ = 0;  // By that clock.
  std::string bar_;
  double steady_seconds_ = 0;  // Of all steps but the first, which also tunes kernels.
  double step_seconds_ = 0;
};

}  // namespace command
