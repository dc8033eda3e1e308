// The environment in which --gpus starts mpirun.
#pragma once

namespace command {

/// Changes this process's variables, so that Open MPI 4 or 5 starts ranks on this machine alone, whatever has
/// started this process. No other thread may run yet.
void prepare_launcher_environment();

}  // namespace command
