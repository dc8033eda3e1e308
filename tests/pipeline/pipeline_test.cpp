#include <cstddef>
#include <numeric>

#include "megatrain/memory/device_arena.hpp"
#include "megatrain/memory/host_arena.hpp"
#include "megatrain/pipeline/stream_pipeline.hpp"
#include "support/backend.hpp"

namespace megatrain::test {
namespace {

struct Triple {
  DeviceView<Index> in, out;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const { out[i] = 3 * in[i]; }
};

}  // namespace

TEST_CASE("a pipeline streams a buffer far larger than its rings") {
  constexpr Index chunk = 512;
  constexpr Index chunks = 60;
  for (const int depth : {1, 2, 5}) {
    const auto backend = make_test_backend();
    HostArena host(*backend, chunks * chunk * 8);
    DeviceArena device(*backend, chunk * depth * 16);
    const auto data = host.allocate<Index>("data", chunks * chunk);
    std::iota(data.begin(), data.end(), 0);
    Ring inputs(*backend, device.allocate<Index>("inputs", depth * chunk), depth);
    Ring outputs(*backend, device.allocate<Index>("outputs", depth * chunk), depth);
    StreamPipeline pipeline(*backend);
    pipeline.run(
        chunks, inputs, outputs,
        [&](auto& stream, Index i, auto in) { copy(stream, in, data.slice(i * chunk, chunk)); },
        [&](auto& stream, Index /*i*/, auto in, auto out) { stream.for_each(chunk, Triple{in, out}); },
        [&](auto& stream, Index i, auto out) { copy(stream, data.slice(i * chunk, chunk), out); });
    pipeline.drain();
    Index wrong = 0;
    for (Index i = 0; i < data.size; ++i) wrong += data[i] == 3 * i ? 0 : 1;
    CHECK(wrong == 0);
  }
}

TEST_CASE("a ring hands out its slots in turn, and refuses calls out of order") {
  const auto backend = make_test_backend();
  DeviceArena device(*backend, 512);
  const auto memory = device.allocate<std::byte>("slots", 512);
  CHECK_THROWS_AS(Ring(*backend, memory, 3), InvalidArgument);
  Ring ring(*backend, memory);
  auto stream = backend->make_stream(StreamKind::transfer);
  CHECK_THROWS_WITH(ring.commit(stream), "ring: commit without acquire");
  CHECK(ring.acquire(stream).data == memory.data);
  CHECK(ring.acquire(stream).data == memory.data + 256);
  CHECK_THROWS_WITH(ring.acquire(stream), "ring: all 2 slots are in use; release one first");
  CHECK_THROWS_WITH(ring.wait(stream), "ring: wait without commit");
  ring.commit(stream);
  CHECK_THROWS_WITH(ring.release(stream), "ring: release without wait");
  CHECK(ring.wait(stream).data == memory.data);
  ring.release(stream);
  CHECK(ring.acquire(stream).data == memory.data);
}

}  // namespace megatrain::test
