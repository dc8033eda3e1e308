// The host memory that the process has pinned, and what gives way where the system allows no more.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <list>
#include <mutex>
#include <string_view>

#include "megatrain/core/view.hpp"

namespace megatrain::detail {

/// Whether an allocation of this name is one of the small buffers that every step's transfers pass through.
inline bool is_ring(std::string_view name) {
  constexpr std::array names{"disk ring", "gradient transfers", "table rows",
                             "batch",     "gradient norm",      "lane"};
  return std::ranges::find(names, name) != names.end();
}

/// Pins one arena's blocks, and unpins them when it is destroyed. The system limits the sum over all arenas,
/// so all that use one type of backend share one list.
template <class B>
class PinnedBlocks {
 public:
  explicit PinnedBlocks(B& backend) : backend_(&backend) {}
  PinnedBlocks(const PinnedBlocks&) = delete;
  PinnedBlocks& operator=(const PinnedBlocks&) = delete;

  ~PinnedBlocks() {
    const std::scoped_lock lock(mutex_);
    for (const Block& block : all_) {
      if (block.owner == this && block.pinned) backend_->unpin(block.memory.data);
    }
    all_.remove_if([this](const Block& block) { return block.owner == this; });
  }

  /// Pins a block, and returns false if the system refuses at first. A ring then takes the place of other
  /// blocks, so no copy of theirs may be in flight.
  bool add(HostView<std::byte> memory, bool ring) {
    const std::scoped_lock lock(mutex_);
    Block& block = all_.emplace_back(Block{this, memory, ring});
    // A refusal can take as long as pinning does, so a block is not tried after a smaller one was refused.
    const auto was_refused = [&](const Block& other) {
      return &other != &block && other.owner == this && !other.pinned && other.memory.size <= memory.size;
    };
    if ((ring || std::ranges::none_of(all_, was_refused)) && pin(block)) return true;
    if (ring) make_room_for(block);
    return false;
  }

  [[nodiscard]] bool all_pinned() const {
    const std::scoped_lock lock(mutex_);
    return std::ranges::none_of(all_,
                                [this](const Block& block) { return block.owner == this && !block.pinned; });
  }

 private:
  struct Block {
    const PinnedBlocks* owner;
    HostView<std::byte> memory;
    bool ring;
    bool pinned = false;
  };

  bool pin(Block& block) {
    block.pinned = backend_->pin(block.memory.data, block.memory.size);
    return block.pinned;
  }

  /// Unpins the latest blocks until the ring fits. If it never does, they get their places back.
  void make_room_for(Block& ring) {
    std::list<Block*> displaced;
    for (auto block = all_.rbegin(); block != all_.rend(); ++block) {
      if (block->ring || !block->pinned || block->owner->backend_ != backend_) continue;
      displaced.push_front(&*block);
      backend_->unpin(block->memory.data);
      block->pinned = false;
      if (pin(ring)) return;
    }
    for (Block* block : displaced) pin(*block);
  }

  static inline std::mutex mutex_;
  static inline std::list<Block> all_;
  B* backend_;
};

}  // namespace megatrain::detail
