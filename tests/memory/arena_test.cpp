#include <algorithm>
#include <cstdint>
#include <iostream>
#include <map>
#include <numeric>
#include <sstream>
#include <vector>

#include "megatrain/cpu/backend.hpp"
#include "megatrain/memory/device_arena.hpp"
#include "megatrain/memory/host_arena.hpp"
#include "support/backend.hpp"
#include "support/device.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("a host arena takes exactly the pages asked for, zeroed, and reports them by name") {
  const auto backend = make_test_backend();
  const Index odd = 17 * MiB + 4096;  // No power of two, and touched by several threads.
  HostArena arena(*backend, odd + 8 * KiB);
  const auto first = arena.allocate<float>("weights", 1000);
  const auto second = arena.allocate<char>("state", odd);
  CHECK(arena.allocate<float>("nothing", 0).empty());
  arena.allocate<char>("weights", 1);
  CHECK(first.size == 1000);
  CHECK(second.data - first.as<char>().data == 4096);
  CHECK(std::count(second.begin(), second.end(), 0) == odd);
  CHECK(arena.used_bytes() == odd + 8 * KiB);
  REQUIRE(arena.allocations().size() == 2);
  CHECK((arena.allocations()[0].name == "weights" && arena.allocations()[0].bytes == 8 * KiB));
  CHECK_THROWS_WITH_AS(arena.allocate<float>("more", 1),
                       "the host arena has 0 B left of 17.01 MiB, but 'more' needs 1 elements of 4 bytes",
                       OutOfMemory);
}

TEST_CASE("a host arena larger than the machine is refused with need and limit") {
  const auto backend = make_test_backend();
  CHECK_THROWS_WITH_AS(HostArena(*backend, 512 * KiB * GiB),
                       doctest::Contains("the host arena needs 512.0 TiB, but "), OutOfMemory);
  CHECK_THROWS_AS(HostArena(*backend, -1), InvalidArgument);
}

TEST_CASE("a device arena is zeroed and aligned, and a refusal changes nothing") {
  Device d(1024);
  const auto first = d.arena.allocate<Token>("a", 3);
  CHECK(reinterpret_cast<std::uintptr_t>(first.data) % 256 == 0);
  CHECK(d.download(first) == std::vector<Token>(3));
  CHECK_THROWS_WITH_AS(d.arena.allocate<Token>("b", 193),
                       "the device arena has 768 B left of 1.00 KiB, but 'b' needs 193 elements of 4 bytes",
                       OutOfMemory);
  CHECK_THROWS_AS(d.arena.allocate<Token>("b", Index{1} << 62), OutOfMemory);
  CHECK_THROWS_AS(d.arena.allocate<Token>("b", -1), InvalidArgument);
  CHECK(d.arena.allocate<Token>("b", 192).data == first.data + 64);
  CHECK_THROWS_AS(DeviceArena(*d.backend, 512 * KiB * GiB), OutOfMemory);
}

TEST_CASE("arenas place allocations beyond 4 GiB") {
  ArenaSizer<Space::device> sizer;
  const auto first = sizer.allocate<float>("large", 3 * GiB + 1);
  const auto second = sizer.allocate<float>("after", 1);
  CHECK(first.bytes() == 12 * GiB + 4);
  CHECK(second.data - first.data == 3 * GiB + 64);
  CHECK(sizer.used_bytes() == 12 * GiB + 512);
}

template <class B>
void check_round_trip(B& backend, HostArena<B>& host) {
  DeviceArena device(backend, 4 * KiB);
  const auto from = host.template allocate<Token>("from", 1000);
  const auto to = host.template allocate<Token>("to", 1000);
  const auto between = device.template allocate<Token>("between", 1000);
  std::iota(from.begin(), from.end(), 1);
  auto stream = backend.make_stream(StreamKind::transfer);
  copy(stream, between, from);
  copy(stream, to, between);
  stream.synchronize();
  CHECK(std::equal(from.begin(), from.end(), to.begin()));
}

TEST_CASE("host memory is pinned, and crosses to the device and back") {
  const auto backend = make_test_backend();
  HostArena host(*backend, 8 * KiB);
  check_round_trip(*backend, host);
  CHECK(host.pinned());
}

/// Pins one block, as under a low `ulimit -l`.
struct PinsOnce : CpuBackend {
  int asked = 0;
  int released = 0;

  bool pin(void* /*memory*/, Index /*bytes*/) { return ++asked == 1; }
  void unpin(void* /*memory*/) { ++released; }
};

TEST_CASE("where pinning is refused, the arena warns once and works the same") {
  PinsOnce backend;
  std::ostringstream errors;
  std::streambuf* const usual = std::cerr.rdbuf(errors.rdbuf());
  {
    HostArena host(backend, 16 * KiB);
    check_round_trip(backend, host);
    check_round_trip(backend, host);
    CHECK_FALSE(host.pinned());
  }
  std::cerr.rdbuf(usual);
  const std::string text = errors.str();
  CHECK(text.starts_with("megatrain: warning: the system refused to pin 4.00 KiB"));
  CHECK(std::count(text.begin(), text.end(), '\n') == 1);
  CHECK(backend.released == 1);
}

/// Pins up to 64 KiB in all.
struct PinsLittle : CpuBackend {
  std::map<const void*, Index> pinned;

  bool pin(void* memory, Index bytes) {
    Index total = bytes;
    for (const auto& block : pinned) total += block.second;
    return total <= 64 * KiB && pinned.emplace(memory, bytes).second;
  }
  void unpin(void* memory) { CHECK(pinned.erase(memory) == 1); }
};

TEST_CASE("after a refusal, smaller buffers are still pinned, and rings before all others") {
  PinsLittle backend;
  std::ostringstream errors;
  std::streambuf* const usual = std::cerr.rdbuf(errors.rdbuf());
  {
    HostArena first(backend, MiB);
    HostArena second(backend, MiB);
    const auto add = [](auto& arena, const char* name, Index kib) {
      return std::pair<const void* const, Index>(arena.template allocate<std::byte>(name, kib * KiB).data,
                                                 kib * KiB);
    };
    add(first, "weights", 68);
    const auto early = add(first, "weights", 32);
    const auto late = add(first, "saved activations", 32);
    CHECK((backend.pinned == std::map{early, late}));
    const auto ring = add(second, "gradient transfers", 16);
    CHECK((backend.pinned == std::map{early, ring}));
    CHECK(second.pinned());
    add(second, "disk ring", 52);  // It cannot fit, and so displaces nothing.
    CHECK((backend.pinned == std::map{early, ring}));
  }
  std::cerr.rdbuf(usual);
  CHECK(backend.pinned.empty());
}

}  // namespace
}  // namespace megatrain::test
