// What every injected fault must end in: a clear error or the right result, with no hang and nothing left
// over.
#pragma once

#include <doctest/doctest.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <iterator>
#include <optional>
#include <sstream>
#include <string>
#include <thread>

#include "megatrain/core/error.hpp"

namespace megatrain::test {

/// The message of the library's error that `f` throws, if any. Other exceptions escape.
template <class F>
std::optional<std::string> error_of(F f) {
  try {
    f();
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

/// Keeps what the library writes to standard error, and ends the program if it lives for two minutes. At its
/// end, the process must have no more threads and open files than at its start.
class FaultCase {
 public:
  FaultCase() {
    std::signal(SIGALRM, [](int /*signal*/) { std::abort(); });
    ::alarm(120);
  }

  ~FaultCase() {
    // A thread stays listed for a moment after it has been joined.
    while (entries("/proc/self/task") > threads_) std::this_thread::yield();
    ::alarm(0);
    std::cerr.rdbuf(usual_);
    CHECK(entries("/proc/self/fd") == files_);
  }

  FaultCase(const FaultCase&) = delete;
  FaultCase& operator=(const FaultCase&) = delete;

  [[nodiscard]] std::string warnings() const { return warnings_.str(); }

 private:
  static Index entries(const char* folder) {
    std::error_code ignored;
    return std::distance(std::filesystem::directory_iterator(folder, ignored), {});
  }

  Index threads_ = entries("/proc/self/task");
  Index files_ = entries("/proc/self/fd");
  std::ostringstream warnings_;
  std::streambuf* usual_ = std::cerr.rdbuf(warnings_.rdbuf());
};

}  // namespace megatrain::test
