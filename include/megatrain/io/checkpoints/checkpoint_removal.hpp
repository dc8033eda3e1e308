// Tells a checkpoint from what others have put in its place or beside its files, and removes only the former.
#pragma once

#include <filesystem>
#include <iomanip>
#include <map>
#include <string>
#include <system_error>
#include <vector>

#include "megatrain/io/checkpoints/checkpoint_manifest.hpp"
#include "megatrain/io/staged_folder.hpp"

namespace megatrain::detail {

inline std::string manifest_or_nothing(const std::filesystem::path& folder) {
  try {
    return read_whole_file(folder / manifest_name, most_header_bytes);
  } catch (const Error&) {
    return "";
  }
}

/// Either of its two marks is enough, so that a damaged one is still known.
inline bool is_checkpoint(const std::filesystem::path& folder) {
  std::error_code error;
  const auto shard = std::filesystem::symlink_status(folder / "state-00001.safetensors", error);
  if (std::filesystem::exists(shard) || error == std::errc::permission_denied) return true;
  return manifest_or_nothing(folder).find(checkpoint_format) != std::string::npos;
}

/// What its manifest does not name, relative to `folder`. The names of `usual` make up for a damaged one's.
inline std::vector<std::filesystem::path> unlisted_files(const std::filesystem::path& folder,
                                                         const std::map<std::string, std::string>& usual) {
  namespace fs = std::filesystem;
  const std::string manifest = manifest_or_nothing(folder);
  const auto is_listed = [&](const std::string& name) {
    return name == manifest_name || usual.contains(name) ||
           manifest.find(concat(std::quoted(name))) != std::string::npos;
  };
  std::vector<fs::path> others;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    const fs::path name = entry.path().lexically_relative(folder);
    const bool is_shard = name.extension() == ".safetensors" && is_numbered(name.stem().string(), "state-");
    if (!fs::is_directory(entry.symlink_status()) && !is_shard && !is_listed(name)) others.push_back(name);
  }
  return others;
}

/// Removes a checkpoint, or a leftover of the one named `home`, where any files of others then lie. A failure
/// only costs space: it warns, and returns false.
inline bool remove_checkpoint(const std::filesystem::path& folder, const std::filesystem::path& home,
                              const std::map<std::string, std::string>& usual) {
  namespace fs = std::filesystem;
  try {
    // Renamed first, so that half of one is never taken for one.
    const fs::path doomed = folder.has_extension() ? folder : fs::path(home.string() + ".removed");
    const bool was_complete = !folder.has_extension() || is_present(folder / manifest_name);
    fs::rename(folder, doomed);
    if (was_complete && !fs::is_symlink(doomed)) {
      for (const fs::path& name : unlisted_files(doomed, usual)) {
        fs::create_directories((home / name).parent_path());
        if (is_present(home / name)) throw fs::filesystem_error("", make_error_code(std::errc::file_exists));
        fs::rename(doomed / name, home / name);
      }
      fs::remove(doomed / manifest_name);  // What a kill leaves from here on is all its own.
    }
    fs::remove_all(doomed);
    return true;
  } catch (const fs::filesystem_error& error) {
    warn("cannot remove " + folder.string() + ": " + error.code().message());
    return false;
  }
}

}  // namespace megatrain::detail
