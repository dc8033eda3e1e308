// What the reports say of a run's frozen model, such as a teacher. Each function returns nothing for a run
// without one.
#pragma once

#include <string>

#include "app/reports/json_line.hpp"
#include "training/workload/workload.hpp"

namespace command {

/// Returns lines on the teacher and on the divergence from it.
std::string describe_teacher(const Workload& workload);

/// Returns lines on the frozen model's plan, and on its share of the memory and of a step.
std::string describe_frozen_plan(const Workload& workload, const megatrain::Forecast& both,
                                 const std::string& device);

/// Returns the same for `plan --json`, or null.
OrderedJson frozen_plan_json(const Workload& workload, const megatrain::Forecast& both);

}  // namespace command
