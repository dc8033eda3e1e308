// The command replaces and removes only what it has written. These tell that from all else.
#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace command {

bool has_checkpoints(const std::filesystem::path& folder);
bool holds_reference_scores(const std::filesystem::path& file);
bool has_export(const std::filesystem::path& folder);
/// The same, unless one of its files of weights is missing or truncated.
bool has_whole_export(const std::filesystem::path& folder);
/// Removes the files that an export wrote there. Others stay, and keep the folder.
void remove_export(const std::filesystem::path& folder);

// Each of these throws an `IoError` that names what is in the way.

/// For the files at the top of a run's folder.
void refuse_foreign_records(const std::filesystem::path& run, bool keeps_reference);
/// A run that resumes has no use for the names of the steps behind it.
void refuse_foreign_checkpoints(const std::filesystem::path& folder, bool resumes);
/// For an export whose files besides the weights are `files`.
void refuse_foreign_model(const std::filesystem::path& folder,
                          const std::map<std::string, std::string>& files);

}  // namespace command
