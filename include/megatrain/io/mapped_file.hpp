// A file read through the page cache, so that its size costs neither memory nor start-up time.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>
#include <tuple>
#include <utility>

#include "megatrain/core/error.hpp"
#include "megatrain/core/view.hpp"

namespace megatrain {

static_assert(std::endian::native == std::endian::little, "files are little-endian and are read in place");

/// What has been done to a file since it was mapped.
enum class FileChange : std::uint8_t {
  none,       ///< Or it was removed, or replaced by a rename, which leave the mapping as it was.
  rewritten,  ///< The mapping shows the new content.
  shrunk,     ///< Reading beyond its new end would kill the process.
};

/// A read-only mapping of a whole file. Views into it last as long as it does, and survive a move.
class MappedFile {
 public:
  /// Throws `IoError` for a path that is missing, unreadable or no regular file, and `InvalidArgument` for an
  /// empty file.
  explicit MappedFile(std::filesystem::path path) : path_(std::move(path)) {
    // O_NONBLOCK keeps a pipe without a writer from blocking the call.
    const Descriptor file(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (file.id < 0 || ::fstat(file.id, &status_) != 0) fail("open");
    detail::require<IoError>(!S_ISDIR(status_.st_mode), name(), " is a folder, where a file is expected");
    detail::require<IoError>(S_ISREG(status_.st_mode), name(),
                             " is a pipe or a device; save its content to a file first");
    detail::require(status_.st_size > 0, name(), " is empty");

    const auto bytes = static_cast<std::size_t>(status_.st_size);
    void* address = ::mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file.id, 0);
    if (address == MAP_FAILED) fail("map");
    mapping_ = Mapping(static_cast<std::byte*>(address), Unmap{bytes});
    std::error_code ignored;
    location_ = std::filesystem::absolute(path_, ignored);
  }

  /// It looks at the path, since a descriptor for each of a corpus's shards could exceed the system's limit.
  [[nodiscard]] FileChange change() const {
    struct stat now{};
    if (::stat(location_.c_str(), &now) != 0 || now.st_ino != status_.st_ino || now.st_dev != status_.st_dev)
      return FileChange::none;
    if (now.st_size < status_.st_size) return FileChange::shrunk;
    const auto stamp = [](const struct stat& of) {
      return std::tuple(of.st_size, of.st_mtim.tv_sec, of.st_mtim.tv_nsec);
    };
    return stamp(now) == stamp(status_) ? FileChange::none : FileChange::rewritten;
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// The path as messages print it.
  [[nodiscard]] std::string name() const { return path_.string(); }
  [[nodiscard]] Index size() const { return static_cast<Index>(mapping_.get_deleter().bytes); }
  [[nodiscard]] HostView<const std::byte> bytes() const { return {mapping_.get(), size()}; }
  [[nodiscard]] std::string_view text() const {
    return {reinterpret_cast<const char*>(mapping_.get()), mapping_.get_deleter().bytes};
  }

  /// The value at a byte offset of any alignment. The caller keeps it inside the file.
  template <class T>
  [[nodiscard]] T load(Index offset) const {
    T value;
    std::memcpy(&value, mapping_.get() + offset, sizeof value);
    return value;
  }

 private:
  struct Descriptor {
    explicit Descriptor(int descriptor) : id(descriptor) {}
    ~Descriptor() {
      if (id >= 0) ::close(id);
    }
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    int id;
  };
  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* address) const { ::munmap(address, bytes); }
  };
  using Mapping = std::unique_ptr<std::byte, Unmap>;

  [[noreturn]] void fail(const char* action) const {
    const std::string cause = std::generic_category().message(errno);
    throw IoError(detail::concat("cannot ", action, ' ', name(), ": ", cause));
  }

  std::filesystem::path path_;
  std::filesystem::path location_;  // Holds whatever the working folder is.
  struct stat status_{};
  Mapping mapping_{nullptr, Unmap{0}};
};

}  // namespace megatrain
