// With `--wrap=f`, the linker sends the program's calls of f to `__wrap_f`, and `__real_f` to the system's f.
// tests/CMakeLists.txt has the list.
#include "support/file_faults.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cstdarg>
#include <cstddef>
#include <cstdio>
#include <stdexcept>

namespace megatrain::test {
namespace {

// A lock would order the threads that use files, and so hide their races from ThreadSanitizer.
constexpr auto relaxed = std::memory_order_relaxed;

struct {
  std::atomic<unsigned> kinds;  // A bit for each; none while there is no fault.
  std::atomic<Index> nth, most_bytes, calls;
  std::atomic<int> error, failed;
  std::atomic<bool> lasting, refuses_exchange;
} state;

unsigned bit(FileCall call) { return 1U << static_cast<unsigned>(call); }

/// Counts a call, and sets errno if it is to fail.
bool fails(FileCall call) {
  if ((state.kinds.load(relaxed) & bit(call)) == 0) return false;
  const Index number = state.calls.fetch_add(1, relaxed) + 1;
  const Index nth = state.nth.load(relaxed);
  if (nth == 0 || number < nth || (number > nth && !state.lasting.load(relaxed))) return false;
  if (number == nth) state.failed.store(static_cast<int>(call), relaxed);
  errno = state.error.load(relaxed);
  return true;
}

std::size_t shortened(std::size_t bytes) {
  const auto most = static_cast<std::size_t>(state.most_bytes.load(relaxed));
  return most > 0 ? std::min(bytes, most) : bytes;
}

}  // namespace

FileFault::FileFault(const FileFaultOptions& options) {
  if (state.kinds != 0) throw std::logic_error("another FileFault is in force");
  state.nth = options.nth;
  state.most_bytes = options.most_bytes;
  state.calls = 0;
  state.error = options.error;
  state.failed = -1;
  state.lasting = options.lasting;
  state.refuses_exchange = !options.exchanges;
  unsigned kinds = options.calls.empty() ? ~bit(FileCall::map) : 0;
  for (const FileCall call : options.calls) kinds |= bit(call);
  state.kinds = kinds;
}

FileFault::~FileFault() {
  state.kinds = 0;
  state.most_bytes = 0;
  state.refuses_exchange = false;
}

Index FileFault::calls() const { return state.calls; }

std::optional<FileCall> FileFault::failed() const {
  const int call = state.failed;
  return call < 0 ? std::nullopt : std::optional(static_cast<FileCall>(call));
}

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

int __real_open(const char*, int, ...);
int __wrap_open(const char* path, int flags, ...) {
  std::va_list rest;
  va_start(rest, flags);
  const bool creates = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  const mode_t mode = creates ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return fails(FileCall::open) ? -1 : __real_open(path, flags, mode);
}

ssize_t __real_pread(int, void*, std::size_t, off_t);
ssize_t __wrap_pread(int file, void* to, std::size_t bytes, off_t offset) {
  return fails(FileCall::read) ? -1 : __real_pread(file, to, shortened(bytes), offset);
}

ssize_t __real_pwrite(int, const void*, std::size_t, off_t);
ssize_t __wrap_pwrite(int file, const void* from, std::size_t bytes, off_t offset) {
  return fails(FileCall::write) ? -1 : __real_pwrite(file, from, shortened(bytes), offset);
}

int __real_fsync(int);
int __wrap_fsync(int file) { return fails(FileCall::sync) ? -1 : __real_fsync(file); }

int __real_fdatasync(int);
int __wrap_fdatasync(int file) { return fails(FileCall::sync) ? -1 : __real_fdatasync(file); }

int __real_fallocate(int, int, off_t, off_t);
int __wrap_fallocate(int file, int mode, off_t offset, off_t bytes) {
  return fails(FileCall::reserve) ? -1 : __real_fallocate(file, mode, offset, bytes);
}

int __real_posix_fallocate(int, off_t, off_t);
int __wrap_posix_fallocate(int file, off_t offset, off_t bytes) {
  return fails(FileCall::reserve) ? errno : __real_posix_fallocate(file, offset, bytes);
}

int __real_ftruncate(int, off_t);
int __wrap_ftruncate(int file, off_t bytes) {
  return fails(FileCall::reserve) ? -1 : __real_ftruncate(file, bytes);
}

int __real_renameat2(int, const char*, int, const char*, unsigned);
int __wrap_renameat2(int from_folder, const char* from, int to_folder, const char* to, unsigned flags) {
  if ((flags & RENAME_EXCHANGE) != 0 && state.refuses_exchange.load(relaxed)) {
    errno = EINVAL;
    return -1;
  }
  return fails(FileCall::rename) ? -1 : __real_renameat2(from_folder, from, to_folder, to, flags);
}

void* __real_mmap(void*, std::size_t, int, int, int, off_t);
void* __wrap_mmap(void* wanted, std::size_t bytes, int protection, int flags, int file, off_t offset) {
  return fails(FileCall::map) ? MAP_FAILED : __real_mmap(wanted, bytes, protection, flags, file, offset);
}

// std::filesystem calls these two from a shared library, which wrapping does not reach. So they are replaced.

int mkdir(const char* path, mode_t mode) noexcept {
  return fails(FileCall::make_folder) ? -1 : ::mkdirat(AT_FDCWD, path, mode);
}

int rename(const char* from, const char* to) noexcept {
  return fails(FileCall::rename) ? -1 : ::renameat(AT_FDCWD, from, AT_FDCWD, to);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

}  // namespace megatrain::test
