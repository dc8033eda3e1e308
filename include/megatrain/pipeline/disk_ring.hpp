// Pinned slots through which streams reach arrays on disk, with a thread that reads ahead and writes behind.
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

/// Stands for a read or a write that has been started. A default one is done.
class DiskTransfer {
 public:
  DiskTransfer() = default;
  explicit DiskTransfer(std::promise<void>& promise) : done_(promise.get_future()) {}

  /// Blocks until the transfer is done. If it or an earlier one has failed, this throws that error.
  void wait() const {
    if (done_.valid()) done_.get();
  }

 private:
  std::shared_future<void> done_;
};

/// A small cache in pinned memory between the disk and the streams. Each slot holds one array, and keeps it
/// until it is the slot that has been unused for longest. The caller owns the slots' memory.
///
/// A stream cannot wait for a thread, so the caller waits in its place: `read`, `write` and `modify` block
/// until the slot's last transfer is done. The caller runs ahead of the device, which goes on computing
/// meanwhile.
///
/// An array that is not on disk needs no slot, and is passed on as it is. So callers need not know where
/// their arrays lie.
template <Backend B>
class DiskRing {
 public:
  using Stream = typename B::Stream;

  DiskRing(B& backend, const DiskArena& disk, const std::vector<HostView<std::byte>>& slots)
      : disk_(&disk), io_threads_(slots.empty() ? 1 : requests_in_flight) {
    for (const HostView<std::byte> memory : slots) slots_.push_back({memory, backend.make_event()});
  }

  [[nodiscard]] bool on_disk(View<const std::byte> array) const { return disk_->holds(array.data); }

  /// Starts to read an array that will soon be used.
  void prefetch(View<std::byte> array) {
    if (on_disk(array)) slot_for(array, /*load=*/true);
  }

  /// Calls `use(memory)` with the contents of `array`. That must queue all its work on the memory on
  /// `stream`.
  template <class Use>
  void read(View<std::byte> array, Stream& stream, Use use) {
    if (on_disk(array)) {
      use_slot(slot_for(array, /*load=*/true), stream, use);
    } else {
      use(array);
    }
  }

  /// Calls `use(memory)`, which queues work on `stream` that fills the memory. When that work is done, the
  /// memory is written to `array`.
  template <class Use>
  DiskTransfer write(View<std::byte> array, Stream& stream, Use use) {
    return use_and_write(array, /*load=*/false, stream, use);
  }

  /// Does the same as `write`, but the memory first gets the old contents of `array`.
  template <class Use>
  DiskTransfer modify(View<std::byte> array, Stream& stream, Use use) {
    return use_and_write(array, /*load=*/true, stream, use);
  }

  /// Drops any slot's copy of an array. Call this when something else changes that array on the disk.
  void forget(View<std::byte> array) {
    for (Slot& slot : slots_) {
      if (slot.array.data == array.data) slot.array = {};
    }
  }

  /// Blocks until all writes are done, and drops the copies of all arrays.
  void flush() {
    for (Slot& slot : slots_) {
      slot.transfer.wait();
      slot.array = {};
    }
  }

 private:
  /// Several requests at once keep the disk's queue filled.
  static constexpr int requests_in_flight = 4;
  static constexpr Index request_bytes = 8 * MiB;

  struct Slot {
    HostView<std::byte> memory;
    // This follows the streams' last work on the memory. It is recorded only while no transfer waits for it.
    typename B::Event streams_done;
    View<std::byte> array{};  // The array on disk of which the memory is a copy.
    DiskTransfer transfer{};  // The latest read into the memory, or write from it.
    Index last_use = 0;
  };

  /// Finds the slot that has an array. Failing that, it takes over a slot, and if `load`, starts to fill it.
  Slot& slot_for(View<std::byte> array, bool load) {
    auto slot = std::find_if(slots_.begin(), slots_.end(),
                             [&](const Slot& each) { return each.array.data == array.data; });
    if (slot == slots_.end()) {
      slot = std::min_element(slots_.begin(), slots_.end(),
                              [](const Slot& a, const Slot& b) { return a.last_use < b.last_use; });
      slot->array = array;
      if (load) start_transfer(*slot, /*writes=*/false);
    }
    slot->last_use = ++uses_;
    return *slot;
  }

  /// The host waits for the slot's transfer, and `stream` for the work that other streams have on the slot.
  template <class Use>
  static void use_slot(Slot& slot, Stream& stream, Use& use) {
    slot.transfer.wait();
    stream.wait(slot.streams_done);
    use(View<std::byte>(slot.memory.first(slot.array.size)));
    stream.record(slot.streams_done);
  }

  template <class Use>
  DiskTransfer use_and_write(View<std::byte> array, bool load, Stream& stream, Use& use) {
    if (!on_disk(array)) {
      use(array);
      return {};
    }
    Slot& slot = slot_for(array, load);
    use_slot(slot, stream, use);
    start_transfer(slot, /*writes=*/true);
    return slot.transfer;
  }

  /// The worker's thread waits until the streams are done with the slot, and then moves its contents.
  void start_transfer(Slot& slot, bool writes) {
    auto promise = std::make_shared<std::promise<void>>();
    slot.transfer = DiskTransfer(*promise);
    worker_.push([this, streams_done = &slot.streams_done, memory = slot.memory, array = slot.array, writes] {
      streams_done->synchronize();
      io_threads_.parallel_for(array.size, request_bytes, [&](Index begin, Index end) {
        if (writes) {
          disk_->write(&array[begin], &memory[begin], end - begin);
        } else {
          disk_->read(&memory[begin], &array[begin], end - begin);
        }
      });
    });
    worker_.push_notice([promise](const std::exception_ptr& failure) {
      if (failure) {
        promise->set_exception(failure);
      } else {
        promise->set_value();
      }
    });
  }

  const DiskArena* disk_;
  std::vector<Slot> slots_;
  Index uses_ = 0;
  ThreadPool io_threads_;
  // The worker runs transfers in order, so a read always sees the writes before it. It is the last member, so
  // it ends before what it uses is destroyed.
  Worker worker_;
};

}  // namespace megatrain::detail
