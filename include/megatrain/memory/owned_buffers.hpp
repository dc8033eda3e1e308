// Arenas sized by a trial run of the code that fills them.
#pragma once

#include <utility>

#include "megatrain/memory/device_arena.hpp"
#include "megatrain/memory/host_arena.hpp"

namespace megatrain::detail {

/// Exactly the memory that `Buffers(device, host, arguments...)` takes, and those buffers.
template <Backend B, class Buffers>
class OwnedBuffers {
  template <class... Arguments>
  static std::pair<Index, Index> measure(const Arguments&... arguments) {
    ArenaSizer<Space::device> device;
    ArenaSizer<Space::host> host;
    const Buffers sized(device, host, arguments...);
    return {device.used_bytes(), host.used_bytes()};
  }

  std::pair<Index, Index> bytes_;
  DeviceArena<B> device_;
  HostArena<B> host_;
  Buffers buffers_;

 public:
  template <class... Arguments>
  explicit OwnedBuffers(B& backend, const Arguments&... arguments)
      : bytes_(measure(arguments...)),
        device_(backend, bytes_.first),
        host_(backend, bytes_.second),
        buffers_(device_, host_, arguments...) {}

  const Buffers& operator*() const { return buffers_; }
  const Buffers* operator->() const { return &buffers_; }
};

}  // namespace megatrain::detail
