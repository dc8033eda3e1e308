// Measures what each stream of a pipeline did, and when.
#pragma once

#include <algorithm>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/core/clock.hpp"
#include "megatrain/pipeline/launch_meter.hpp"
#include "megatrain/pipeline/stream_pipeline.hpp"

namespace megatrain {

/// How the compute stream spent its time, in seconds: at work, or waiting for one of five things.
struct TimeSplit {
  double compute = 0;
  double upload_wait = 0;
  double optimizer_wait = 0;
  double download_wait = 0;
  double disk_wait = 0;
  /// The stream had run all that the host had queued. This is estimated from a sample of the launches, so it
  /// is rough for a single short step.
  double launch_wait = 0;

  TimeSplit& operator+=(const TimeSplit& more) {
    compute += more.compute;
    upload_wait += more.upload_wait;
    optimizer_wait += more.optimizer_wait;
    download_wait += more.download_wait;
    disk_wait += more.disk_wait;
    launch_wait += more.launch_wait;
    return *this;
  }

  [[nodiscard]] double waiting() const {
    return upload_wait + optimizer_wait + download_wait + disk_wait + launch_wait;
  }
};

/// One activity of one stream or worker, which is its `lane`. Times are seconds on one steady clock, from an
/// arbitrary start.
struct TimelineSpan {
  std::string lane;
  std::string name;
  double begin = 0;
  double end = 0;
};

namespace detail {

/// The pipeline as the engine uses it, with an account of all the compute stream's time.
///
/// A `mark_` function waits for nothing. It records an event on the compute stream, and says what the time
/// from there to the next mark is spent on. So the engine calls `mark_upload_wait` just before it makes that
/// stream wait for an upload, and `mark_work` just before it queues kernels. The events are read once the
/// device has passed them. With `trace`, these stretches and the copies of the other two streams are also
/// kept as spans.
///
/// A stretch of work has gaps wherever the host was late with a launch. A `LaunchMeter` estimates those, and
/// the split has them apart from the computing.
template <Backend B>
class TimedPipeline : public StreamPipeline<B> {
 public:
  using Stream = typename B::Stream;

  TimedPipeline(B& backend, bool trace)
      : StreamPipeline<B>(backend),
        backend_(&backend),
        trace_(trace),
        anchor_(backend.make_event()),
        launches_(backend, this->compute) {
    set_anchor();
  }

  /// `name` must be a literal. `tile` is -1 for work that belongs to no tile.
  void mark_work(const char* name, Index tile) { mark_compute({name, tile, &TimeSplit::compute}); }
  void mark_upload_wait() { mark_compute({"wait for upload", no_tile, &TimeSplit::upload_wait}); }
  void mark_download_wait() { mark_compute({"wait for download", no_tile, &TimeSplit::download_wait}); }
  void mark_optimizer_wait() { mark_compute({"wait for optimizer", no_tile, &TimeSplit::optimizer_wait}); }
  void mark_disk_wait() { mark_compute({"wait for disk", no_tile, &TimeSplit::disk_wait}); }
  void mark_idle() { mark_compute({}); }

  /// Queues a copy on the upload stream, which a trace shows under this name.
  template <class To, class From>
  void queue_upload(const char* name, Index tile, To to, From from) {
    queue_copy(upload_lane_, this->upload, {name, tile}, to, from);
  }

  /// Queues a copy on the download stream, which a trace shows under this name.
  template <class To, class From>
  void queue_download(const char* name, Index tile, To to, From from) {
    queue_copy(download_lane_, this->download, {name, tile}, to, from);
  }

  /// Reads the events that the device has passed, so that they can be used again. This does not block.
  void read_passed_events() {
    for (Lane* lane : {&upload_lane_, &compute_lane_, &download_lane_}) {
      while (!lane->marks.empty() && lane->marks.front().event.reached()) read_oldest_mark(*lane);
    }
    launches_.read_passed_events();
  }

  /// Returns how the time since the last call was spent. The streams should be idle.
  TimeSplit take_split() {
    read_passed_events();
    take_launch_wait();
    set_anchor();  // CUDA gives the time between two events in fp32, so the anchor must stay recent.
    return std::exchange(split_, {});
  }

  /// Returns the spans that have been read since the last call.
  std::vector<TimelineSpan> take_spans() { return std::exchange(spans_, {}); }

 private:
  static constexpr Index no_tile = -1;

  using Account = double TimeSplit::*;

  struct Activity {
    const char* name = nullptr;  // A stream whose activity has no name is idle.
    Index tile = no_tile;
    Account account = nullptr;  // The member of the split that gets the time, if any.
  };

  /// The start of an activity, which is also the end of the one before.
  struct Mark {
    typename B::Event event;
    Activity activity;
  };

  /// The timeline of one stream.
  struct Lane {
    const char* name;
    std::deque<Mark> marks{};  // Those that have not been read yet.
    Activity current{};        // The activity of the last mark that was read.
    double since = 0;          // The time of that mark.
  };

  /// Ties the device's events to the host's clock, by waiting for one of them.
  void set_anchor() {
    this->upload.record(anchor_);
    anchor_.synchronize();
    // The host wakes late, by more or less each time, and what has been read must stay in the past.
    anchor_time_ = std::max({now(), upload_lane_.since, compute_lane_.since, download_lane_.since});
  }

  /// Moves the estimated gaps between kernels from the computing to their own account.
  void take_launch_wait() {
    const std::vector<LaunchGap> gaps = launches_.take_gaps();
    if (trace_) {
      for (const LaunchGap& gap : gaps)
        spans_.push_back({"sampled launches", "wait for launch", gap.begin, gap.end});
    }
    // In a short step, a few long gaps in the sample could stand for more than all the work, which did run.
    constexpr double largest_share = 0.95;
    split_.launch_wait = std::min(estimate_all_gaps(gaps), largest_share * split_.compute);
    split_.compute -= split_.launch_wait;
  }

  void mark_compute(Activity activity) {
    mark(compute_lane_, this->compute, activity);
    launches_.expect_work(activity.account == &TimeSplit::compute);
  }

  void mark(Lane& lane, Stream& stream, Activity activity) {
    if (spare_events_.empty()) spare_events_.push_back(backend_->make_event());
    lane.marks.push_back({std::move(spare_events_.back()), activity});
    spare_events_.pop_back();
    stream.record(lane.marks.back().event);
    stream.label(activity.name != nullptr ? activity.name : "idle", activity.tile);
  }

  template <class To, class From>
  void queue_copy(Lane& lane, Stream& stream, Activity activity, To to, From from) {
    if (trace_) mark(lane, stream, activity);
    copy(stream, to, from);
    if (trace_) mark(lane, stream, {});
  }

  void read_oldest_mark(Lane& lane) {
    Mark& oldest = lane.marks.front();
    const double time = greater(anchor_time_ + oldest.event.seconds_since(anchor_), lane.since);
    end_activity(lane, time);
    lane.current = oldest.activity;
    lane.since = time;
    spare_events_.push_back(std::move(oldest.event));
    lane.marks.pop_front();
  }

  void end_activity(const Lane& lane, double time) {
    // Two events in a row are a few microseconds apart, so a wait that is shorter than this was none.
    constexpr double shortest_wait_seconds = 2e-5;
    const Activity& activity = lane.current;
    const double seconds = time - lane.since;
    if (activity.account != nullptr) split_.*activity.account += seconds;
    if (!trace_ || activity.name == nullptr) return;
    if (activity.tile != no_tile) {
      spans_.push_back({lane.name, concat(activity.name, " ", activity.tile), lane.since, time});
    } else if (seconds > shortest_wait_seconds) {
      spans_.push_back({lane.name, activity.name, lane.since, time});
    }
  }

  B* backend_;
  bool trace_;
  typename B::Event anchor_;
  double anchor_time_ = 0;  // The time of `anchor_` on the host's clock.
  LaunchMeter<B> launches_;
  Lane upload_lane_{"upload"};
  Lane compute_lane_{"compute"};
  Lane download_lane_{"download"};
  std::vector<typename B::Event> spare_events_;
  TimeSplit split_;
  std::vector<TimelineSpan> spans_;
};

}  // namespace detail
}  // namespace megatrain
