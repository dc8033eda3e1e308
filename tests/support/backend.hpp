// The backend under test. A test file that includes this header itself is compiled once for each backend.
#pragma once

#include <doctest/doctest.h>

#include <memory>

#include "support/test_backend.hpp"

#ifdef MEGATRAIN_TEST_CUDA
#include "support/skip.hpp"
#else
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <string>
#endif

namespace megatrain::test {

#ifdef MEGATRAIN_TEST_CUDA

inline std::unique_ptr<TestBackend> make_test_backend() { return std::make_unique<TestBackend>(); }

inline const auto skips_without_gpu = why_skip = [] { return cuda_unavailable_reason(); };

#else

/// With MEGATRAIN_TEST_DELAY_US set, streams pause at random for up to that many microseconds, in another
/// pattern for each backend.
inline std::unique_ptr<TestBackend> make_test_backend() {
  static std::atomic<std::uint64_t> made = 0;
  const char* delay = std::getenv("MEGATRAIN_TEST_DELAY_US");
  return std::make_unique<TestBackend>(
      CpuOptions{.max_delay = std::chrono::microseconds(delay != nullptr ? std::stoll(delay) : 0),
                 .delay_seed = made++});
}

#endif

}  // namespace megatrain::test
