#include "megatrain/pipeline/timeline.hpp"

#include <doctest/doctest.h>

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

}  // namespace megatrain::test
