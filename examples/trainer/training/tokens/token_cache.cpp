#include "training/tokens/token_cache.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <ctime>
#include <fstream>
#include <iostream>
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
constexpr std::time_t seconds_in_month = seconds_in_hour * 24 * 30;
/// Text, samples and pairs.
constexpr int most_files_in_entry = 3;

/// What this command has used is newer than this, and so is what another that starts beside it has.
const std::time_t recently_used = std::time(nullptr) - seconds_in_hour;

/// Nothing if it cannot be read.
Paths files_in(const fs::path& folder) {
  Paths files;
  std::error_code error;
  for (fs::directory_iterator at(folder, error), end; !error && at != end; at.increment(error))
    files.push_back(at->path());
  return files;
}

/// Version 0.1 let others read the folder and its files. Returns false if the folder is another user's.
bool make_cache_private(const fs::path& folder) {
  struct stat status{};
  if (::stat(folder.c_str(), &status) != 0) return false;
  if ((status.st_mode & (S_IRWXG | S_IRWXO)) == 0) return true;
  for (const fs::path& file : files_in(folder)) {
    if (file.extension() == ".tokens") ::chmod(file.c_str(), S_IRUSR | S_IWUSR);
  }
  return ::chmod(folder.c_str(), status.st_mode & S_IRWXU) == 0;
}

bool is_sound_entry(const fs::path& file) {
  try {
    return megatrain::TokenFile(file).format() == megatrain::DataFormat::megatrain;
  } catch (const megatrain::Error& damage) {
    std::cerr << "megatrain: " << damage.what() << '\n';
    return false;
  }
}

/// Whether a revision follows the key in its name, as in chats.jsonl-KEY.r3.tokens.
bool has_revision(const std::string& name) {
  const std::size_t key_end = name.find('.', name.rfind('-'));
  return key_end != std::string::npos && name.compare(key_end, 2, ".r") == 0;
}

fs::path pin_file(const fs::path& run) {
  std::error_code unknown;
  FieldHash key;
  key.add(fs::weakly_canonical(run, unknown).native());
  return token_cache_folder() / "runs" / key.hex();
}

/// A pin holds its run's folder and the names of its files, each ended by a NUL. A folder that has gone may
/// only have moved, or lie on a disk that is not mounted, so its pin lasts for a month.
std::set<std::string> pinned_names(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::path& pin : files_in(folder / "runs")) {
    std::ifstream file(pin);
    std::string run;
    std::getline(file, run, '\0');
    struct stat status{};
    const bool is_old =
        ::stat(pin.c_str(), &status) == 0 && status.st_mtime < recently_used - seconds_in_month;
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

}  // namespace

fs::path token_cache_folder() {
  const fs::path root = environment_path("XDG_CACHE_HOME");
  if (root.is_absolute()) return root / "megatrain";
  const fs::path home = environment_path("HOME");
  return home.empty() ? home : fs::absolute(home / ".cache" / "megatrain");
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
  // A new time of modification would end the runs that are reading the file.
  const std::array<timespec, 2> times{{{0, UTIME_NOW}, {0, UTIME_OMIT}}};
  ::utimensat(AT_FDCWD, file.c_str(), times.data(), 0);
  ::chmod(file.c_str(), S_IRUSR | S_IWUSR);
  return true;
}

Paths find_cached_tokens(const std::string& entry) {
  const fs::path folder = token_cache_folder();
  if (folder.empty()) return {};
  make_cache_private(folder);
  for (int count = 1; count <= most_files_in_entry; ++count) {
    Paths files;
    for (int number = 1; number <= count; ++number)
      files.push_back(folder / text(entry, count == 1 ? "" : text('.', number, "of", count), ".tokens"));
    if (!std::ranges::all_of(files, use_cached_file)) continue;
    if (std::ranges::all_of(files, is_sound_entry)) return files;
    for (const fs::path& file : files) ::unlink(file.c_str());
  }
  return {};
}

void trim_token_cache() {
  struct Candidate {
    fs::path file;
    std::time_t used;
    Index bytes;
  };
  const fs::path folder = token_cache_folder();
  const std::set<std::string> pinned = pinned_names(folder);
  std::vector<Candidate> candidates;
  Index excess = -cache_limit();
  for (const fs::path& file : files_in(folder)) {
    struct stat status{};
    if (::stat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    const std::time_t used = std::max(status.st_atime, status.st_mtime);
    // A writer that was killed leaves such a file.
    if (file.extension() == ".partial" && used < recently_used - 24 * seconds_in_hour) ::unlink(file.c_str());
    if (!has_revision(file.filename())) continue;
    excess += status.st_size;
    if (used < recently_used && !pinned.contains(file.filename()))
      candidates.push_back({.file = file, .used = used, .bytes = status.st_size});
  }
  std::ranges::sort(candidates, {}, &Candidate::used);
  for (const Candidate& candidate : candidates) {
    if (excess <= 0) break;
    if (::unlink(candidate.file.c_str()) == 0) excess -= candidate.bytes;
  }
}

void pin_tokens(const fs::path& run, const std::set<std::string>& names) {
  if (names.empty()) {
    release_tokens(run);
    return;
  }
  // Without a pin the tokens may be made again, so no failure here is worth a run.
  const fs::path pin = pin_file(run);
  ::mkdir(pin.parent_path().c_str(), S_IRWXU);
  std::ofstream file(pin);
  ::chmod(pin.c_str(), S_IRUSR | S_IWUSR);
  std::error_code unknown;
  file << fs::weakly_canonical(run, unknown).native() << '\0';
  for (const std::string& name : names) file << name << '\0';
}

void release_tokens(const fs::path& run) {
  if (!token_cache_folder().empty()) ::unlink(pin_file(run).c_str());
}

}  // namespace command
