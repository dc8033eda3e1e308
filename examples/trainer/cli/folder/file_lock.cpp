#include "cli/folder/file_lock.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "megatrain/core/error.hpp"

namespace command {
namespace {

bool still_named(int id, const std::filesystem::path& file) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(id, &opened) == 0 && ::stat(file.c_str(), &named) == 0 && opened.st_ino == named.st_ino;
}

}  // namespace

FileLock::FileLock(const std::filesystem::path& file)
    : id_(::open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
  if (id_ < 0)
    throw megatrain::IoError("cannot create " + file.string() + ": " +
                             std::generic_category().message(errno));
  if (::flock(id_, LOCK_EX | LOCK_NB) != 0) {
    state_ = errno == EWOULDBLOCK ? State::busy : State::unsupported;
  } else if (!still_named(id_, file)) {
    state_ = State::busy;  // Its last holder has removed it, and a third process may hold a new one.
  }
}

FileLock::~FileLock() { ::close(id_); }

}  // namespace command
