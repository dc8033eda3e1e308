// The flat TOML of --config: one `key = value` for each option.
#pragma once

#include <string>
#include <vector>

namespace command {

struct ConfigEntry {
  std::string key;                  ///< With '-' for '_'.
  std::vector<std::string> values;  ///< As they would be typed on the command line.
  std::string place;                ///< File and line, for messages.
};

/// Throws a `megatrain::Error` that names the line.
std::vector<ConfigEntry> read_config(const std::string& path);

std::string toml_string(const std::string& value);

}  // namespace command
