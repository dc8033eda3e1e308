// The signals that ask a run to stop, and the one of a closed pipe, which does not.
#pragma once

#include <cstdint>

namespace command {

/// Whether the user is told of the first signal.
enum class Notice : std::uint8_t { none, printed };

/// From now on, the first signal is only noted. A second SIGINT or SIGTERM ends the process at once.
void defer_signals(Notice notice = Notice::printed);
/// Whether it is one of those.
bool asks_to_stop(int number);
/// From now on, the user is told of a SIGTERM only when it is confirmed. mpirun sends one to the ranks that
/// outlive another, and those can save nothing.
void doubt_sigterm();
/// As if the signal had come, and had been deferred, and the run can still be saved.
void confirm_signal(int number);

/// The signal that was noted, or 0.
int stop_signal();

/// From now on, a reader that goes away ends only the printing.
void survive_closed_pipes();
bool pipe_was_closed();

}  // namespace command
