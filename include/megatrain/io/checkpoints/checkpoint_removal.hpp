// Recognises a checkpoint's folder and its own files, and removes them without touching the files of others.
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

/// A checkpoint has a first shard file and a manifest. Either is enough, so that a damaged checkpoint is
/// still recognised.
inline bool is_checkpoint(const std::filesystem::path& folder) {
  std::error_code error;
  const auto shard = std::filesystem::symlink_status(folder / "state-00001.safetensors", error);
  if (std::filesystem::exists(shard) || error == std::errc::permission_denied) return true;
  return manifest_or_nothing(folder).find(checkpoint_format) != std::string::npos;
}

/// Returns the files in a checkpoint that others have put there, relative to `folder`. A file is the
/// checkpoint's own if the manifest names it. The manifest may be damaged, so the names in `usual` count too.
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

/// Removes `folder`, which is a checkpoint or a leftover of one. `home` is the checkpoint's proper name, and
/// any files of others end up in a folder of that name. A failure only costs space, so the function warns and
/// returns false.
inline bool remove_checkpoint(const std::filesystem::path& folder, const std::filesystem::path& home,
                              const std::map<std::string, std::string>& usual) {
  namespace fs = std::filesystem;
  try {
    // 1. The folder gets a leftover's name, so that a half-removed checkpoint is never taken for a whole one.
    const fs::path doomed = folder.has_extension() ? folder : fs::path(home.string() + ".removed");
    const bool was_complete = !folder.has_extension() || is_present(folder / manifest_name);
    fs::rename(folder, doomed);

    // 2. The files of others move out. A folder that never had a manifest holds none.
    if (was_complete && !fs::is_symlink(doomed)) {
      for (const fs::path& name : unlisted_files(doomed, usual)) {
        fs::create_directories((home / name).parent_path());
        if (is_present(home / name)) throw fs::filesystem_error("", make_error_code(std::errc::file_exists));
        fs::rename(doomed / name, home / name);
      }
      fs::remove(doomed / manifest_name);  // This tells the next attempt, after a kill, to skip step 2.
    }

    // 3. All that is left is the checkpoint's own.
    fs::remove_all(doomed);
    return true;
  } catch (const fs::filesystem_error& error) {
    warn("cannot remove " + folder.string() + ": " + error.code().message());
    return false;
  }
}

}  // namespace megatrain::detail
