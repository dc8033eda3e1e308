#include "training/support/output_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "megatrain/core/error.hpp"

namespace command {
namespace {

[[noreturn]] void fail_to_write(const std::filesystem::path& path, int cause) {
  const std::string message = "cannot write " + path.string() + ": " + std::generic_category().message(cause);
  if (cause == ENOSPC || cause == EDQUOT) throw megatrain::DiskFull(message);
  throw megatrain::IoError(message);
}

}  // namespace

OutputFile::OutputFile(std::filesystem::path path, std::ios::openmode mode)
    : path_(std::move(path)), file_(path_, mode | std::ios::binary) {
  check();
}

void OutputFile::write(const std::string& content, const std::string& ending) {
  file_ << content << ending << std::flush;
  if (!ending.empty()) file_.seekp(-std::ssize(ending), std::ios::cur);
  check();
}

void OutputFile::sync() const {
  const int descriptor = ::open(path_.c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC);
  if (descriptor < 0) return;  // The file was moved or removed, which is no reason to fail a checkpoint.
  const int cause = ::fsync(descriptor) == 0 ? 0 : errno;
  ::close(descriptor);
  const bool cannot_be_synced = cause == EINVAL || cause == ENOTSUP;  // A pipe cannot, for example.
  if (cause != 0 && !cannot_be_synced) fail_to_write(path_, cause);
}

void OutputFile::rename(const std::filesystem::path& path) {
  sync();
  std::filesystem::rename(path_, path);
  path_ = path;
}

void OutputFile::check() const {
  if (!file_) fail_to_write(path_, errno);
}

void replace_file(const std::filesystem::path& path, const std::string& content) {
  OutputFile partial(path.string() + ".partial");
  partial.write(content);
  partial.rename(path);
}

}  // namespace command
