// Suggests how a run that does not fit could train something else, or in another way. The library's planner
// lists the remedies that leave the mathematics alone. These change it, so they are only ever suggested.
#pragma once

#include <string>

#include "training/workload/workload.hpp"

namespace command {

/// Returns a line for each remedy that fits `machine`, to be appended to the library's `Forecast::problem`.
std::string training_remedies(const Workload& workload, const megatrain::Machine& machine);

}  // namespace command
