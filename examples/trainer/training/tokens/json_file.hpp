// Reads JSON from a user's file, and names the file if it is damaged.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>

#include "training/support/text.hpp"

namespace command {

/// Parses `content`, which comes from `file`, and returns what `read` makes of it. Wrong syntax, and a field
/// that `read` misses or finds of another type, throw an `InvalidArgument`.
template <class Read>
auto read_json_of_file(const std::filesystem::path& file, std::string_view content, const Read& read) {
  try {
    return read(nlohmann::json::parse(content));
  } catch (const nlohmann::json::exception& error) {
    const std::string_view cause = std::string_view(error.what()).substr(0, 200);
    throw megatrain::InvalidArgument(text(file.string(), " is damaged: ", printable(cause)));
  }
}

}  // namespace command
