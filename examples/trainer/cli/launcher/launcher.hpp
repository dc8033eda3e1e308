// --gpus N: starts the command again as N ranks under mpirun, and stands between them and the user.
//
//     the user's terminal  <-- output --  this process  <-- pipes --  mpirun, and rank 0 ... rank N-1
//                          -- Ctrl-C -->                -- SIGUSR1 -->
//
// mpirun would kill the ranks on Ctrl-C or on a closed pipe, before they could save. So it runs detached from
// the terminal, and this process turns the user's first signal into SIGUSR1, which mpirun hands on to the
// ranks.
#pragma once

#include <string>
#include <vector>

#include "megatrain/core/types.hpp"

namespace command {

/// Runs the command with these arguments on so many ranks, and returns its exit status. mpirun's own messages
/// are shown only for a failure that no rank has explained, and then as an exception.
int launch_ranks(megatrain::Index ranks, const std::vector<std::string>& arguments);

}  // namespace command
