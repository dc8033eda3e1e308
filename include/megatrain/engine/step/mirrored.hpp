// An array on the device, and its twin in pinned host memory, through which it is uploaded or downloaded.
#pragma once

#include "megatrain/core/view.hpp"

namespace megatrain::detail {

template <class U>
struct Mirrored {
  DeviceView<U> device{};
  HostView<U> host{};

  [[nodiscard]] Mirrored slice(Index offset, Index size) const {
    return {device.slice(offset, size), host.slice(offset, size)};
  }
  [[nodiscard]] Mirrored first(Index size) const { return slice(0, size); }

  /// The same bytes as elements of another type.
  template <class Other>
  [[nodiscard]] Mirrored<Other> as() const {
    return {device.template as<Other>(), host.template as<Other>()};
  }
};

template <class U, class Arenas>
Mirrored<U> allocate_mirrored(Arenas& arenas, const char* name, Index size) {
  return {arenas.device.template allocate<U>(name, size), arenas.host.template allocate<U>(name, size)};
}

}  // namespace megatrain::detail
