#include <doctest/doctest.h>

#include <atomic>
#include <latch>
#include <thread>
#include <vector>

#include "megatrain/core/error.hpp"
#include "megatrain/core/thread_pool.hpp"
#include "megatrain/core/view.hpp"

namespace megatrain::test {
namespace {

TEST_CASE("a parallel loop visits each index once, in ranges that the thread count does not change") {
  for (const int threads : {1, 2, 7}) {
    ThreadPool pool(threads);
    for (const Index size : {0, 1, 64, 1001}) {
      std::vector<Index> begins(static_cast<std::size_t>(size));
      pool.parallel_for(size, 64, [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) view_of(begins)[i] += begin + 1;
      });
      std::vector<Index> expected(begins.size());
      for (Index i = 0; i < size; ++i) view_of(expected)[i] = i / 64 * 64 + 1;
      CHECK(begins == expected);
    }
  }
}

TEST_CASE("a parallel loop counts beyond 2^32") {
  std::atomic<Index> total = 0;
  ThreadPool(2).parallel_for(5 * GiB + 3, GiB, [&](Index begin, Index end) { total += end - begin; });
  CHECK(total == 5 * GiB + 3);
}

TEST_CASE("an error on another thread of the pool reaches the caller, and the pool goes on") {
  ThreadPool pool(2);
  std::latch both(2);
  const auto caller = std::this_thread::get_id();
  const auto fail_elsewhere = [&](Index /*begin*/, Index /*end*/) {
    both.arrive_and_wait();
    if (std::this_thread::get_id() != caller) throw IoError("the disk is full");
  };
  CHECK_THROWS_WITH_AS(pool.parallel_for(2, 1, fail_elsewhere), "the disk is full", IoError);
  std::atomic<Index> total = 0;
  pool.parallel_for(100, 1, [&](Index begin, Index /*end*/) { total += begin; });
  CHECK(total == 4950);
}

TEST_CASE("loops may be nested, and started from several threads") {
  ThreadPool pool(3);
  std::atomic<Index> total = 0;
  const auto nested = [&] {
    for (int i = 0; i < 50; ++i) {
      pool.parallel_for(8, 1, [&](Index, Index) { pool.parallel_for(8, 1, [&](Index, Index) { ++total; }); });
    }
  };
  std::thread other(nested);
  nested();
  other.join();
  CHECK(total == 2 * 50 * 64);
}

}  // namespace
}  // namespace megatrain::test
