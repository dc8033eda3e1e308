// The lines that describe a run before it starts. Each function returns whole lines.
#pragma once

#include <string>

#include "megatrain/optim/schedule.hpp"
#include "training/data/data.hpp"
#include "training/workload/workload.hpp"

namespace command {

/// The model and the backend.
std::string describe_job(const Job& job);
/// The batch and its division among the ranks, once the data has settled them.
std::string describe_batch(const Job& job);
std::string describe_training(const Job& job, const megatrain::Schedule& schedule, const Data& data);

/// Placement, memory and predicted speed. `itemized` lists every allocation.
std::string describe_plan(const Job& job, const megatrain::Forecast& forecast, bool itemized);

/// "GPU", or "device" for the CPU backend's stand-in.
std::string device_word(const Job& job);

}  // namespace command
