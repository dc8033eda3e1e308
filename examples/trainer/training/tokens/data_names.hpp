// From the names in --data or --eval-data to the files behind them.
#pragma once

#include <string>
#include <vector>

#include "training/options/options.hpp"
#include "training/tokens/prepare_process.hpp"

namespace command {

/// The files to train on, for each name. Those that --eval-data names are left out, by whichever path, so a
/// name may be left with none. Throws if all are.
std::vector<Paths> find_training_files(const std::vector<std::string>& names, const Options& options);

/// The files to evaluate, for each name.
std::vector<Paths> find_held_out_files(const std::vector<std::string>& names, const Options& options);

}  // namespace command
