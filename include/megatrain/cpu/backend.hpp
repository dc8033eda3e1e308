// The CPU backend: host memory stands in for the device's, and threads for its streams.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <new>
#include <string>

#include "megatrain/core/backend.hpp"
#include "megatrain/core/system.hpp"
#include "megatrain/cpu/stream.hpp"

namespace megatrain {

struct CpuOptions {
  int threads = 0;         ///< For kernels. 0 means all that are available; the number changes no result.
  Index device_bytes = 0;  ///< The size of the stand-in device. 0 means as much as the host has.
  /// For finding races: streams pause at random for up to this long before their tasks.
  std::chrono::microseconds max_delay{0};
  std::uint64_t delay_seed = 0;
};

class CpuBackend {
 public:
  using Stream = CpuStream;
  using Event = CpuEvent;

  explicit CpuBackend(CpuOptions options = {}) : options_(options), pool_(options.threads) {}

  Stream make_stream(StreamKind /*kind*/ = StreamKind::compute) {
    return {pool_, options_.max_delay, Random(options_.delay_seed).fork(streams_++)};
  }

  static Event make_event() { return {}; }

  void* allocate(Index bytes) {
    const Index free = memory().free;
    if (bytes > free) {
      const std::string limit =
          options_.device_bytes > 0 ? "" : ", and " + host_memory().limited_by + " allows no more";
      throw OutOfMemory(detail::concat("the CPU backend cannot allocate ", format_bytes(bytes), ": ",
                                       format_bytes(free), " are free", limit));
    }
    void* block = ::operator new(static_cast<std::size_t>(bytes), alignment, std::nothrow);
    detail::require<OutOfMemory>(block != nullptr, "the CPU backend cannot allocate ", format_bytes(bytes),
                                 ": ",
                                 "the system refuses it although there is RAM, so check `ulimit -v`, `ulimit "
                                 "-d` and vm.overcommit_memory");
    used_ += bytes;
    return std::memset(block, 0, static_cast<std::size_t>(bytes));
  }

  void deallocate(void* block, Index bytes) noexcept {
    ::operator delete(block, alignment);
    used_ -= bytes;
  }

  static bool pin(void* /*memory*/, Index /*bytes*/) { return true; }
  static void unpin(void* /*memory*/) noexcept {}

  [[nodiscard]] DeviceMemory memory() const {
    const Index used = used_;
    return {.free = options_.device_bytes > 0 ? options_.device_bytes - used : host_memory().available,
            .used = used};
  }

  [[nodiscard]] static DeviceInfo info() { return {.name = "CPU"}; }

 private:
  static constexpr std::align_val_t alignment{256};

  CpuOptions options_;
  ThreadPool pool_;
  std::atomic<Index> streams_ = 0;
  std::atomic<Index> used_ = 0;
};

static_assert(Backend<CpuBackend>);

}  // namespace megatrain
