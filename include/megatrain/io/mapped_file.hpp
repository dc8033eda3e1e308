// A file read through the page cache, so that its size costs neither memory nor start-up time.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "megatrain/core/error.hpp"
#include "megatrain/core/view.hpp"

namespace megatrain {

static_assert(std::endian::native == std::endian::little, "files are little-endian and are read in place");

/// A read-only mapping of a whole file. Views into it last as long as it does, and survive a move. The file
/// must not shrink meanwhile; replacing it by a rename is safe.
class MappedFile {
 public:
  /// Throws `IoError` for a path that is missing, unreadable or no regular file, and `InvalidArgument` for an
  /// empty file.
  explicit MappedFile(std::filesystem::path path) : path_(std::move(path)) {
    // O_NONBLOCK keeps a pipe without a writer from blocking the call.
    const Descriptor file(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat status{};
    if (file.id < 0 || ::fstat(file.id, &status) != 0) fail("open");
    detail::require<IoError>(!S_ISDIR(status.st_mode), name(), " is a folder, where a file is expected");
    detail::require<IoError>(S_ISREG(status.st_mode), name(),
                             " is a pipe or a device; save its content to a file first");
    detail::require(status.st_size > 0, name(), " is empty");

    const auto bytes = static_cast<std::size_t>(status.st_size);
    void* address = ::mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file.id, 0);
    if (address == MAP_FAILED) fail("map");
    mapping_ = Mapping(static_cast<std::byte*>(address), Unmap{bytes});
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
  Mapping mapping_{nullptr, Unmap{0}};
};

}  // namespace megatrain
