// Estimates how long a stream has stood idle because the host had not yet queued its next kernel.
//
// An event between every two kernels would show each such gap, but would slow down the very launches that it
// measures. So only a random one of every 32 launches is followed by an event, and the gap behind it counts
// 32 times:
//
//   host     | launch k | event | launch k + 1    |
//   device              | kernel k    |    gap    | kernel k + 1 |
//                                     ^ reached   ^ next_queued
//
// The gap lasts from when the device reaches the event until the host has queued the next launch. If the host
// was first, there is none. The microsecond or two between kernels that were queued in time is no gap.
//
// On an H200, with kernels of known length, the estimate was within 2.5 microseconds a launch of the truth.
// It errs low where all gaps are that short, because the device needs about as long to pass the event.
#pragma once

#include <algorithm>
#include <deque>
#include <utility>
#include <vector>

#include "megatrain/core/backend.hpp"
#include "megatrain/core/clock.hpp"
#include "megatrain/core/random.hpp"

namespace megatrain::detail {

/// The times around one sampled event, in seconds.
struct LaunchSample {
  double queued = 0;       ///< The host queued the event then, by its own clock.
  double next_queued = 0;  ///< The host had queued whatever follows the event then, by its own clock.
  double reached = 0;      ///< The device reached the event so long after the first anchor, by its clock.
};

/// Two events that an idle stream reached as soon as they were queued. They tie the device's clock to the
/// host's. It takes two, because the clocks drift apart by more within a step than a gap lasts.
struct ClockAnchors {
  double first_queued = 0;
  double last_queued = 0;
  double device_seconds = 0;  ///< The device's clock has so long between them.
};

/// A time in which the stream had nothing to run, by the host's clock.
struct LaunchGap {
  double begin = 0;
  double end = 0;
};

/// Returns the gaps behind those samples that have one.
inline std::vector<LaunchGap> gaps_behind(const std::vector<LaunchSample>& samples,
                                          const ClockAnchors& anchors) {
  if (anchors.device_seconds <= 0) return {};
  const double clock_ratio = (anchors.last_queued - anchors.first_queued) / anchors.device_seconds;
  const auto on_host_clock = [&](double reached) { return anchors.first_queued + clock_ratio * reached; };

  // If the stream was slow to reach the anchors, all events seem early. None can precede its own queueing.
  double earliness = 0;
  for (const LaunchSample& sample : samples)
    earliness = std::max(earliness, sample.queued - on_host_clock(sample.reached));

  std::vector<LaunchGap> gaps;
  for (const LaunchSample& sample : samples) {
    const LaunchGap gap{.begin = on_host_clock(sample.reached) + earliness, .end = sample.next_queued};
    if (gap.begin < gap.end) gaps.push_back(gap);
  }
  return gaps;
}

/// One launch in so many is sampled.
inline constexpr Index launches_per_sample = 32;

/// Estimates the seconds of all gaps from the sampled ones, each of which stands for `launches_per_sample`.
///
/// The longest may be a stall that happens only once, such as the second in which cuDNN prepares its kernels.
/// So what it has beyond the second longest counts only once, which is called winsorizing.
inline double estimate_all_gaps(const std::vector<LaunchGap>& sampled) {
  double sum = 0;
  double longest = 0;
  double second_longest = 0;
  for (const LaunchGap& gap : sampled) {
    const double seconds = gap.end - gap.begin;
    sum += seconds;
    second_longest = std::max(second_longest, std::min(longest, seconds));
    longest = std::max(longest, seconds);
  }
  const double excess = longest - second_longest;
  return static_cast<double>(launches_per_sample) * (sum - excess) + excess;
}

/// Samples the gaps of one stream, which must outlive it. Only the thread that queues the stream's work may
/// use it. It finds no gaps on a stream that lacks `observe_launches`.
template <Backend B>
class LaunchMeter {
 public:
  LaunchMeter(B& backend, typename B::Stream& stream)
      : backend_(&backend),
        stream_(&stream),
        first_anchor_(backend.make_event()),
        last_anchor_(backend.make_event()) {
    first_anchor_queued_ = record(first_anchor_);
    if constexpr (observes) stream.observe_launches([this] { after_launch(); });
  }
  LaunchMeter(const LaunchMeter&) = delete;
  LaunchMeter& operator=(const LaunchMeter&) = delete;
  ~LaunchMeter() {
    if constexpr (observes) stream_->observe_launches({});
  }

  /// Says whether the stream is meant to be at work from here on. Only then is a gap a wait for a launch.
  /// This counts as a launch itself, so that the gaps at both ends of the work are sampled too.
  void expect_work(bool is_expected) {
    expects_work_ = is_expected;
    after_launch();
  }

  /// Reads the events that the device has passed, so that they can be used again. This does not block.
  void read_passed_events() {
    while (count(unread_) > (last_is_open_ ? 1 : 0) && unread_.front().event.reached()) {
      Unread& oldest = unread_.front();
      oldest.sample.reached = oldest.event.seconds_since(first_anchor_);
      samples_.push_back(oldest.sample);
      spare_events_.push_back(std::move(oldest.event));
      unread_.pop_front();
    }
  }

  /// Returns the gaps that were sampled since the last call. The stream must be idle, and expect no work.
  std::vector<LaunchGap> take_gaps() {
    const double last_anchor_queued = record(last_anchor_);
    const ClockAnchors anchors{.first_queued = first_anchor_queued_,
                               .last_queued = last_anchor_queued,
                               .device_seconds = last_anchor_.seconds_since(first_anchor_)};
    read_passed_events();
    std::swap(first_anchor_, last_anchor_);
    first_anchor_queued_ = last_anchor_queued;
    return gaps_behind(std::exchange(samples_, {}), anchors);
  }

 private:
  using Event = typename B::Event;

  static constexpr bool observes = requires(typename B::Stream stream) { stream.observe_launches({}); };

  struct Unread {
    Event event;
    LaunchSample sample{};
  };

  /// Returns the time at which the event was queued.
  double record(Event& event) {
    stream_->record(event);
    return now();
  }

  void after_launch() {
    if (std::exchange(last_is_open_, false)) unread_.back().sample.next_queued = now();

    // The choice is random, because a fixed stride could meet the same kernel of every layer.
    if (!observes || !expects_work_ || random_.below(launches_++, launches_per_sample) != 0) return;
    if (spare_events_.empty()) spare_events_.push_back(backend_->make_event());
    unread_.push_back({std::move(spare_events_.back())});
    spare_events_.pop_back();
    unread_.back().sample.queued = record(unread_.back().event);
    last_is_open_ = true;
  }

  B* backend_;
  typename B::Stream* stream_;
  Event first_anchor_;
  Event last_anchor_;
  double first_anchor_queued_ = 0;

  Random random_{0};
  Index launches_ = 0;
  bool expects_work_ = false;
  bool last_is_open_ = false;  // Nothing has been queued behind the last event of `unread_` yet.

  std::deque<Unread> unread_;
  std::vector<Event> spare_events_;
  std::vector<LaunchSample> samples_;
};

}  // namespace megatrain::detail
