// A thread with a queue.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>

namespace megatrain::detail {

/// Runs tasks in order, and all of them before it is destroyed. After a task has thrown, later tasks are
/// skipped; notices still run and are told, so that nobody waits for ever.
class Worker {
 public:
  using Notice = std::function<void(const std::exception_ptr& failure)>;

  void push(std::function<void()> task) {
    push_notice([task = std::move(task)](const std::exception_ptr& failure) {
      if (!failure) task();
    });
  }

  void push_notice(Notice notice) {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(notice));
    pushed_.notify_one();
  }

 private:
  void serve(const std::stop_token& stop) {
    std::exception_ptr failure;
    std::unique_lock lock(mutex_);
    while (pushed_.wait(lock, stop, [this] { return !queue_.empty(); })) {
      const Notice next = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      try {
        next(failure);
      } catch (...) {
        failure = std::current_exception();
      }
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any pushed_;
  std::deque<Notice> queue_;
  std::jthread thread_{[this](const std::stop_token& stop) { serve(stop); }};
};

}  // namespace megatrain::detail
