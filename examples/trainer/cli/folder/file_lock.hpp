// A lock between processes. The system lets go of it when its process ends, however that does.
#pragma once

#include <filesystem>

namespace command {

class FileLock {
 public:
  enum class State { held, busy, unsupported };

  /// Creates `file` if need be, and tries once to lock it. Its holder may remove it. Throws `IoError`.
  explicit FileLock(const std::filesystem::path& file);
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

  [[nodiscard]] State state() const { return state_; }

 private:
  int id_ = -1;
  State state_ = State::held;
};

}  // namespace command
