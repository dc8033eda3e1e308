#include "cli/reports/progress.hpp"

#include <sys/ioctl.h>
#include <unistd.h>
#include <algorithm>

#include <cmath>
#include <cstddef>
#include <iomanip>
#include <iostream>

#include "cli/process/signals.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

std::string how_far(const megatrain::StepResult& result) {
  if (result.updated_tiles == 0) return "was skipped: its gradient is not finite, and no weight changed";
  return text("was applied in part: ", result.updated_tiles, " of ", result.tiles,
              " tiles were updated, and the gradient of the others is not finite");
}

std::string speed(const StepRecord& record) {
  return grouped(std::llround(record.tokens_per_second())) + " tokens/s";
}

}  // namespace

StatusLine::StatusLine(Output output)
    : descriptor_(output == Output::standard ? STDOUT_FILENO : STDERR_FILENO),
      stream_(output == Output::standard ? &std::cout : &std::cerr),
      on_terminal_(!turned_off_ && ::isatty(descriptor_) == 1) {}

void StatusLine::show(const std::string& status) {
  if (!on_terminal_) return;
  // A line that wraps could not be drawn over.
  winsize size{};
  const bool known = ::ioctl(descriptor_, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
  *stream_ << "\r\x1b[K" + status.substr(0, (known ? size.ws_col : 80) - 1) << std::flush;
  shown_ = true;
}

void StatusLine::clear() {
  if (shown_) *stream_ << "\r\x1b[K" << std::flush;
  shown_ = false;
}

void for_each_batch(const std::string& doing, Index batches, const std::function<void(Index)>& work) {
  StatusLine status(Output::errors);
  const Stopwatch clock;
  for (Index done = 0; done < batches && stop_signal() == 0; ++done) {
    const double left =
        clock.seconds() * static_cast<double>(batches - done) / static_cast<double>(std::max<Index>(done, 1));
    status.show(text(doing, " batch ", done + 1, '/', batches, done > 0 ? "  ETA " + duration(left) : ""));
    work(done);
  }
}

void Progress::begin(Index step) {
  step_ = step;
  step_clock_ = {};
  shown_at_ = 0;
}

void Progress::within(double share) {
  const double seconds = step_clock_.seconds();
  if (seconds - shown_at_ < (status_.on_terminal() ? 1 : 30)) return;
  shown_at_ = seconds;
  const std::string done =
      text(std::floor(100 * share), "% of step ", step_, '/', steps_, " after ", duration(seconds));
  if (status_.on_terminal()) return status_.show(done + "  " + bar_);
  print(field("working", done));
}

void Progress::report(const StepRecord& record, double elapsed) {
  if (++reports_ > 1) steady_seconds_ += elapsed;
  step_seconds_ = reports_ > 1 ? steady_seconds_ / static_cast<double>(reports_ - 1) : elapsed;

  const bool incomplete = record.result.skipped();
  const bool milestone = reports_ == 1 || record.step == steps_ || record.step % ((steps_ + 19) / 20) == 0;
  if (!status_.on_terminal() || milestone || incomplete || record.evaluation) {
    status_.clear();
    print(line(record) + '\n');
  }
  if (incomplete) warn(text("step ", record.step, ' ', how_far(record.result)));
  if (record.step < steps_) status_.show(bar_ = bar(record));
}

std::string Progress::line(const StepRecord& record) const {
  return text("step ", std::setw(static_cast<int>(std::to_string(steps_).size())), record.step, '/', steps_,
              "  loss ", fixed(record.result.loss, 4), "  norm ", fixed(record.result.grad_norm, 3), "  lr ",
              std::scientific, std::setprecision(2), record.lr, "  ", duration(record.seconds), "  ",
              speed(record), describe_figures(record.figures),
              record.evaluation ? "  eval loss " + describe_scores(*record.evaluation) : "");
}

std::string Progress::bar(const StepRecord& record) const {
  constexpr Index width = 16;
  std::string filled(static_cast<std::size_t>(width * record.step / steps_), '=');
  filled.resize(width, ' ');
  return text('[', filled, "] ", record.step, '/', steps_, "  ETA ",
              duration(step_seconds_ * static_cast<double>(steps_ - record.step)), "  loss ",
              fixed(record.result.loss, 4), "  ", speed(record));
}

}  // namespace command
