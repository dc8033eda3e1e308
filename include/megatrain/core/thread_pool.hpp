// Parallel loops on the host.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

#include "megatrain/core/system.hpp"
#include "megatrain/core/types.hpp"

namespace megatrain {

class ThreadPool {
 public:
  using Body = std::function<void(Index begin, Index end)>;

  /// `threads` counts the caller of a loop too. 0 means `available_threads()`.
  explicit ThreadPool(int threads = 0) {
    if (threads <= 0) threads = available_threads();
    for (int i = 1; i < threads; ++i)
      helpers_.emplace_back([this, stop = stopper_.source.get_token()] { serve(stop); });
  }

  /// Calls `body` on consecutive ranges of `grain` indices below `size`, and returns when all are done. The
  /// ranges do not depend on the number of threads. The first exception stops the loop and is thrown here.
  /// Any thread may call it; while the pool is busy, the caller runs its loop alone.
  void parallel_for(Index size, Index grain, const Body& body) {
    Loop loop{.body = body, .size = size, .grain = grain};
    const bool shared = size > grain && offer(loop);
    work_on(loop);
    if (shared) {
      std::unique_lock lock(mutex_);
      open_ = nullptr;
      left_.wait(lock, [&] { return loop.helpers == 0; });
    }
    if (loop.error) std::rethrow_exception(loop.error);
  }

 private:
  struct Loop {
    const Body& body;
    Index size;
    Index grain;
    std::atomic<Index> next = 0;
    int helpers = 0;  // This and `error` are guarded by the pool's mutex.
    std::exception_ptr error{};
  };

  /// Stops all helpers at once, also if the constructor fails. One by one, each would wake all the others.
  struct Stopper {
    std::stop_source source;
    ~Stopper() { source.request_stop(); }
  };

  bool offer(Loop& loop) {
    const std::scoped_lock lock(mutex_);
    if (open_ != nullptr || helpers_.empty()) return false;
    open_ = &loop;
    offered_.notify_all();
    return true;
  }

  void work_on(Loop& loop) {
    try {
      for (Index at = loop.next.fetch_add(loop.grain); at < loop.size; at = loop.next.fetch_add(loop.grain)) {
        loop.body(at, std::min(at + loop.grain, loop.size));
      }
    } catch (...) {
      loop.next = loop.size;
      const std::scoped_lock lock(mutex_);
      if (!loop.error) loop.error = std::current_exception();
    }
  }

  void serve(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (offered_.wait(lock, stop, [this] { return open_ != nullptr && open_->next < open_->size; })) {
      Loop& loop = *open_;
      ++loop.helpers;
      lock.unlock();
      work_on(loop);
      lock.lock();
      if (--loop.helpers == 0) left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any offered_;
  std::condition_variable left_;
  Loop* open_ = nullptr;
  std::vector<std::jthread> helpers_;  // They end before what they use.
  Stopper stopper_;
};

}  // namespace megatrain
