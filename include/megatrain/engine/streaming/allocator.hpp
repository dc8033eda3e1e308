// One interface to the arenas of the three tiers, and to the sizers that stand in for them in the planner.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "megatrain/memory/borrowed_arena.hpp"
#include "megatrain/memory/tile_storage.hpp"
#include "megatrain/optim/state_format.hpp"

namespace megatrain::detail {

/// Hands out memory in a tier that is chosen at run time. Each allocation has a name, under which a
/// forecast reports it. The code that lays out the buffers sees only this class, so it is compiled once for
/// all backends and for the planner.
///
/// On the device it tells two kinds apart. Weights and optimizer state last from step to step. All else is
/// working memory, whose contents matter only during a call of the trainer.
class Allocator {
 public:
  Allocator() = default;
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;
  virtual ~Allocator() = default;

  /// On the device, this and `on_device` allocate working memory.
  virtual View<std::byte> in_tier(Tier tier, std::string_view name, Index bytes) = 0;
  /// Allocates optimizer state that is always resident.
  virtual DeviceView<float> resident_state(Index size) = 0;
  /// Allocates the weights and the optimizer state of `size` parameters.
  virtual TileStorage storage(Tier tier, Index size, const StateFormat& format) = 0;

  template <class T = std::byte>
  DeviceView<T> on_device(std::string_view name, Index size) {
    return {in_tier(Tier::device, name, size * Index{sizeof(T)}).template as<T>().data, size};
  }

  template <class T = std::byte>
  HostView<T> on_host(std::string_view name, Index size) {
    return {in_tier(Tier::host, name, size * Index{sizeof(T)}).template as<T>().data, size};
  }

  /// Allocates `number` slots of `bytes` each on the host, or none at all if they would be empty.
  std::vector<HostView<std::byte>> host_slots(std::string_view name, Index number, Index bytes) {
    std::vector<HostView<std::byte>> slots;
    if (bytes == 0) return slots;
    for (Index i = 0; i < number; ++i) slots.push_back(on_host(name, bytes));
    return slots;
  }
};

/// The allocator for anything that has the arenas or sizers `device`, `host` and `disk`.
template <class Arenas>
class ArenaAllocator final : public Allocator {
 public:
  /// Working memory comes out of `working_memory` or, if that is empty, out of the device's arena.
  ArenaAllocator(Arenas& arenas, DeviceView<std::byte> working_memory)
      : arenas_(&arenas),
        is_given_working_memory_(!working_memory.empty()),
        working_(is_given_working_memory_ ? working_memory : phantom_memory<Space::device>()) {}

  /// The working memory that has been allocated so far.
  [[nodiscard]] Index working_bytes() const { return working_.used_bytes(); }

  View<std::byte> in_tier(Tier tier, std::string_view name, Index bytes) override {
    if (tier == Tier::host) return arenas_->host.template allocate<std::byte>(name, bytes);
    if (tier == Tier::disk) return arenas_->disk.template allocate<std::byte>(name, bytes);
    const DeviceView<std::byte> given = working_.allocate<std::byte>(name, bytes);
    return is_given_working_memory_ ? given : arenas_->device.template allocate<std::byte>(name, bytes);
  }

  DeviceView<float> resident_state(Index size) override {
    return arenas_->device.template allocate<float>("optimizer state", size);
  }

  TileStorage storage(Tier tier, Index size, const StateFormat& format) override {
    const auto allocate_in = [&](auto& arena) {
      return TileStorage::allocate(arena, size, format.type, format.moments, format.rounding);
    };
    if (tier == Tier::host) return allocate_in(arenas_->host);
    if (tier == Tier::disk) return allocate_in(arenas_->disk);
    return allocate_in(arenas_->device);
  }

 private:
  Arenas* arenas_;
  bool is_given_working_memory_;
  BorrowedArena working_;  // Without given memory, it only counts.
};

}  // namespace megatrain::detail
