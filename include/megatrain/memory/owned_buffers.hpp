// Arenas sized by a trial run of the code that fills them.
#pragma once

#include <filesystem>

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

  template <class... Arguments>
  static Sizers measure(const Arguments&... arguments) {
    Sizers sizers;
    const Buffers sized(sizers, arguments...);
    return sizers;
  }

  Arenas arenas_;
  Buffers buffers_;

 public:
  /// `folder` is for the disk arena.
  template <class... Arguments>
  OwnedBuffers(B& backend, const std::filesystem::path& folder, const Arguments&... arguments)
      : arenas_(backend, folder, measure(arguments...)), buffers_(arenas_, arguments...) {}

  const Buffers& operator*() const { return buffers_; }
  const Buffers* operator->() const { return &buffers_; }
  [[nodiscard]] const DiskArena& disk() const { return arenas_.disk; }
};

}  // namespace megatrain::detail
