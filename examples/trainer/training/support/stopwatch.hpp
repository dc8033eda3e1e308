// Measures wall time.
#pragma once

#include <chrono>

namespace command {

/// Starts when it is constructed. Assign `{}` to start it again.
class Stopwatch {
 public:
  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(Clock::now() - start_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

}  // namespace command
