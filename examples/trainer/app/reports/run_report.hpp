// Describes a run before it starts. Each function returns whole lines.
#pragma once

#include <string>
#include <string_view>

#include "training/run/datasets.hpp"
#include "training/run/schedule.hpp"
#include "training/workload/workload.hpp"

namespace command {

/// Describes the model, the backend and the precision, which are known before the data is.
std::string describe_workload(const Workload& workload);

/// Describes the batch and its division among the ranks, once the data has settled them.
std::string describe_batch(const Workload& workload);

std::string describe_data(std::string_view label, const Data& data);
/// Returns part of a line.
std::string describe_images(const megatrain::ImageSummary& images);
std::string describe_datasets(const Datasets& data);

std::string describe_schedule(const ScheduleSpec& schedule, const Data& training);
std::string describe_optimizer(const OptimizerOptions& optimizer);

/// Returns whether a plan predicts for a GPU although there is none, and none was named.
bool assumes_default_card(const Hardware& hardware);

}  // namespace command
