// The list of waiting updates, from whose front every worker takes its next piece. So all workers press on
// with the tile that is needed soonest, and faster ones do more, on any machine.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <stop_token>
#include <utility>
#include <vector>

#include "megatrain/optim/update.hpp"

namespace megatrain {

/// A stretch of time that one worker spent on one update.
struct UpdateRecord {
  Tier kind = Tier::host;  ///< Of the worker: a thread, a lane through the device, or a lane from the disk.
  int worker = 0;
  Index label = 0;
  double begin = 0;  ///< Seconds, on the timeline's clock.
  double end = 0;
};

namespace detail {

struct UpdateJob {
  /// A tile on disk is cut without regard to its tensors, so that each piece is of whole blocks.
  explicit UpdateJob(Update given)
      : update(std::move(given)),
        spans(update.tile.tier == Tier::disk && !update.spans.empty()
                  ? std::vector{UpdateSpan{0, update.tile.size(), UpdateSpan::zero_gradient}}
                  : update.spans) {}

  [[nodiscard]] bool open_to(Tier worker) const {
    if (update.tile.tier == Tier::disk || worker == Tier::disk) return update.tile.tier == worker;
    return update.site != (worker == Tier::host ? UpdateSite::device : UpdateSite::host);
  }

  Update update;
  std::vector<UpdateSpan> spans;
  // The rest is guarded by the queue's mutex.
  std::size_t next_span = 0;
  Index taken_of_span = 0;
  int workers = 0;
  bool done = false;
};

struct UpdatePiece {
  std::shared_ptr<UpdateJob> job;
  std::vector<UpdateSpan> spans;
};

class UpdateQueue {
 public:
  void push(std::shared_ptr<UpdateJob> job) {
    const std::scoped_lock lock(mutex_);
    if (job->spans.empty()) return complete(*job);
    jobs_.insert(job->update.urgent ? jobs_.begin() : jobs_.end(), std::move(job));
    pushed_.notify_all();
  }

  /// Ends a job that was never pushed.
  void cancel(UpdateJob& job) {
    const std::scoped_lock lock(mutex_);
    complete(job);
  }

  /// Blocks for up to `most` elements of the first job open to `worker`. Returns false when told to stop.
  bool take(Tier worker, Index most, const std::stop_token& stop, UpdatePiece& piece) {
    std::unique_lock lock(mutex_);
    auto found = jobs_.end();
    pushed_.wait(lock, stop, [&] {
      found = std::find_if(jobs_.begin(), jobs_.end(), [&](const auto& job) { return job->open_to(worker); });
      return found != jobs_.end();
    });
    if (stop.stop_requested()) return false;
    piece.job = *found;
    cut(*piece.job, most, piece.spans);
    ++piece.job->workers;
    if (piece.job->next_span == piece.job->spans.size()) jobs_.erase(found);
    return true;
  }

  void finish(UpdateJob& job) {
    const std::scoped_lock lock(mutex_);
    if (--job.workers == 0 && job.next_span == job.spans.size()) complete(job);
  }

  /// From now on every wait throws `error`.
  void fail(const std::exception_ptr& error) {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = error;
    jobs_.clear();
    completed_.notify_all();
  }

  [[nodiscard]] bool done(const UpdateJob& job) {
    const std::scoped_lock lock(mutex_);
    return job.done && !failure_;
  }

  void wait(const UpdateJob& job) {
    std::unique_lock lock(mutex_);
    completed_.wait(lock, [&] { return job.done || failure_; });
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  static void cut(UpdateJob& job, Index most, std::vector<UpdateSpan>& spans) {
    spans.clear();
    while (job.next_span < job.spans.size()) {
      const UpdateSpan& whole = job.spans[job.next_span];
      const Index left = whole.size - job.taken_of_span;
      // Only a piece's first span is ever cut short. So where a span is cut depends on the size of the pieces
      // alone, and keeps its alignment.
      if (left > most && !spans.empty()) return;
      const UpdateSpan span = part_of(whole, job.taken_of_span, std::min(left, most));
      if (span.size > 0) spans.push_back(span);
      most -= span.size;
      job.taken_of_span += span.size;
      if (span.size < left) return;
      job.taken_of_span = 0;
      ++job.next_span;
    }
  }

  void complete(UpdateJob& job) {
    job.done = true;
    completed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable_any pushed_;
  std::condition_variable completed_;
  std::deque<std::shared_ptr<UpdateJob>> jobs_;
  std::exception_ptr failure_;
};

/// Workers' records. One that continues the worker's last is merged with it.
class UpdateLog {
 public:
  void add(const UpdateRecord& record) {
    constexpr double pause = 1e-3;
    const std::scoped_lock lock(mutex_);
    const auto last = std::find_if(records_.rbegin(), records_.rend(), [&](const UpdateRecord& r) {
      return r.kind == record.kind && r.worker == record.worker;
    });
    if (last != records_.rend() && last->label == record.label && record.begin - last->end < pause) {
      last->end = record.end;
    } else {
      records_.push_back(record);
    }
  }

  std::vector<UpdateRecord> take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(records_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<UpdateRecord> records_;
};

}  // namespace detail
}  // namespace megatrain
