// Makes the exports to one folder take turns, so that what lies beside it can only be a killed one's.
#pragma once

#include <filesystem>
#include <optional>

#include "cli/folder/file_lock.hpp"

namespace command {

class ExportLock {
 public:
  /// Waits for its turn. It creates the folders above `folder`.
  explicit ExportLock(const std::filesystem::path& folder);
  ExportLock(const ExportLock&) = delete;
  ExportLock& operator=(const ExportLock&) = delete;
  ~ExportLock();

  /// False where the file system has no locks, or cannot be written. The export itself reports the latter.
  [[nodiscard]] bool held() const { return lock_ && lock_->state() == FileLock::State::held; }

 private:
  std::filesystem::path file_;  // Beside the folder, since an export replaces that whole.
  std::optional<FileLock> lock_;
};

}  // namespace command
