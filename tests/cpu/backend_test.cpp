#include <doctest/doctest.h>
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "megatrain/cpu/backend.hpp"
#include "megatrain/layers/gradient_check.hpp"
#include "megatrain/layers/llama_block.hpp"
#include "support/guarded_backend.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("the stand-in device keeps to its size") {
  CpuBackend backend({.device_bytes = MiB});
  void* block = backend.allocate(768 * KiB);
  CHECK(reinterpret_cast<std::uintptr_t>(block) % 256 == 0);
  CHECK(backend.memory().used == 768 * KiB);
  CHECK_THROWS_WITH_AS(backend.allocate(512 * KiB),
                       "the CPU backend cannot allocate 512.0 KiB: 256.0 KiB are free", OutOfMemory);
  backend.deallocate(block, 768 * KiB);
  CHECK(backend.memory().free == MiB);
}

TEST_CASE("a stand-in device without a size names what limits the host's memory") {
  CpuBackend backend;
  CHECK_THROWS_WITH_AS(backend.allocate(Index{1} << 60), doctest::Contains(host_memory().limited_by.c_str()),
                       OutOfMemory);
}

TEST_CASE("in tests, only streams reach the stand-in device's memory" *
          doctest::skip(!GuardedBackend::guards())) {
  GuardedBackend backend;
  const int zeros = ::open("/dev/zero", O_RDONLY);
  auto* block = static_cast<std::byte*>(backend.allocate(MiB));
  // The system refuses a call where the thread's own access would crash.
  const auto reaches = [&] { return ::read(zeros, block + MiB / 2, 1) == 1; };
  CHECK_FALSE(reaches());
  std::atomic<Index> reached = 0;
  auto stream = backend.make_stream();
  stream.for_each(1, [&](Index /*i*/) { reached += reaches() ? 1 : 0; });
  stream.synchronize();
  CHECK(reached == 1);
  CHECK_FALSE(reaches());
  backend.deallocate(block, MiB);
  ::close(zeros);
}

TEST_CASE("the thread count changes no bit of a block's results") {
  // Large enough that products, element-wise kernels and row kernels are all shared out.
  const LlamaBlock block{.width = 140, .attention = {4, 2, 34}, .mlp_width = 150, .qkv_bias = true};
  const auto positions = detail::positions_of({.sequences = 1, .length = 270});
  const auto results = [&](int threads) {
    CpuBackend backend({.threads = threads});
    detail::LayerRunner<CpuBackend, LlamaBlock, float> runner(backend, block, 140, 270, positions);
    const auto output = runner.forward(detail::lively_values(runner.layout(), Index{270} * 140, Random(1)));
    const auto grads = runner.backward(output);
    return std::vector{output, grads.input, grads.tile};
  };
  const auto alone = results(1);
  CHECK(results(2) == alone);
  CHECK(results(5) == alone);
}

}  // namespace
}  // namespace megatrain::test
