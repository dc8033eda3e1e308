// Text from a byte-level model, to show what it has learnt.
#pragma once

#include <string>

#include "training/data/data.hpp"
#include "training/workload/workload.hpp"

namespace command {

/// Continues the first bytes of `data`, and returns whole lines that are safe to print. Every byte takes a
/// forward pass, so it stops after about three seconds, and does not start if `step_seconds` shows that one
/// pass takes longer.
std::string describe_sample(const Job& job, Engine& engine, const Data& data, double step_seconds);

}  // namespace command
