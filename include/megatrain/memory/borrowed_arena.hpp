// Device memory that has another owner, handed out under names.
#pragma once

#include <cstddef>
#include <string_view>

#include "megatrain/memory/ledger.hpp"

namespace megatrain::detail {

/// Places allocations as a `DeviceArena` does, so an `ArenaSizer` tells how much memory they need. It neither
/// zeroes nor frees that memory.
class BorrowedArena : public Ledger<Space::device> {
 public:
  /// `memory` must start on a multiple of 256 bytes.
  explicit BorrowedArena(DeviceView<std::byte> memory)
      : Ledger(memory.size / alignment * alignment), memory_(memory) {}

  template <class T>
  DeviceView<T> allocate(std::string_view name, Index size) {
    const Index offset = enter(name, size, sizeof(T));
    return memory_.slice(offset, size * Index{sizeof(T)}).template as<T>();
  }

  /// The memory behind the last allocation.
  [[nodiscard]] DeviceView<std::byte> rest() const {
    return memory_.slice(used_bytes(), capacity() - used_bytes());
  }

 private:
  DeviceView<std::byte> memory_;
};

}  // namespace megatrain::detail
