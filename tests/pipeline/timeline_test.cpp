#include "megatrain/pipeline/timeline.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>
#include <vector>

#include "megatrain/cpu/backend.hpp"

namespace megatrain::test {
namespace {

/// The host wakes late from the first wait for such an event, as on a busy machine.
struct LateEvent : CpuEvent {
  void synchronize() const {
    CpuEvent::synchronize();
    std::this_thread::sleep_for(std::exchange(delay, {}));
  }
  mutable std::chrono::milliseconds delay{100};
};

struct LateBackend : CpuBackend {
  using Event = LateEvent;
  static Event make_event() { return {}; }
};

/// Queues many launches, and lets the stream run dry before each of them.
void launch_too_slowly(CpuStream& stream) {
  for (int launch = 0; launch < 400; ++launch) {
    stream.for_each(1, detail::NoKernel{});
    stream.synchronize();
  }
}

}  // namespace

TEST_CASE("a step's spans follow the last step's, however late the host has woken") {
  LateBackend backend;
  detail::TimedPipeline<LateBackend> pipeline(backend, /*trace=*/true);
  for (Index step = 0; step < 2; ++step) {
    pipeline.mark_work("step", step);
    pipeline.compute.synchronize();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    pipeline.mark_idle();
    pipeline.drain();
    pipeline.take_split();
  }
  const std::vector<TimelineSpan> spans = pipeline.take_spans();
  REQUIRE(spans.size() == 2);
  CHECK(spans[0].end <= spans[1].begin);
  CHECK(spans[1].begin < spans[1].end);
}

TEST_CASE("a gap lasts from an event to the next launch, on a device whose clock drifts") {
  // The device's clock runs at half the host's rate, and starts when the host's shows 100.
  const detail::ClockAnchors anchors{.first_queued = 100, .last_queued = 120, .device_seconds = 10};
  const std::vector<detail::LaunchSample> samples{
      {.queued = 101, .next_queued = 105, .reached = 1},   // The device is done at 102, and waits.
      {.queued = 106, .next_queued = 107, .reached = 6}};  // The device is busy until 112.
  const std::vector<detail::LaunchGap> gaps = detail::gaps_behind(samples, anchors);
  REQUIRE(gaps.size() == 1);
  CHECK(gaps[0].begin == 102);
  CHECK(gaps[0].end == 105);
}

TEST_CASE("anchors that the stream reached late make no gaps") {
  // Both anchors were reached 3 late. The first event was reached as it was queued, and the second at 12.
  const detail::ClockAnchors anchors{.first_queued = 0, .last_queued = 20, .device_seconds = 20};
  const std::vector<detail::LaunchSample> samples{{.queued = 5, .next_queued = 6, .reached = 2},
                                                  {.queued = 10, .next_queued = 11, .reached = 9}};
  const std::vector<detail::LaunchGap> gaps = detail::gaps_behind(samples, anchors);
  REQUIRE(gaps.size() == 1);
  CHECK(gaps[0].begin == 5);
}

TEST_CASE("gaps that recur stand for those that were not sampled, and a single stall counts once") {
  CHECK(detail::estimate_all_gaps({}) == 0);
  CHECK(detail::estimate_all_gaps({{0, 1}, {10, 11}, {20, 21}}) == 3 * 32);
  CHECK(detail::estimate_all_gaps({{0, 500}}) == 500);
  CHECK(detail::estimate_all_gaps({{0, 500}, {600, 601}, {700, 701}}) == 3 * 32 + 499);
  CHECK(detail::estimate_all_gaps({{0, 1}, {10, 11}, {200, 700}}) == 3 * 32 + 499);
}

TEST_CASE("a stream that runs dry waits for launches, unless it is known to wait for something else") {
  CpuBackend backend;
  detail::TimedPipeline<CpuBackend> pipeline(backend, /*trace=*/true);
  const auto end_step = [&] {
    pipeline.mark_idle();
    pipeline.drain();
    return pipeline.take_split();
  };

  pipeline.mark_work("step", 0);
  launch_too_slowly(pipeline.compute);
  const TimeSplit starved = end_step();
  CHECK(starved.launch_wait > 0);
  CHECK(starved.compute > 0);
  const std::vector<TimelineSpan> spans = pipeline.take_spans();
  CHECK(std::ranges::count(spans, "wait for launch", &TimelineSpan::name) > 0);
  const auto work = std::ranges::find(spans, "step 0", &TimelineSpan::name);
  REQUIRE(work != spans.end());
  CHECK(starved.compute + starved.launch_wait == doctest::Approx(work->end - work->begin));

  pipeline.mark_optimizer_wait();
  launch_too_slowly(pipeline.compute);
  const TimeSplit held_up = end_step();
  CHECK(held_up.launch_wait == 0);
  CHECK(held_up.optimizer_wait > 0);
}

}  // namespace megatrain::test
