// A folder that is written aside and then takes its place whole, so that a failure loses nothing.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "megatrain/core/file.hpp"

namespace megatrain::detail {

/// Whether `name` is `prefix` and a number, as the names that a staged folder makes. Others are the user's.
inline bool is_numbered(std::string_view name, std::string_view prefix) {
  return name.starts_with(prefix) && name.size() > prefix.size() &&
         name.find_first_not_of("0123456789", prefix.size()) == std::string_view::npos;
}

inline bool is_mount_point(const std::filesystem::path& path) {
  struct statx own{};
  struct statx parent{};
  if (::statx(AT_FDCWD, path.c_str(), AT_SYMLINK_NOFOLLOW, 0, &own) != 0) return false;
  if ((own.stx_attributes_mask & STATX_ATTR_MOUNT_ROOT) != 0)
    return (own.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
  // Before Linux 5.8, only the mount of another file system shows.
  return S_ISDIR(own.stx_mode) && ::statx(AT_FDCWD, path.parent_path().c_str(), 0, 0, &parent) == 0 &&
         (own.stx_dev_major != parent.stx_dev_major || own.stx_dev_minor != parent.stx_dev_minor);
}

class StagedFolder {
 public:
  /// A kill may leave folders that are named as the destination, with one of these and a number. The first
  /// holds new content, or the earlier one after an exchange. The second holds the earlier content, and the
  /// destination may then be missing.
  static constexpr std::string_view partial = ".partial-";
  static constexpr std::string_view being_replaced = ".being-replaced-";

  /// Throws if no rename could put a folder in this place.
  static void check_replaceable(const std::filesystem::path& destination) {
    require<IoError>(
        !is_mount_point(destination), destination.string(),
        " is a mount point, which cannot be replaced whole; use a folder inside it, or mount the one above");
  }

  /// `destination` is absolute, free of links and of a final slash.
  explicit StagedFolder(std::filesystem::path destination) : destination_(std::move(destination)) {
    check_replaceable(destination_);
    std::error_code error;
    std::filesystem::create_directories(destination_.parent_path(), error);
    if (error) fail_io("create", destination_.parent_path(), error.value());
    path_ = make_sibling(partial);
  }

  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;

  ~StagedFolder() {
    std::error_code ignored;
    if (!complete_) std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Puts the folder in place. Returns where the one that it replaced now lies, or an empty path.
  [[nodiscard]] std::filesystem::path commit() {
    File::sync_folder(path_);
    complete_ = true;
    std::filesystem::path previous;
    if (!is_present(destination_)) {
      move(path_, destination_);
    } else if (::renameat2(AT_FDCWD, path_.c_str(), AT_FDCWD, destination_.c_str(), RENAME_EXCHANGE) == 0) {
      previous = path_;
    } else {  // Network file systems cannot exchange.
      previous = replace_in_two_steps();
    }
    try {
      File::sync_folder(destination_.parent_path());
    } catch (const IoError& error) {
      if (previous.empty()) throw;
      fail_with_earlier_content_in(previous, error);
    }
    return previous;
  }

 private:
  [[nodiscard]] std::filesystem::path make_sibling(std::string_view kind) const {
    for (int number = 1;; ++number) {
      const std::string name = concat(destination_.string(), kind, number);
      if (::mkdir(name.c_str(), 0777) == 0) return name;
      if (errno != EEXIST) fail_io("create", name);
    }
  }

  /// After a failure the earlier content is back in its place, if the file system allows.
  [[nodiscard]] std::filesystem::path replace_in_two_steps() const {
    std::filesystem::path previous;
    try {
      previous = make_sibling(being_replaced);
    } catch (const IoError& error) {
      throw IoError(concat(error.what(), "; the new content is complete in ", path_.string()));
    }
    try {
      move(destination_, previous);
      move(path_, destination_);
    } catch (const IoError& error) {
      std::error_code ignored;
      if (!is_present(destination_)) std::filesystem::rename(previous, destination_, ignored);
      if (!is_present(destination_)) fail_with_earlier_content_in(previous, error);
      std::filesystem::remove(previous, ignored);  // Only if it is empty.
      throw;
    }
    return previous;
  }

  [[noreturn]] void fail_with_earlier_content_in(const std::filesystem::path& previous,
                                                 const IoError& error) const {
    throw IoError(concat(error.what(), "; the earlier content of ", destination_.string(), " is in ",
                         previous.string()));
  }

  void move(const std::filesystem::path& from, const std::filesystem::path& to) const {
    std::error_code error;
    std::filesystem::rename(from, to, error);
    require<IoError>(!error, "cannot replace ", destination_.string(), ": ", error.message(),
                     "; the new content is complete in ", path_.string());
  }

  std::filesystem::path destination_;
  std::filesystem::path path_;
  bool complete_ = false;
};

}  // namespace megatrain::detail
