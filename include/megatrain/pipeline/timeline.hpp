// What each stream of a pipeline did, and when.
#pragma once

#include <algorithm>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/core/clock.hpp"
#include "megatrain/pipeline/stream_pipeline.hpp"

namespace megatrain {

/// Seconds of the compute stream.
struct TimeSplit {
  double compute = 0;
  double upload_wait = 0;
  double optimizer_wait = 0;
  double download_wait = 0;
  double disk_wait = 0;
};

/// Times are seconds on one steady clock, from an arbitrary start.
struct TimelineSpan {
  std::string lane;
  std::string name;
  double begin = 0;
  double end = 0;
};

namespace detail {

/// The pipeline as the engine uses it: every stretch of the compute stream is accounted for, by events that
/// are read once they have passed. With `trace`, the stretches and the copies are kept as spans too.
template <Backend B>
class TimedPipeline : public StreamPipeline<B> {
 public:
  using Stream = typename B::Stream;

  TimedPipeline(B& backend, bool trace)
      : StreamPipeline<B>(backend), backend_(&backend), trace_(trace), anchor_(backend.make_event()) {
    set_anchor();
  }

  // Each of these says what the compute stream does from here on. `number` is a tile's.
  void mark_work(const char* name, Index number) {
    mark(compute_, this->compute, {name, number, &TimeSplit::compute});
  }
  void mark_upload_wait() { mark(compute_, this->compute, {"wait for upload", -1, &TimeSplit::upload_wait}); }
  void mark_download_wait() {
    mark(compute_, this->compute, {"wait for download", -1, &TimeSplit::download_wait});
  }
  void mark_optimizer_wait() {
    mark(compute_, this->compute, {"wait for optimizer", -1, &TimeSplit::optimizer_wait});
  }
  void mark_disk_wait() { mark(compute_, this->compute, {"wait for disk", -1, &TimeSplit::disk_wait}); }
  void mark_idle() { mark(compute_, this->compute, {}); }

  template <class To, class From>
  void queue_upload(const char* name, Index number, To to, From from) {
    transfer(upload_, this->upload, {name, number}, to, from);
  }

  template <class To, class From>
  void queue_download(const char* name, Index number, To to, From from) {
    transfer(download_, this->download, {name, number}, to, from);
  }

  /// Reads the events that have passed. Call it when the host has time to spare.
  void collect() {
    for (Lane* lane : {&upload_, &compute_, &download_}) {
      for (; !lane->marks.empty() && lane->marks.front().event.reached(); lane->marks.pop_front())
        read(*lane);
    }
  }

  /// The time since the last call. Call it after `drain`.
  TimeSplit take_split() {
    collect();
    set_anchor();  // Differences of events are in fp32, so keep them short.
    return std::exchange(split_, {});
  }

  std::vector<TimelineSpan> take_spans() { return std::exchange(spans_, {}); }

 private:
  using Account = double TimeSplit::*;

  struct Activity {
    const char* name = nullptr;  // None means idle.
    Index number = -1;
    Account account = nullptr;
  };

  struct Mark {
    typename B::Event event;
    Activity activity;
  };

  struct Lane {
    const char* name;
    std::deque<Mark> marks{};
    Activity current{};
    double since = 0;
  };

  void set_anchor() {
    this->upload.record(anchor_);
    anchor_.synchronize();
    // The host wakes late, by more or less each time, and what has been read must stay in the past.
    anchor_time_ = std::max({now(), upload_.since, compute_.since, download_.since});
  }

  void mark(Lane& lane, Stream& stream, Activity activity) {
    if (spare_.empty()) spare_.push_back(backend_->make_event());
    lane.marks.push_back({std::move(spare_.back()), activity});
    spare_.pop_back();
    stream.record(lane.marks.back().event);
    stream.label(activity.name != nullptr ? activity.name : "idle", activity.number);
  }

  template <class To, class From>
  void transfer(Lane& lane, Stream& stream, Activity activity, To to, From from) {
    if (trace_) mark(lane, stream, activity);
    copy(stream, to, from);
    if (trace_) mark(lane, stream, {});
  }

  void read(Lane& lane) {
    constexpr double shortest_wait = 2e-5;  // Two events in a row are a few microseconds apart.
    Mark& next = lane.marks.front();
    const double time = greater(anchor_time_ + next.event.seconds_since(anchor_), lane.since);
    const Activity& ended = lane.current;
    const double seconds = time - lane.since;
    if (ended.account != nullptr) split_.*ended.account += seconds;
    if (trace_ && ended.name != nullptr && (ended.number >= 0 || seconds > shortest_wait)) {
      spans_.push_back({lane.name, ended.number < 0 ? ended.name : concat(ended.name, " ", ended.number),
                        lane.since, time});
    }
    lane.current = next.activity;
    lane.since = time;
    spare_.push_back(std::move(next.event));
  }

  B* backend_;
  bool trace_;
  typename B::Event anchor_;
  double anchor_time_ = 0;
  Lane upload_{"upload"}, compute_{"compute"}, download_{"download"};
  std::vector<typename B::Event> spare_;
  TimeSplit split_;
  std::vector<TimelineSpan> spans_;
};

}  // namespace detail
}  // namespace megatrain
