#include "training/support/files.hpp"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <system_error>

#include "training/support/text.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

}  // namespace

std::string expand_home(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const std::size_t slash = std::min(path.find('/'), path.size());
  if (slash > 1) {
    const passwd* user = ::getpwnam(path.substr(1, slash - 1).c_str());
    return user == nullptr ? path : user->pw_dir + path.substr(slash);
  }
  const char* home = std::getenv("HOME");
  if (home == nullptr || *home == '\0') throw UsageError("HOME is not set, so write out the ~ of " + path);
  return home + path.substr(slash);
}

bool names_data_set(const std::string& name) {
  const std::size_t slash = name.find('/');
  std::error_code unknown;
  return slash > 0 && std::ranges::count(name, '/') == 1 && !fs::exists(name.substr(0, slash), unknown);
}

bool is_same_file(const fs::path& one, const fs::path& other) {
  std::error_code missing;
  return fs::equivalent(one, other, missing);
}

fs::path last_name(const fs::path& path) {
  const fs::path normal = path.lexically_normal();
  return normal.has_filename() ? normal.filename() : normal.parent_path().filename();
}

fs::path nearest_existing(const fs::path& path) {
  fs::path existing = fs::absolute(path);
  std::error_code ignored;
  while (!fs::exists(existing, ignored)) existing = existing.parent_path();
  return existing;
}

fs::path unused_name(const fs::path& stem) {
  fs::path name = stem;
  for (Index number = 2; fs::exists(fs::symlink_status(name)); ++number)
    name = text(stem.string(), '-', number);
  return name;
}

void require_writable(const fs::path& folder, const std::string& option) {
  const fs::path existing = nearest_existing(folder);
  const bool is_folder = fs::is_directory(existing);
  if (is_folder && ::access(existing.c_str(), W_OK | X_OK) == 0) return;
  const std::string cause = is_folder ? std::generic_category().message(errno) : "it is not a folder";
  throw megatrain::IoError(
      text("cannot write in ", existing.string(), ": ", cause, "; choose another ", option));
}

Index bytes_in(const fs::path& folder) {
  Index total = 0;
  std::error_code error;
  const fs::recursive_directory_iterator end;
  for (fs::recursive_directory_iterator entry(folder, error); !error && entry != end;
       entry.increment(error)) {
    std::error_code no_file;
    const auto size = entry->file_size(no_file);
    if (!no_file) total += static_cast<Index>(size);
  }
  return total;
}

}  // namespace command
