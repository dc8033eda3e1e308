#include <doctest/doctest.h>

#include <atomic>
#include <chrono>
#include <latch>

#include "megatrain/cpu/backend.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("a CPU stream is asynchronous, and a wait holds back its stream alone") {
  CpuBackend backend({.threads = 1});
  std::latch gate(1);
  std::atomic<int> done = 0;
  auto first = backend.make_stream();
  auto second = backend.make_stream();
  auto third = backend.make_stream();
  CpuEvent event;
  first.for_each(1, [&](Index) { gate.wait(); });
  first.record(event);
  second.wait(event);
  second.for_each(1, [&](Index) { done += 1; });
  third.for_each(1, [&](Index) { done += 10; });
  third.synchronize();
  CHECK_FALSE(event.reached());
  CHECK(done == 10);
  gate.count_down();
  second.synchronize();
  CHECK(done == 11);
}

TEST_CASE("a CPU stream finishes its work, in order, before it is destroyed") {
  CpuBackend backend({.max_delay = std::chrono::microseconds(500)});
  Index in_order = 0;
  {
    auto stream = backend.make_stream();
    for (Index i = 0; i < 100; ++i)
      stream.for_each(1, [&in_order, i](Index) { in_order += in_order == i ? 1 : 0; });
  }
  CHECK(in_order == 100);
}

TEST_CASE("a kernel's error reaches all who wait for it, and later work does not run") {
  CpuBackend backend({.threads = 3});
  std::atomic<int> later = 0;
  auto failing = backend.make_stream();
  auto waiting = backend.make_stream();
  CpuEvent event;
  failing.for_each(100000,
                   [](Index i) { detail::require<DeviceError>(i != 77777, "element ", i, " is bad"); });
  failing.for_each(1, [&](Index) { ++later; });
  failing.record(event);
  waiting.wait(event);
  waiting.for_each(1, [&](Index) { ++later; });
  CHECK_THROWS_WITH_AS(waiting.synchronize(), "element 77777 is bad", DeviceError);
  CHECK_THROWS_WITH_AS(event.synchronize(), "element 77777 is bad", DeviceError);
  CHECK_THROWS_AS(failing.synchronize(), DeviceError);
  CHECK(event.reached());
  CHECK(later == 0);
}

}  // namespace
}  // namespace megatrain::test
