// Streams and events without a GPU. A stream is a thread with a queue, so it is as asynchronous as CUDA's: a
// missing wait is a data race that ThreadSanitizer can see.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <future>
#include <memory>
#include <numeric>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "megatrain/core/backend.hpp"
#include "megatrain/core/clock.hpp"
#include "megatrain/core/graph.hpp"
#include "megatrain/core/grouped_gemm.hpp"
#include "megatrain/core/random.hpp"
#include "megatrain/core/thread_pool.hpp"
#include "megatrain/core/worker.hpp"
#include "megatrain/cpu/gemm.hpp"

namespace megatrain {

class CpuEvent {
 public:
  void synchronize() const {
    if (time_.valid()) time_.get();
  }
  [[nodiscard]] bool reached() const {
    return !time_.valid() || time_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  [[nodiscard]] double seconds_since(const CpuEvent& earlier) const {
    return time_.get() - earlier.time_.get();
  }

 private:
  friend class CpuStream;
  std::shared_future<double> time_;
};

static_assert(detail::BackendEvent<CpuEvent>);

namespace detail {

/// On the host one thread has a whole row to itself.
struct SoloTeam {
  MEGATRAIN_HOST_DEVICE static constexpr Index rank() { return 0; }
  MEGATRAIN_HOST_DEVICE static constexpr Index size() { return 1; }
  template <class T>
  MEGATRAIN_HOST_DEVICE static T sum(T value) {
    return value;
  }
  MEGATRAIN_HOST_DEVICE static float max(float value) { return value; }
};

}  // namespace detail

class CpuStream {
 public:
  /// A graph is a list of tasks, which the launches that are queued share.
  using Graph = std::shared_ptr<std::vector<std::function<void()>>>;

  /// Made by `CpuBackend::make_stream`.
  CpuStream(ThreadPool& pool, std::chrono::microseconds max_delay, Random random)
      : pool_(&pool), max_delay_(max_delay), random_(random) {}

  void copy_bytes(void* to, const void* from, Index bytes) {
    push([=] { std::memcpy(to, from, static_cast<std::size_t>(bytes)); });
  }

  void zero_bytes(void* to, Index bytes) {
    push([=] { std::memset(to, 0, static_cast<std::size_t>(bytes)); });
  }

  template <class F>
  void for_each(Index n, F f) {
    push_loop(n, 4096, [f](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) f(i);
    });
  }

  template <class F>
  void for_each_row(Index rows, Index cols, F f) {
    push_loop(rows, 1 + 16384 / (cols + 1), [f](Index begin, Index end) {
      detail::SoloTeam team;
      for (Index row = begin; row < end; ++row) f(team, row);
    });
  }

  void gemm(const Gemm& gemm) {
    detail::check_gemm(gemm);
    push([gemm, pool = pool_] { detail::host_gemm(*pool, gemm); });
  }

  /// The stream's own thread reads the offsets, so the caller does not wait.
  void grouped_gemm(const GroupedGemm& gemm) {
    detail::check_gemm(gemm);
    push([gemm, pool = pool_] {
      detail::for_each_group(gemm, gemm.groups.offsets(),
                             [&](const Gemm& one) { detail::host_gemm(*pool, one, gemm.scale); });
    });
  }

  void fp8_gemm(const detail::Fp8Gemm& gemm) {
    detail::check_gemm(gemm);
    push([gemm, pool = pool_] { detail::host_gemm(*pool, gemm); });
  }

  void sort(DeviceView<const Token> keys, DeviceView<Token> sorted, DeviceView<Token> order) {
    push([=] {
      std::iota(order.data, order.data + order.size, 0);
      std::sort(order.data, order.data + order.size,
                [&](Token a, Token b) { return std::pair(keys[a], a) < std::pair(keys[b], b); });
      for (Index i = 0; i < order.size; ++i) sorted[i] = keys[order[i]];
    });
  }

  /// Runs `task` in its turn, on the stream's thread. If it throws, the stream fails.
  void call(std::function<void()> task) { push(std::move(task)); }

  /// The caller's thread calls `observer` after each kernel or copy that it has queued.
  void observe_launches(std::function<void()> observer) { observer_ = std::move(observer); }

  /// core/graph.hpp describes this function and the next two.
  std::optional<Graph> record_graph(const std::function<void()>& queue_work) {
    recording_ = std::make_shared<Graph::element_type>();
    try {
      queue_work();
    } catch (...) {
      recording_.reset();
      throw;
    }
    return std::exchange(recording_, nullptr);
  }

  void launch(const Graph& graph) {
    push([graph] {
      for (const std::function<void()>& task : *graph) task();
    });
  }

  [[nodiscard]] Index event_calls() const { return event_calls_; }

  void record(CpuEvent& event) {
    count_event_call();
    auto promise = std::make_shared<std::promise<double>>();
    event.time_ = promise->get_future();
    worker_->push_notice([promise](const std::exception_ptr& failure) {
      if (failure) {
        promise->set_exception(failure);
      } else {
        promise->set_value(detail::now());
      }
    });
  }

  /// If the work before the event failed, this stream fails with the same error.
  void wait(const CpuEvent& event) {
    count_event_call();
    worker_->push([event] { event.synchronize(); });
  }

  void synchronize() {
    CpuEvent end;
    record(end);
    end.synchronize();
  }

  static void label(const char* /*name*/, Index /*number*/) {}

 private:
  void count_event_call() {
    detail::require(!recording_, "a graph cannot have events");
    ++event_calls_;
  }

  void push(std::function<void()> task) {
    if (recording_) {
      recording_->push_back(std::move(task));
      return;
    }
    // Most tasks start at once, so that the streams drift far apart in both directions.
    if (max_delay_.count() > 0 && random_.below(draws_++, 4) == 0) {
      const std::chrono::microseconds delay(random_.below(draws_++, max_delay_.count()));
      worker_->push([delay] { std::this_thread::sleep_for(delay); });
    }
    worker_->push(std::move(task));
    if (observer_) observer_();
  }

  void push_loop(Index size, Index grain, ThreadPool::Body body) {
    push([size, grain, body = std::move(body), pool = pool_] { pool->parallel_for(size, grain, body); });
  }

  ThreadPool* pool_;
  std::chrono::microseconds max_delay_;
  Random random_;
  Index draws_ = 0;
  std::function<void()> observer_;
  Graph recording_;  // It is null unless a graph is being recorded.
  Index event_calls_ = 0;
  std::unique_ptr<detail::Worker> worker_ = std::make_unique<detail::Worker>();
};

static_assert(detail::BackendStream<CpuStream, CpuEvent> && detail::RecordsGraphs<CpuStream>);

}  // namespace megatrain
