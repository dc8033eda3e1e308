// A thread that calls a function at regular intervals.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>

namespace megatrain::detail {

/// Pauses for `seconds` before each call of `tick`, which must not throw. It never catches up on ticks, so a
/// process that was suspended for an hour sees one tick go by. Its destructor cuts a pause short.
class Ticker {
 public:
  Ticker(double seconds, std::function<void()> tick)
      : thread_([seconds, tick = std::move(tick)](const std::stop_token& stop) {
          const auto is_stopped = [&] { return stop.stop_requested(); };
          std::mutex mutex;
          std::condition_variable_any stopped;
          std::unique_lock lock(mutex);
          while (!stopped.wait_for(lock, stop, std::chrono::duration<double>(seconds), is_stopped)) tick();
        }) {}

 private:
  std::jthread thread_;
};

}  // namespace megatrain::detail
