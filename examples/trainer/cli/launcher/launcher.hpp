// --gpus N: starts the command again as N ranks under mpirun, and stands between them and the user.
#pragma once

#include <string>
#include <vector>

#include "megatrain/core/types.hpp"

namespace command {

/// Set for the ranks if the user's standard output is a terminal.
inline constexpr const char* terminal_variable = "MEGATRAIN_TERMINAL";

/// Returns the exit status. mpirun would kill the ranks on Ctrl-C or a closed pipe, so it gets neither.
/// mpirun's own messages are shown only for a failure that no rank has explained.
int launch_ranks(megatrain::Index ranks, const std::vector<std::string>& arguments);

/// In a rank that `launch_ranks` has started, sends standard error straight to the launcher, and restores the
/// user's PATH. In any other process it does nothing. No other thread may run yet.
void connect_to_launcher();

}  // namespace command
