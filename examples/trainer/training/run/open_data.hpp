// Finds the user's data, and opens it with a given batch.
#pragma once

#include <memory>
#include <string_view>

#include "training/data/data.hpp"
#include "training/events/listener.hpp"
#include "training/options/options.hpp"
#include "training/tokens/data_files.hpp"
#include "training/workload/workload.hpp"

namespace command {

/// Returns what all requests for data have in common: the `names`, and how their files are tokenized.
DataRequest data_request(const Words& names, DataRole role, const Options& options, const Workload& workload);

/// Returns what all data of a workload is opened with. The caller adds what is particular to its own data.
megatrain::DatasetOptions dataset_options(const Workload& workload, const BatchSpec& batch);

/// Opens the files or the prompts of `source` for the workload's objective.
std::unique_ptr<Data> open_data(DataSource source, const megatrain::DatasetOptions& options,
                                const Workload& workload);

/// Returns the workload with what the images of `data` need, if it has any: a tower, and room in the batches.
Workload with_images_of(Workload workload, const Data& data, Listener& listener);

/// Returns the workload with a tower if its `generation` has images. That has its own room for them.
Workload with_images_of_prompts(Workload workload, Listener& listener);

/// Returns what the batches of `data` are like, for the planner. The workload must have room for its images.
megatrain::BatchMakeup makeup_of(const Data& data, const Workload& workload);

/// Warns if the sequence length cuts samples, which only a length that was typed does. `name` tells the user
/// which data is meant.
void warn_of_cuts(const Data& data, std::string_view name, const Workload& workload, Listener& listener);

}  // namespace command
