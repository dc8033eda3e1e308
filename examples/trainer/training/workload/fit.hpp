// Asks the planner about a workload: whether it fits, and how long a step takes. Nothing here allocates.
#pragma once

#include <optional>

#include "training/workload/workload.hpp"

namespace command {

/// The library predicts the time of one update. This adds what else the workload's objective does in a step:
/// generating its answers, and further forward passes.
megatrain::Forecast for_whole_steps(megatrain::Forecast forecast, const Workload& workload);

/// Plans whole steps, for the memory that is free now. A `fixed_plan` takes the place of the planner's own.
/// If the workload does not fit, the forecast's `problem` says why, and lists what would.
megatrain::Forecast forecast_of(const Workload& workload,
                                const std::optional<megatrain::Plan>& fixed_plan = std::nullopt);

/// Returns the same forecast, but throws `OutOfMemory` unless the workload fits.
megatrain::Forecast require_fit(const Workload& workload);

/// Throws `OutOfMemory` unless the workload fits with this very plan. The message lists no remedies.
void require_fit_with(const Workload& workload, const megatrain::Plan& plan);

/// Throws `DeviceError` if --backend auto has fallen back on the CPU, and either this machine has a GPU, or
/// so many `steps` are predicted to take over an hour. A stored run that was on the CPU may stay there.
void require_suitable_backend(const Workload& workload, Index steps,
                              const std::optional<megatrain::Plan>& fixed_plan = std::nullopt);

}  // namespace command
