// Pinned slots through which streams reach what lies on disk, with a thread that reads ahead and writes
// behind.
#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <future>
#include <memory>
#include <utility>
#include <vector>

#include "megatrain/core/backend.hpp"
#include "megatrain/core/thread_pool.hpp"
#include "megatrain/core/worker.hpp"
#include "megatrain/memory/disk_arena.hpp"

namespace megatrain::detail {

/// A transfer from or to the disk. A default one is done.
class DiskTransfer {
 public:
  DiskTransfer() = default;
  explicit DiskTransfer(std::promise<void>& promise) : done_(promise.get_future()) {}

  /// Throws what it, or one before it, failed with.
  void wait() const {
    if (done_.valid()) done_.get();
  }

 private:
  std::shared_future<void> done_;
};

/// A stream cannot wait for a thread, so the caller does: it runs ahead of the device, which computes
/// meanwhile. A slot keeps its content until it is the one longest unused. Host memory needs no slot, and is
/// passed on as it is, so callers need not know where a `home` lies.
template <Backend B>
class DiskRing {
 public:
  using Stream = typename B::Stream;

  DiskRing(B& backend, const DiskArena& disk, const std::vector<HostView<std::byte>>& slots)
      : disk_(&disk), movers_(slots.empty() ? 1 : 4) {
    for (const HostView<std::byte> memory : slots) slots_.push_back({memory, backend.make_event()});
  }

  [[nodiscard]] bool on_disk(View<const std::byte> home) const { return disk_->holds(home.data); }

  /// Starts reading what will soon be used.
  void prefetch(View<std::byte> home) {
    if (on_disk(home)) find(home, true);
  }

  /// Calls `use(memory)` with the content of `home`. Its work on the memory must end with that on `stream`.
  template <class Use>
  void read(View<std::byte> home, Stream& stream, Use use) {
    if (!on_disk(home)) return use(home);
    lend(find(home, true), stream, use);
  }

  /// Likewise, and then takes the memory home. It holds the old content only if `keep` is set.
  template <class Use>
  DiskTransfer write(View<std::byte> home, bool keep, Stream& stream, Use use) {
    if (!on_disk(home)) return use(home), DiskTransfer{};
    Slot& slot = find(home, keep);
    lend(slot, stream, use);
    start(slot, true);
    return slot.transfer;
  }

  /// Call it when something else changes `home`.
  void forget(View<std::byte> home) {
    for (Slot& slot : slots_) {
      if (slot.home.data == home.data) slot.home = {};
    }
  }

  /// Waits until all is written, and forgets all.
  void flush() {
    for (Slot& slot : slots_) {
      slot.transfer.wait();
      slot.home = {};
    }
  }

 private:
  struct Slot {
    HostView<std::byte> memory;
    typename B::Event
        used;  // After the last work on the memory. Recorded only while no transfer waits for it.
    View<std::byte> home{};
    DiskTransfer transfer{};
    Index turn = 0;
  };

  Slot& find(View<std::byte> home, bool load) {
    auto slot =
        std::find_if(slots_.begin(), slots_.end(), [&](const Slot& s) { return s.home.data == home.data; });
    if (slot == slots_.end()) {
      slot = std::min_element(slots_.begin(), slots_.end(),
                              [](const Slot& a, const Slot& b) { return a.turn < b.turn; });
      slot->home = home;
      if (load) start(*slot, false);
    }
    slot->turn = ++turns_;
    return *slot;
  }

  template <class Use>
  static void lend(Slot& slot, Stream& stream, Use& use) {
    slot.transfer.wait();
    stream.wait(slot.used);
    use(View<std::byte>(slot.memory.first(slot.home.size)));
    stream.record(slot.used);
  }

  void start(Slot& slot, bool writes) {
    auto promise = std::make_shared<std::promise<void>>();
    slot.transfer = DiskTransfer(*promise);
    worker_.push([this, used = &slot.used, memory = slot.memory, home = slot.home, writes] {
      used->synchronize();
      // Several requests at once keep the disk's queue filled.
      movers_.parallel_for(home.size, 8 * MiB, [&](Index begin, Index end) {
        writes ? disk_->write(&home[begin], &memory[begin], end - begin)
               : disk_->read(&memory[begin], &home[begin], end - begin);
      });
    });
    worker_.push_notice([promise](const std::exception_ptr& failure) {
      failure ? promise->set_exception(failure) : promise->set_value();
    });
  }

  const DiskArena* disk_;
  std::vector<Slot> slots_;
  Index turns_ = 0;
  ThreadPool movers_;
  Worker worker_;  // Last: it ends before what it uses. Its order puts each write before later reads.
};

}  // namespace megatrain::detail
