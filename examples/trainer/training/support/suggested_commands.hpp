// The command lines that messages suggest. Each stands on a line of its own, as a shell takes it.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace command {

/// A line break, the program as it was called, and `arguments`.
std::string command_line(const std::vector<std::string>& arguments);

/// The one that exports a checkpoint to a folder that is not yet taken. An empty `type` means the run's.
std::string export_line(const std::filesystem::path& checkpoint, const std::string& type = "");

/// The first of `stem`, `stem`-2, ... that does not exist.
std::filesystem::path unused_name(const std::filesystem::path& stem);

}  // namespace command
