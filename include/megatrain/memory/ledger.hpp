// The bookkeeping that all arenas share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "megatrain/core/error.hpp"
#include "megatrain/core/view.hpp"

namespace megatrain {

/// Where a tensor lies between its uses.
enum class Tier : std::uint8_t { host, device, disk };

/// All that was allocated under one name, padding included.
struct Allocation {
  std::string name;
  Index bytes = 0;
};

namespace detail {

/// Places named allocations one after another. Host ones start on a page, so that each is pinned alone,
/// and those on disk on a block.
template <Space S>
class Ledger {
 public:
  static constexpr Tier tier = S == Space::host ? Tier::host : S == Space::disk ? Tier::disk : Tier::device;
  static constexpr Index alignment = S == Space::device ? 256 : 4096;

  [[nodiscard]] Index used_bytes() const { return used_; }
  [[nodiscard]] const std::vector<Allocation>& allocations() const { return allocations_; }

 protected:
  explicit Ledger(Index capacity) : capacity_(round_up(capacity, alignment)) {
    require(capacity >= 0, "an arena cannot have ", capacity, " bytes");
  }

  [[nodiscard]] Index capacity() const { return capacity_; }

  /// Returns the offset of the new allocation.
  Index enter(std::string_view name, Index size, Index element_bytes) {
    require(size >= 0, "cannot allocate ", size, " elements for '", name, "'");
    if (size > (capacity_ - used_) / element_bytes) {
      throw OutOfMemory(concat("the ", space_name(), " arena has ", format_bytes(capacity_ - used_),
                               " left of ", format_bytes(capacity_), ", but '", name, "' needs ", size,
                               " elements of ", element_bytes, " bytes"));
    }
    const Index offset = used_;
    const Index bytes = round_up(size * element_bytes, alignment);
    used_ += bytes;
    const auto same = std::find_if(allocations_.begin(), allocations_.end(),
                                   [&](const Allocation& a) { return a.name == name; });
    if (same != allocations_.end()) {
      same->bytes += bytes;
    } else if (bytes > 0) {
      allocations_.push_back({std::string(name), bytes});
    }
    return offset;
  }

 private:
  static const char* space_name() {
    if (S == Space::host) return "host";
    return S == Space::disk ? "disk" : "device";
  }

  Index capacity_;
  Index used_ = 0;
  std::vector<Allocation> allocations_;
};

/// A vast range of addresses with no memory behind it, for code that is run only to be measured.
template <Space S>
View<std::byte, S> phantom_memory() {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): never dereferenced
  return {reinterpret_cast<std::byte*>(std::uintptr_t{4096}), Index{1} << 60};
}

}  // namespace detail

/// Stands in for an arena to learn how large the real one must be. Its views must not be read or written.
template <Space S>
class ArenaSizer : public detail::Ledger<S> {
 public:
  ArenaSizer() : detail::Ledger<S>(detail::phantom_memory<S>().size) {}

  template <class T>
  View<T, S> allocate(std::string_view name, Index size) {
    const Index offset = this->enter(name, size, sizeof(T));
    return detail::phantom_memory<S>().slice(offset, size * Index{sizeof(T)}).template as<T>();
  }
};

}  // namespace megatrain
