// A run's folder in place of a model or a checkpoint stands for the newest weights in it.
#pragma once

#include <filesystem>
#include <vector>

#include "training/options/options.hpp"

namespace command {

/// The folders in `run` to which a run exports: model/, adapter/, best/ and those in exports/. Some may not
/// exist.
std::vector<std::filesystem::path> export_folders(const std::filesystem::path& run);

/// If --model, or the PATH of `export`, is a run whose newest weights are an export, the options name that
/// export instead, or its base and the export as --adapter. A run whose newest weights are a checkpoint
/// stays.
Options with_newest_weights(Options options);

}  // namespace command
