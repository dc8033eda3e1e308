// Questions about paths, which the user may have typed in many ways.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "megatrain/core/types.hpp"

namespace command {

using Paths = std::vector<std::filesystem::path>;

/// Replaces a leading ~ or ~user by that home folder, as a shell does. Throws `UsageError` without a HOME.
std::string expand_home(const std::string& path);

/// Returns whether `name` has the form ORG/NAME of a Hugging Face data set, and cannot be a path.
bool names_data_set(const std::string& name);

/// Returns whether both paths exist and lead to the same file or folder.
bool is_same_file(const std::filesystem::path& one, const std::filesystem::path& other);

/// Returns the last name in a path, also if a slash follows it.
std::filesystem::path last_name(const std::filesystem::path& path);

/// Returns `path` if it exists, and otherwise the nearest folder above it that does. The result is absolute.
std::filesystem::path nearest_existing(const std::filesystem::path& path);

/// Returns the first of `stem`, `stem`-2, `stem`-3 and so on that does not exist.
std::filesystem::path unused_name(const std::filesystem::path& stem);

/// Throws `IoError` unless files can be made in `folder`, which need not exist yet. The message tells the
/// user to choose another `option`.
void require_writable(const std::filesystem::path& folder, const std::string& option);

/// Returns the size of all files below `folder`, or 0 if there is no such folder.
megatrain::Index bytes_in(const std::filesystem::path& folder);

}  // namespace command
