// The queue of waiting updates, from whose front every worker takes its next piece.
//
// So all workers press on with the tile that is needed soonest, and faster workers do more of it. The split
// between the host's threads and the device's lanes therefore needs no tuning on any machine.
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
  Tier kind = Tier::host;  ///< Whether the worker is a host thread, a device lane or a disk lane.
  int worker = 0;          ///< Its number among the workers of that kind.
  Index label = 0;         ///< The update's label.
  double begin = 0;        ///< Both times are seconds on the timeline's clock.
  double end = 0;
};

namespace detail {

/// A submitted update, and how far the workers have got with it.
struct UpdateJob {
  explicit UpdateJob(Update submitted) : update(std::move(submitted)), spans(update.spans) {
    // A tile on disk is cut without regard to its tensors, so that each piece consists of whole disk blocks.
    if (update.tile.tier == Tier::disk && !spans.empty())
      spans = {UpdateSpan{.size = update.tile.size(), .gradient_offset = UpdateSpan::zero_gradient}};
  }

  /// Whether a worker of this kind may take pieces of the job.
  [[nodiscard]] bool is_open_to(Tier worker) const {
    if (update.tile.tier == Tier::disk) return worker == Tier::disk;
    if (worker == Tier::host) return update.site != UpdateSite::device;
    return worker == Tier::device && update.site != UpdateSite::host;
  }

  [[nodiscard]] bool is_all_taken() const { return next_span == spans.size(); }

  Update update;
  std::vector<UpdateSpan> spans;  // Pieces are cut from these.

  // The queue's mutex guards the remaining members.
  std::size_t next_span = 0;
  Index taken_of_span = 0;  // The elements of that span that workers have taken.
  int pieces_under_way = 0;
  bool done = false;
};

/// What one worker takes at once.
struct UpdatePiece {
  std::shared_ptr<UpdateJob> job;
  std::vector<UpdateSpan> spans;
};

/// Any thread may call any function.
class UpdateQueue {
 public:
  void push(std::shared_ptr<UpdateJob> job) {
    const std::scoped_lock lock(mutex_);
    if (job->spans.empty()) {
      complete(*job);
      return;
    }
    const auto place = job->update.urgent ? jobs_.begin() : jobs_.end();
    jobs_.insert(place, std::move(job));
    pushed_.notify_all();
  }

  /// Ends a job that was never pushed, and wakes those who wait for it.
  void cancel(UpdateJob& job) {
    const std::scoped_lock lock(mutex_);
    complete(job);
  }

  /// Blocks until a job is open to this kind of worker, and sets `piece` to up to `most` elements of the
  /// first such job. Returns false if the worker is told to stop instead.
  bool take(Tier worker, Index most, const std::stop_token& stop, UpdatePiece& piece) {
    std::unique_lock lock(mutex_);
    auto found = jobs_.end();
    pushed_.wait(lock, stop, [&] {
      found =
          std::find_if(jobs_.begin(), jobs_.end(), [&](const auto& job) { return job->is_open_to(worker); });
      return found != jobs_.end();
    });
    if (stop.stop_requested()) return false;
    piece.job = *found;
    cut_piece(*piece.job, most, piece.spans);
    ++piece.job->pieces_under_way;
    if (piece.job->is_all_taken()) jobs_.erase(found);
    return true;
  }

  /// A worker calls this when it has done the piece that it took.
  void finish_piece(UpdateJob& job) {
    const std::scoped_lock lock(mutex_);
    --job.pieces_under_way;
    if (job.pieces_under_way == 0 && job.is_all_taken()) complete(job);
  }

  /// Drops all waiting jobs. From now on, every wait throws the first error that was passed here.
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
  /// Takes whole spans as long as they fit. Only the first span of a piece is ever cut short. So where a span
  /// is cut depends on the size of the pieces alone, and the cuts keep its alignment.
  static void cut_piece(UpdateJob& job, Index most, std::vector<UpdateSpan>& piece) {
    piece.clear();
    Index room = most;
    while (!job.is_all_taken()) {
      const UpdateSpan& whole = job.spans[job.next_span];
      const Index left = whole.size - job.taken_of_span;
      if (left > room && !piece.empty()) return;
      const Index size = std::min(left, room);
      if (size > 0) piece.push_back(subspan(whole, job.taken_of_span, size));
      room -= size;
      job.taken_of_span += size;
      if (size < left) return;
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
  std::deque<std::shared_ptr<UpdateJob>> jobs_;  // Those that still have pieces to take.
  std::exception_ptr failure_;
};

/// Collects the workers' records. A record that continues its worker's last one is merged with that, so that
/// a timeline has one span for an update and not one for each piece.
class UpdateLog {
 public:
  void add(const UpdateRecord& record) {
    constexpr double longest_pause_seconds = 1e-3;
    const std::scoped_lock lock(mutex_);
    const auto last = std::find_if(records_.rbegin(), records_.rend(), [&](const UpdateRecord& earlier) {
      return earlier.kind == record.kind && earlier.worker == record.worker;
    });
    if (last != records_.rend() && last->label == record.label &&
        record.begin - last->end < longest_pause_seconds) {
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
