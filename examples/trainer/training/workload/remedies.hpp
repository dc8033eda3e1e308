// The remedies for a run that does not fit which only the command knows: those that train something else, or
// in another way. They are only ever suggested. The library lists the others.
#pragma once

#include <optional>
#include <string>

#include "training/workload/workload.hpp"

namespace command {

/// A line for each that fits `machine`, to be appended to the library's `Forecast::problem`.
std::string training_remedies(const Job& job, const megatrain::Machine& machine);

/// In tokens a second, or nothing if the run does not fit. It is compiled with the planner, in
/// engine_cpu.cpp.
std::optional<double> predicted_speed(const EngineOptions& options, const megatrain::Machine& machine);

}  // namespace command
