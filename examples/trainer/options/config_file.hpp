// The flat TOML of --config: one `key = value` for each option.
//
// CLI11's own reader cuts a string at '#', knows no escapes and names no line, so it cannot read back every
// path that a run records.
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
