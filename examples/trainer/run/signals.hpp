// SIGINT and SIGTERM ask a run to stop. A second one ends the process at once.
#pragma once

namespace command {

/// From now on, the first signal is only noted.
void defer_signals();

/// The signal that was noted, or 0.
int stop_signal();

}  // namespace command
