// Suggests how a run that does not fit could train something else, train in another way, or hold its frozen
// matrices in a smaller format. The library's planner lists the remedies that leave the model and the
// optimizer alone. Most of these change the mathematics, so they are only ever suggested.
#pragma once

#include <string>

#include "training/workload/workload.hpp"

namespace command {

/// Returns a line for each remedy that fits `machine`, to be appended to the library's `Forecast::problem`.
std::string command_remedies(const Workload& workload, const megatrain::Machine& machine);

}  // namespace command
