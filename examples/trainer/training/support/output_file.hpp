// Writes the small files of a run, such as its records and its metrics.
#pragma once

#include <filesystem>
#include <fstream>
#include <string>

namespace command {

/// A file that is flushed after every write. A failure throws an `IoError` that names the file, or a
/// `DiskFull` if the disk had no room.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path, std::ios::openmode mode = std::ios::trunc);

  /// Appends `content` and `ending`. The next write goes over the ending, so a file with a closing bracket is
  /// complete at all times.
  void write(const std::string& content, const std::string& ending = "");

  /// Waits until what was written would survive a power cut.
  void sync() const;
  /// Syncs the file, and then puts it in the place of the file at `path`.
  void rename(const std::filesystem::path& path);

 private:
  void check() const;

  std::filesystem::path path_;
  std::ofstream file_;
};

/// After a failure or a kill, the file is either as it was before, or has all of `content`.
void replace_file(const std::filesystem::path& path, const std::string& content);

}  // namespace command
