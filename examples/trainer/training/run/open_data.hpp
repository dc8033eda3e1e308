// From prepared files to `Data`, with the batch that the job's options have at that moment.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>
#include <vector>

#include "training/data/data.hpp"
#include "training/tokens/data_files.hpp"
#include "training/workload/workload.hpp"

namespace command {

using FileList = std::vector<std::filesystem::path>;

/// The files of all names, in order.
FileList all_paths(const DataFiles& files);

/// The data of --data, without what --eval-split holds out and without anything that the files `held_out`
/// have.
std::unique_ptr<Data> open_for_training(const DataFiles& files, const FileList& held_out, const Job& job);

/// What --eval-split holds out of --data.
std::unique_ptr<Data> open_split(const DataFiles& files, const Job& job);

/// Held-out files, whole and without notes. `keeps_tail` is as in `megatrain::DatasetOptions`.
std::unique_ptr<Data> open_for_evaluation(const FileList& paths, bool keeps_tail, const Job& job);

/// Warns if the sequence length cuts samples, which only one that was asked for does. `name` says whose they
/// are.
void warn_of_cuts(const Data& data, std::string_view name, const Job& job);

}  // namespace command
