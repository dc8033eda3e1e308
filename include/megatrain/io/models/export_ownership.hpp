// Tells an earlier export from a model or a file that came from elsewhere. This header needs nlohmann/json.
#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "megatrain/io/models/model_export.hpp"

namespace megatrain {
namespace detail {

/// The files that an export to `folder` would remove, relative to it and in order.
inline std::vector<std::filesystem::path> replaced_files(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> names;
  std::error_code error;
  if (!std::filesystem::is_directory(folder, error)) return names;
  for (const std::filesystem::path& entry : export_entries(folder)) {
    for (const auto& file :
         std::filesystem::is_directory(entry, error) ? entries_of(entry) : std::vector{entry})
      names.push_back(file.lexically_relative(folder));
  }
  std::ranges::sort(names);
  return names;
}

/// Weights count while they begin as they were written, so that a truncated or damaged export can be
/// replaced. Any other file counts only unedited.
inline bool is_recorded(const ExportRecord& record, const std::filesystem::path& folder,
                        const std::filesystem::path& name) {
  if (name == ExportRecord::file_name) return true;
  const auto listed = record.files.find(name);
  if (listed == record.files.end()) return false;
  if (name.extension() != ".safetensors") return FileChecksum::of_file(folder / name) == listed->second;
  const std::string start = start_of_file(folder / name, FileChecksum::start_bytes);
  return start.size() < FileChecksum::start_bytes || crc32c(start) == listed->second.start_crc32c;
}

/// Version 0.1 wrote no record. Its weights are known by their header, whose keys it sorted, and its other
/// files by being no newer than the weights.
inline std::vector<std::filesystem::path> unrecorded_export_files(const std::filesystem::path& folder,
                                                                  std::vector<std::filesystem::path> names) {
  const auto is_own_weights = [&](const std::filesystem::path& name) {
    const std::string start = start_of_file(folder / name, KiB);
    return start.find(R"({"__metadata__":{"format":"pt"},")") == 8 &&
           start.find(R"(":{"data_offsets":[)") != std::string::npos;
  };
  std::optional<std::filesystem::file_time_type> written;
  for (const std::filesystem::path& name : names) {
    if (is_own_weights(name)) written = std::max(written, {std::filesystem::last_write_time(folder / name)});
  }
  std::erase_if(names, [&](const std::filesystem::path& name) {
    if (!written) return true;
    if (name.extension() == ".safetensors") return !is_own_weights(name);
    return name != weights_index_name && name != ExportRecord::file_name &&
           std::filesystem::last_write_time(folder / name) > *written;
  });
  return names;
}

/// The files in `folder` that an export wrote and nobody has replaced since, relative to it.
inline std::vector<std::filesystem::path> exported_files(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> names = replaced_files(folder);
  std::erase_if(names, [&](const auto& name) { return !std::filesystem::is_regular_file(folder / name); });
  const std::optional<ExportRecord> record = ExportRecord::read(folder);
  if (!record) return unrecorded_export_files(folder, std::move(names));
  std::erase_if(names, [&](const auto& name) { return !is_recorded(*record, folder, name); });
  return names;
}

}  // namespace detail

/// Whether `folder` has weights that an export wrote.
inline bool holds_export(const std::filesystem::path& folder) {
  return std::ranges::any_of(detail::exported_files(folder),
                             [](const auto& name) { return name.extension() == ".safetensors"; });
}

/// What would be lost by an export with these `files` to `folder`, although no export wrote it: another
/// program's model, or what was added or edited since the last export.
inline std::vector<std::filesystem::path> foreign_model_files(
    const std::filesystem::path& folder, const std::map<std::string, std::string>& files) {
  const std::vector<std::filesystem::path> own = detail::exported_files(folder);
  const auto is_written_again = [&](const std::filesystem::path& name) {
    const auto successor = files.find(name);
    return !own.empty() && successor != files.end() && std::filesystem::is_regular_file(folder / name) &&
           FileChecksum::of_file(folder / name) == FileChecksum::of(successor->second);
  };
  std::vector<std::filesystem::path> foreign;
  for (const std::filesystem::path& name : detail::replaced_files(folder)) {
    if (!std::ranges::binary_search(own, name) && !is_written_again(name)) foreign.push_back(folder / name);
  }
  return foreign;
}

/// Removes the files that an export wrote into `folder`, and the folder if that leaves it empty.
inline void remove_export(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> own = detail::exported_files(folder);
  if (own.empty()) return;
  // The record goes last, so that what a kill leaves is still known.
  std::ranges::stable_partition(own, [](const auto& name) { return name != ExportRecord::file_name; });
  for (const std::filesystem::path& name : own) std::filesystem::remove(folder / name);
  std::error_code not_empty;
  std::filesystem::remove(folder / detail::chat_templates_folder, not_empty);
  if (!std::filesystem::is_symlink(folder)) std::filesystem::remove(folder, not_empty);
}

}  // namespace megatrain
