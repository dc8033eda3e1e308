// Describes a plan: where each tile lies, how much memory that takes, and how fast a step will be.
#pragma once

#include <cstdint>
#include <string>

#include "training/workload/workload.hpp"

namespace command {

enum class MemoryDetail : std::uint8_t { totals, every_allocation };

/// Returns whole lines.
std::string describe_plan(const Workload& workload, const megatrain::Forecast& forecast, MemoryDetail detail);

/// Returns the lines on the memory alone.
std::string describe_memory_use(const Workload& workload, const megatrain::Forecast& forecast,
                                MemoryDetail detail);

/// Returns "GPU", or "device" for the CPU backend's stand-in.
std::string device_word(const megatrain::Machine& machine);

}  // namespace command
