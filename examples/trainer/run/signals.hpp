// The signals that ask a run to stop, and the one of a closed pipe, which does not.
#pragma once

namespace command {

/// From now on, the first signal is only noted. A second SIGINT or SIGTERM ends the process at once.
void defer_signals();

/// The signal that was noted, or 0.
int stop_signal();

/// From now on, a reader that goes away ends only the printing.
void survive_closed_pipes();
bool pipe_was_closed();

}  // namespace command
