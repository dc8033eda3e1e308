// The CPU backend, with device memory that only its streams can reach. So host code that reads or writes such
// memory directly crashes without a GPU too.
//
// It marks the memory with a protection key. A new thread inherits its creator's rights, so the key is open
// just while the backend starts its threads.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <memory>

#include "megatrain/cpu/backend.hpp"

namespace megatrain::test {

class GuardedBackend : public CpuBackend {
 public:
  explicit GuardedBackend(CpuOptions options = {}) : GuardedBackend(options, OpenKey{}) {}

  /// False if the processor or the system has no protection keys. It is then the plain CPU backend.
  static bool guards() { return key() >= 0; }

  Stream make_stream(StreamKind kind = StreamKind::compute) {
    const OpenKey open;
    return CpuBackend::make_stream(kind);
  }

  void* allocate(Index bytes) {
    void* block = CpuBackend::allocate(bytes);
    mark(block, bytes, key());
    return block;
  }

  void deallocate(void* block, Index bytes) noexcept {
    mark(block, bytes, 0);
    CpuBackend::deallocate(block, bytes);
  }

 private:
  struct OpenKey {
    OpenKey() { set_rights(0); }
    ~OpenKey() { set_rights(PKEY_DISABLE_ACCESS); }
    OpenKey(const OpenKey&) = delete;
    OpenKey& operator=(const OpenKey&) = delete;
  };

  GuardedBackend(CpuOptions options, const OpenKey& /*open*/) : CpuBackend(options) {}

  static int key() {
    static const int number = pkey_alloc(0, PKEY_DISABLE_ACCESS);
    return number;
  }

  static void set_rights(unsigned rights) {
    if (guards()) pkey_set(key(), rights);
  }

  /// Only whole pages: the block shares its first and last with the heap.
  static void mark(void* block, Index bytes, int with) {
    const auto page = static_cast<std::size_t>(getpagesize());
    auto size = static_cast<std::size_t>(bytes);
    if (guards() && std::align(page, page, block, size) != nullptr)
      pkey_mprotect(block, size / page * page, PROT_READ | PROT_WRITE, with);
  }
};

static_assert(Backend<GuardedBackend>);

}  // namespace megatrain::test
