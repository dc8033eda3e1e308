// The disk arena: one preallocated file without a name, handed out like memory.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <functional>
#include <mutex>
#include <optional>
#include <string_view>
#include <type_traits>
#include <vector>

#include "megatrain/core/file.hpp"
#include "megatrain/memory/ledger.hpp"

namespace megatrain {

/// Like a device's addresses, those of its views cannot be used directly: `read` and `write` copy from and to
/// them, and threads may do so at once on different bytes. Transfers bypass the page cache unless the file
/// system refuses, and are fastest between addresses that are multiples of 4 KiB.
///
/// Allocations are zeroed. The file's space is freed when the arena or the process ends, even by a kill.
class DiskArena : public detail::Ledger<Space::disk> {
 public:
  /// Claims `bytes` in `folder`, which must exist. Each allocation takes its size rounded up to 4 KiB.
  DiskArena(const std::filesystem::path& folder, Index bytes) : Ledger(bytes) {
    if (capacity() == 0) return;
    detail::require(!folder.empty(), format_bytes(capacity()), " are to lie on disk, but no folder is given");
    const detail::File& file = file_.emplace(detail::File::create_unnamed(folder));
    if (!file.reserve(capacity())) fill_with_zeros(file);
    direct_ = try_direct(file);
    void* range = mmap(nullptr, length(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    detail::require<OutOfMemory>(range != MAP_FAILED, "cannot reserve ", format_bytes(capacity()),
                                 " of addresses for the disk arena (see `ulimit -v`)");
    base_ = static_cast<std::byte*>(range);
  }

  DiskArena(const DiskArena&) = delete;
  DiskArena& operator=(const DiskArena&) = delete;

  ~DiskArena() {
    if (base_ != nullptr) munmap(base_, length());
  }

  template <class T>
  DiskView<T> allocate(std::string_view name, Index size) {
    const Index offset = enter(name, size, sizeof(T));
    return size == 0 ? DiskView<T>{} : DiskView<T>(reinterpret_cast<T*>(base_ + offset), size);
  }

  [[nodiscard]] bool holds(const void* address) const {
    const std::less<const void*> before;
    return !before(address, base_) && before(address, base_ + capacity());
  }

  /// It is false if transfers go through the page cache.
  [[nodiscard]] bool direct() const { return direct_; }

  void read(void* to, const void* from, Index bytes) const {
    transfer(from, static_cast<std::byte*>(to), bytes);
  }

  void write(void* to, const void* from, Index bytes) const {
    transfer(to, static_cast<const std::byte*>(from), bytes);
  }

 private:
  struct alignas(alignment) Block {
    std::byte bytes[alignment];
  };

  static constexpr Index most_bounced = 4 * MiB;

  [[nodiscard]] std::size_t length() const { return static_cast<std::size_t>(capacity()); }

  void fill_with_zeros(const detail::File& file) const {
    const std::vector<std::byte> zeros(most_bounced);
    for (Index at = 0; at < capacity(); at += most_bounced)
      file.write(at, zeros.data(), std::min(most_bounced, capacity() - at));
    file.sync();
  }

  /// Some file systems take the flag, and refuse only the transfers.
  static bool try_direct(const detail::File& file) {
    if (!file.set_direct(true)) return false;
    try {
      const Block zeros{};
      file.write(0, &zeros, alignment);
      return true;
    } catch (const IoError&) {
      if (file.set_direct(false)) return false;
      throw;
    }
  }

  /// Writes to the disk if `memory` is const, and otherwise reads into it.
  template <class Byte>
  void transfer(const void* address, Byte* memory, Index bytes) const {
    if (bytes == 0) return;
    detail::require(holds(address) && bytes <= base_ + capacity() - static_cast<const std::byte*>(address),
                    "a transfer of ", bytes, " bytes does not lie within the disk arena");
    Index offset = static_cast<const std::byte*>(address) - base_;
    if (!direct_) {
      move(offset, memory, bytes);
      return;
    }
    // A direct transfer takes only whole blocks, from aligned memory. So this makes up to three steps: the
    // end of the first block, all whole blocks, and the start of the last.
    while (bytes > 0) {
      const bool whole_blocks = offset % alignment == 0 && bytes >= alignment;
      Index size =
          whole_blocks ? bytes / alignment * alignment : std::min(bytes, alignment - offset % alignment);
      if (whole_blocks && reinterpret_cast<std::uintptr_t>(memory) % alignment == 0) {
        move(offset, memory, size);
      } else {
        size = std::min(size, most_bounced);
        bounce(offset, memory, size);
      }
      offset += size;
      memory += size;
      bytes -= size;
    }
  }

  // NOLINTBEGIN(bugprone-unchecked-optional-access): an arena that holds an address has a file
  void move(Index offset, std::byte* to, Index bytes) const { file_->read(offset, to, bytes); }

  void move(Index offset, const std::byte* from, Index bytes) const {
    file_->write(offset, from, bytes);
    if (!direct_) file_->start_writeback(offset, bytes);
  }
  // NOLINTEND(bugprone-unchecked-optional-access)

  /// Moves whole blocks, or a piece of one, through aligned memory.
  template <class Byte>
  void bounce(Index offset, Byte* memory, Index bytes) const {
    const Index skipped = offset % alignment;
    const Index span = detail::round_up(bytes, alignment);
    std::vector<Block> blocks(static_cast<std::size_t>(span / alignment));
    auto* const buffer = reinterpret_cast<std::byte*>(blocks.data());
    if constexpr (std::is_const_v<Byte>) {
      std::unique_lock lock(
          block_locks_.at(static_cast<std::size_t>(offset / alignment) % block_locks_.size()),
          std::defer_lock);
      if (bytes < alignment) {
        lock.lock();  // Another thread may be changing the rest of the block.
        move(offset - skipped, buffer, span);
      }
      std::memcpy(buffer + skipped, memory, static_cast<std::size_t>(bytes));
      move(offset - skipped, static_cast<const std::byte*>(buffer), span);
    } else {
      move(offset - skipped, buffer, span);
      std::memcpy(memory, buffer + skipped, static_cast<std::size_t>(bytes));
    }
  }

  std::optional<detail::File> file_;
  std::byte* base_ = nullptr;  // Addresses with no memory behind them.
  bool direct_ = false;
  mutable std::array<std::mutex, 61> block_locks_;
};

/// What an arena in `folder` could claim now.
inline Index free_disk_bytes(const std::filesystem::path& folder) {
  std::error_code error;
  const auto space = std::filesystem::space(folder, error);
  if (error) detail::fail_io("use the folder", folder, error.value());
  return static_cast<Index>(space.available);
}

}  // namespace megatrain
