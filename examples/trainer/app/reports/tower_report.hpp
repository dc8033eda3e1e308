// The lines of a report on a model's tower, and on the images that a step has. All are empty without a tower.
#pragma once

#include <string>

#include "training/workload/workload.hpp"

namespace command {

/// Returns the predicted number of a step's tokens that stand for images.
double image_tokens_per_step(const Workload& workload);

/// Describes the tower, and the images of the batch.
std::string describe_tower(const Workload& workload);

/// Says how much of a step's predicted time the tower takes.
std::string describe_tower_time(const megatrain::Forecast& forecast);

}  // namespace command
