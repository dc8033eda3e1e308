// A run's options as its folder and its checkpoints keep them.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "training/options/option_set.hpp"

namespace command {

using Notes = std::map<std::string, std::string>;

inline constexpr std::string_view toml_heading = "# The options of a run of megatrain ";

/// A file that --config reads back, from any working directory.
std::string to_toml(Options options);

/// "--lr" and its value, for each option of `train` under `rule`. A flag is "on" or "off".
Notes note_options(Options options, OnResume rule);

/// Those of them that are set, as on a command line.
std::string typed_options(Options options, OnResume rule);

}  // namespace command
