// Makes the system's file calls fail. The library has no hook for it: the linker routes the calls through
// file_faults.cpp.
//
//   const FileFault fault({.calls = {FileCall::write}, .nth = 3, .error = ENOSPC});
//   CHECK_THROWS_AS(save(), IoError);
//   CHECK(fault.failed() == FileCall::write);
#pragma once

#include <cerrno>
#include <optional>
#include <vector>

#include "megatrain/core/types.hpp"

namespace megatrain::test {

enum class FileCall {
  open,         ///< open; not the streams of the standard library
  read,         ///< pread
  write,        ///< pwrite
  sync,         ///< fsync, fdatasync
  reserve,      ///< fallocate, posix_fallocate, ftruncate
  make_folder,  ///< mkdir, from std::filesystem too
  rename,       ///< rename, from std::filesystem too, and renameat2
  map,          ///< mmap, of memory too
};

struct FileFaultOptions {
  /// The kinds that are counted. Empty means all but `map`.
  std::vector<FileCall> calls{};
  /// The one that fails, counted from 1 over all threads. With 0 none does.
  Index nth = 1;
  int error = EIO;
  /// All later calls of these kinds fail too, as on a disk that has gone.
  bool lasting = false;
  /// If positive, reads and writes move at most this much at a time, as the system may.
  Index most_bytes = 0;
  /// Without it, two folders cannot be exchanged in one rename, as on network file systems.
  bool exchanges = true;
};

/// In force, in every thread, while it lives. There is one at a time.
class FileFault {
 public:
  explicit FileFault(const FileFaultOptions& options);
  ~FileFault();
  FileFault(const FileFault&) = delete;
  FileFault& operator=(const FileFault&) = delete;

  /// How many calls have been counted.
  [[nodiscard]] Index calls() const;
  /// The kind of the n-th call, once it has been made.
  [[nodiscard]] std::optional<FileCall> failed() const;
};

}  // namespace megatrain::test
