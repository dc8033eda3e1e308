// Arenas sized by a trial run of the code that fills them.
#pragma once

#include <cstddef>
#include <filesystem>

#include "megatrain/memory/borrowed_arena.hpp"
#include "megatrain/memory/device_arena.hpp"
#include "megatrain/memory/disk_arena.hpp"
#include "megatrain/memory/host_arena.hpp"

namespace megatrain::detail {

/// Stands in for an arena of each tier.
struct Sizers {
  ArenaSizer<Space::device> device;
  ArenaSizer<Space::host> host;
  ArenaSizer<Space::disk> disk;
};

/// Returns the bytes that `Buffers(arenas, arguments...)` takes of each arena.
template <class Buffers, class... Arguments>
Sizers sizes_of(const Arguments&... arguments) {
  Sizers sizers;
  const Buffers sized(sizers, arguments...);
  return sizers;
}

/// Owns a `Buffers`, and exactly the memory that it takes. `Buffers(arenas, arguments...)` is constructed
/// twice: first on arenas that only count, and then on real ones of the counted sizes.
template <Backend B, class Buffers>
class OwnedBuffers {
  struct Arenas {
    Arenas(B& backend, const std::filesystem::path& folder, const Sizers& sizes)
        : disk(folder, sizes.disk.used_bytes()),
          device(backend, sizes.device.used_bytes()),
          host(backend, sizes.host.used_bytes()) {}

    DiskArena disk;
    DeviceArena<B> device;
    HostArena<B> host;
  };

  Arenas arenas_;
  Buffers buffers_;

 public:
  /// `folder` is for the disk arena.
  template <class... Arguments>
  OwnedBuffers(B& backend, const std::filesystem::path& folder, const Arguments&... arguments)
      : arenas_(backend, folder, sizes_of<Buffers>(arguments...)), buffers_(arenas_, arguments...) {}

  const Buffers& operator*() const { return buffers_; }
  const Buffers* operator->() const { return &buffers_; }
  [[nodiscard]] const DiskArena& disk() const { return arenas_.disk; }
};

/// Does the same for a `Buffers` whose device memory has another owner, and which has nothing on disk. That
/// memory is not zeroed.
template <Backend B, class Buffers>
class BorrowingBuffers {
  struct Arenas {
    Arenas(B& backend, DeviceView<std::byte> memory, const Sizers& sizes)
        : device(memory), host(backend, sizes.host.used_bytes()) {}

    BorrowedArena device;
    HostArena<B> host;
  };

  Arenas arenas_;
  Buffers buffers_;

 public:
  /// The buffers lie at the start of `memory`.
  template <class... Arguments>
  BorrowingBuffers(B& backend, DeviceView<std::byte> memory, const Arguments&... arguments)
      : arenas_(backend, memory, sizes_of<Buffers>(arguments...)), buffers_(arenas_, arguments...) {}

  const Buffers& operator*() const { return buffers_; }
  const Buffers* operator->() const { return &buffers_; }
  /// The device memory that the buffers have left.
  [[nodiscard]] DeviceView<std::byte> rest() const { return arenas_.device.rest(); }
};

}  // namespace megatrain::detail
