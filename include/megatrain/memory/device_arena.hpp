// One block of device memory, handed out under names.
#pragma once

#include <cstddef>
#include <string_view>

#include "megatrain/core/backend.hpp"
#include "megatrain/memory/ledger.hpp"

namespace megatrain {

/// Allocations are zeroed and last as long as the arena; no work on them may be queued when it is destroyed.
template <Backend B>
class DeviceArena : public detail::Ledger<Space::device> {
 public:
  /// Each allocation takes its size rounded up to 256 bytes out of `bytes`.
  DeviceArena(B& backend, Index bytes)
      : Ledger(bytes),
        backend_(&backend),
        block_(capacity() > 0 ? static_cast<std::byte*>(backend.allocate(capacity())) : nullptr, capacity()) {
  }

  DeviceArena(const DeviceArena&) = delete;
  DeviceArena& operator=(const DeviceArena&) = delete;

  ~DeviceArena() {
    if (!block_.empty()) backend_->deallocate(block_.data, block_.size);
  }

  template <class T>
  DeviceView<T> allocate(std::string_view name, Index size) {
    const Index offset = enter(name, size, sizeof(T));
    return block_.slice(offset, size * Index{sizeof(T)}).template as<T>();
  }

 private:
  B* backend_;
  DeviceView<std::byte> block_;
};

}  // namespace megatrain
