#include "training/tokens/token_cache.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <ctime>
#include <fstream>
#include <system_error>
#include <vector>

#include "megatrain/io/data/token_file.hpp"
#include "training/support/child_process.hpp"
#include "training/support/field_hash.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

constexpr Index default_cache_limit = 20 * megatrain::GiB;
constexpr std::time_t seconds_in_hour = 3600;
constexpr std::time_t seconds_in_day = 24 * seconds_in_hour;
constexpr std::time_t seconds_in_month = 30 * seconds_in_day;
/// An entry has at most one file each for text, samples and pairs.
constexpr int most_files_in_entry = 3;

/// An hour before this process started. A file that was used later may be needed by this process, or by
/// another one that has started beside it and has not yet pinned its files.
const std::time_t recent_use_begins = std::time(nullptr) - seconds_in_hour;

/// Returns the entries of a folder, or none if the folder cannot be read.
Paths list_cache_folder(const fs::path& folder) {
  Paths files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error))
    files.push_back(entry->path());
  return files;
}

/// Takes away the others' right to read the folder and its tokens, which version 0.1 gave them. It returns
/// false if that fails, as it does in another user's folder.
bool make_cache_private(const fs::path& folder) {
  struct stat status{};
  if (::stat(folder.c_str(), &status) != 0) return false;
  if ((status.st_mode & (S_IRWXG | S_IRWXO)) == 0) return true;
  for (const fs::path& file : list_cache_folder(folder)) {
    if (file.extension() == ".tokens") ::chmod(file.c_str(), S_IRUSR | S_IWUSR);
  }
  return ::chmod(folder.c_str(), status.st_mode & S_IRWXU) == 0;
}

/// Returns the paths that an entry has if it consists of `count` files.
Paths paths_of_entry(const fs::path& folder, const std::string& entry, int count) {
  if (count == 1) return {folder / (entry + ".tokens")};
  Paths files;
  for (int number = 1; number <= count; ++number)
    files.push_back(folder / text(entry, '.', number, "of", count, ".tokens"));
  return files;
}

bool is_sound_token_file(const fs::path& file, Listener& listener) {
  try {
    return megatrain::TokenFile(file).format() == megatrain::DataFormat::megatrain;
  } catch (const megatrain::Error& damage) {
    listener.on_notice(damage.what());
    return false;
  }
}

/// Whether a revision follows the key in a file's name, as in chats.jsonl-KEY.r3.tokens.
bool has_revision(const std::string& name) {
  const std::size_t key_end = name.find('.', name.rfind('-'));
  return key_end != std::string::npos && name.compare(key_end, 2, ".r") == 0;
}

fs::path canonical_run_folder(const fs::path& run) {
  std::error_code ignored;
  return fs::weakly_canonical(run, ignored);
}

/// A pin holds its run's folder and then the names of the pinned files, each ended by a NUL.
fs::path pin_file(const fs::path& run) {
  FieldHash key;
  key.add(canonical_run_folder(run).native());
  return token_cache_folder() / "runs" / key.hex();
}

/// Returns the names of all pinned files, and removes the pins that have expired. A run's folder that has
/// gone may only have moved, or lie on a disk that is not mounted, so its pin expires only after a month.
std::set<std::string> read_pins(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::path& pin : list_cache_folder(folder / "runs")) {
    std::ifstream file(pin);
    std::string run;
    std::getline(file, run, '\0');
    struct stat status{};
    const bool is_old =
        ::stat(pin.c_str(), &status) == 0 && status.st_mtime < recent_use_begins - seconds_in_month;
    if (is_old && ::access(run.c_str(), F_OK) != 0) {
      ::unlink(pin.c_str());
      continue;
    }
    for (std::string name; std::getline(file, name, '\0');) names.insert(name);
  }
  return names;
}

Index cache_limit() {
  const std::string given = environment_path("MEGATRAIN_CACHE_LIMIT");
  try {
    return given.empty() ? default_cache_limit : parse_bytes(given);
  } catch (const UsageError& error) {
    throw UsageError(text("MEGATRAIN_CACHE_LIMIT: ", error.what()));
  }
}

/// A file that trimming may remove.
struct RemovableFile {
  fs::path path{};
  std::time_t last_use = 0;
  Index bytes = 0;
};

}  // namespace

fs::path token_cache_folder() {
  const fs::path root = environment_path("XDG_CACHE_HOME");
  if (root.is_absolute()) return root / "megatrain";
  const fs::path home = environment_path("HOME");
  if (home.empty()) return {};
  return fs::absolute(home / ".cache" / "megatrain");
}

fs::path open_token_cache() {
  const fs::path folder = token_cache_folder();
  if (folder.empty())
    throw megatrain::IoError("there is no cache folder for tokenized data; set XDG_CACHE_HOME");
  std::error_code error;
  fs::create_directories(folder, error);
  if (!error && (!make_cache_private(folder) || ::access(folder.c_str(), W_OK) != 0))
    error.assign(errno, std::generic_category());
  if (error) {
    throw megatrain::IoError("cannot write to the cache folder " + folder.string() + ": " + error.message() +
                             "; set XDG_CACHE_HOME to a writable folder of your own");
  }
  return folder;
}

bool use_cached_file(const fs::path& file) {
  if (::access(file.c_str(), F_OK) != 0) return false;
  // Only the time of access is set. A run that is reading the file would end if its time of modification
  // changed.
  const timespec access_time{.tv_sec = 0, .tv_nsec = UTIME_NOW};
  const timespec modification_time{.tv_sec = 0, .tv_nsec = UTIME_OMIT};
  const std::array times{access_time, modification_time};
  ::utimensat(AT_FDCWD, file.c_str(), times.data(), 0);
  ::chmod(file.c_str(), S_IRUSR | S_IWUSR);
  return true;
}

Paths find_cached_tokens(const std::string& entry, Listener& listener) {
  const fs::path folder = token_cache_folder();
  if (folder.empty()) return {};
  make_cache_private(folder);
  const auto is_sound = [&](const fs::path& file) { return is_sound_token_file(file, listener); };
  for (int count = 1; count <= most_files_in_entry; ++count) {
    Paths files = paths_of_entry(folder, entry, count);
    if (!std::ranges::all_of(files, use_cached_file)) continue;
    if (std::ranges::all_of(files, is_sound)) return files;
    remove_cached_tokens(files);
  }
  return {};
}

void rename_cached_tokens(const Paths& files, const std::string& entry) {
  const Paths renamed = paths_of_entry(token_cache_folder(), entry, static_cast<int>(files.size()));
  // This fails if another process has just done the same, which serves as well.
  for (std::size_t i = 0; i < files.size(); ++i) std::rename(files[i].c_str(), renamed[i].c_str());
}

void remove_cached_tokens(const Paths& files) {
  for (const fs::path& file : files) ::unlink(file.c_str());
}

void trim_token_cache() {
  const fs::path folder = token_cache_folder();
  const std::set<std::string> pinned = read_pins(folder);
  const Index limit = cache_limit();

  // 1. Add up the entries, and list those that may go. The entries of version 0.1 neither count nor go.
  Index total_bytes = 0;
  std::vector<RemovableFile> removable;
  for (const fs::path& file : list_cache_folder(folder)) {
    struct stat status{};
    if (::stat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    const std::time_t last_use = std::max(status.st_atime, status.st_mtime);
    const bool was_left_by_killed_writer =
        file.extension() == ".partial" && last_use < recent_use_begins - seconds_in_day;
    if (was_left_by_killed_writer) ::unlink(file.c_str());
    if (!has_revision(file.filename())) continue;
    total_bytes += status.st_size;
    if (last_use < recent_use_begins && !pinned.contains(file.filename()))
      removable.push_back({.path = file, .last_use = last_use, .bytes = status.st_size});
  }

  // 2. Remove the least recently used files until the rest is within the limit.
  std::ranges::sort(removable, {}, &RemovableFile::last_use);
  for (const RemovableFile& file : removable) {
    if (total_bytes <= limit) break;
    if (::unlink(file.path.c_str()) == 0) total_bytes -= file.bytes;
  }
}

void pin_tokens(const fs::path& run, const std::set<std::string>& names) {
  if (names.empty()) {
    release_tokens(run);
    return;
  }
  // Failures are ignored. Without its pin, a run at worst tokenizes its data again.
  const fs::path pin = pin_file(run);
  ::mkdir(pin.parent_path().c_str(), S_IRWXU);
  std::ofstream file(pin);
  ::chmod(pin.c_str(), S_IRUSR | S_IWUSR);
  file << canonical_run_folder(run).native() << '\0';
  for (const std::string& name : names) file << name << '\0';
}

void release_tokens(const fs::path& run) {
  if (!token_cache_folder().empty()) ::unlink(pin_file(run).c_str());
}

}  // namespace command
