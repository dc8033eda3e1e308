// Tells an earlier export from a model or a file that came from elsewhere. This header needs nlohmann/json.
#pragma once

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include "megatrain/io/models/model_export.hpp"

namespace megatrain {
namespace detail {

/// `SafetensorsWriter` has always sorted its header's keys, where PyTorch's writer begins a tensor with its
/// type.
inline bool is_own_safetensors(const std::filesystem::path& file) {
  std::string start(KiB, '\0');
  std::ifstream(file, std::ios::binary).read(start.data(), count(start));
  return start.find(R"({"__metadata__":{"format":"pt"},")") == 8 &&
         start.find(R"(":{"data_offsets":[)") != std::string::npos;
}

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

/// When an export's last weights in `folder` were written, if it has any. Its other files came before.
inline std::optional<std::filesystem::file_time_type> export_time(const std::filesystem::path& folder) {
  std::optional<std::filesystem::file_time_type> time;
  for (const std::filesystem::path& name : replaced_files(folder)) {
    if (is_own_safetensors(folder / name))
      time = std::max(time, {std::filesystem::last_write_time(folder / name)});
  }
  return time;
}

}  // namespace detail

/// Whether `folder` has weights that an export wrote.
inline bool holds_export(const std::filesystem::path& folder) {
  return detail::export_time(folder).has_value();
}

/// What would be lost by an export with these `files` to `folder`, although no export wrote it: another
/// program's model, or what was added or edited since the last export.
inline std::vector<std::filesystem::path> foreign_model_files(
    const std::filesystem::path& folder, const std::map<std::string, std::string>& files) {
  const auto exported_at = detail::export_time(folder);
  const auto is_own = [&](const std::filesystem::path& name) {
    const std::filesystem::path file = folder / name;
    if (name.extension() == ".safetensors") return detail::is_own_safetensors(file);
    if (!exported_at || !std::filesystem::is_regular_file(file)) return false;
    if (name == detail::weights_index_name || std::filesystem::last_write_time(file) <= *exported_at)
      return true;
    const auto successor = files.find(name);  // A copy of the folder has new times, too.
    return successor != files.end() &&
           detail::read_whole_file(file, detail::most_companion_bytes) == successor->second;
  };
  std::vector<std::filesystem::path> foreign;
  for (const std::filesystem::path& name : detail::replaced_files(folder)) {
    if (!is_own(name)) foreign.push_back(folder / name);
  }
  return foreign;
}

}  // namespace megatrain
