// Keeps the host a few visits ahead of the device, and so knows how far the device has got.
#pragma once

#include <cstddef>
#include <functional>
#include <utility>
#include <vector>

#include "megatrain/core/backend.hpp"

namespace megatrain::detail {

/// The host queues a visit much faster than the device runs it. That lead is what makes the upload of one
/// tile overlap with the computing of another. With no limit on it, the host would fill the device's queues
/// and block inside the driver, where it can report nothing.
///
/// Each visit calls `wait_for_turn` before it queues anything, and `record_visit` after the layer's work.
template <Backend B>
class Pacer {
 public:
  /// The host may be `lead` visits ahead. `report`, unless it is empty, gets the finished fraction of a step.
  Pacer(B& backend, int lead, std::function<void(double)> report) : report_(std::move(report)) {
    for (int i = 0; i < lead; ++i) recent_visits_.push_back({backend.make_event()});
  }

  /// Starts to count towards a step of so many visits in each direction. With none, nothing is reported.
  void expect(Index forward_visits, Index backward_visits) {
    step_cost_ = forward_visits + backward_cost * backward_visits;
    queued_cost_ = 0;
    for (Visit& visit : recent_visits_) visit.cost_so_far = 0;
  }

  /// Blocks until the device has finished the visit that lies `lead` visits before the next one.
  void wait_for_turn() {
    const Visit& oldest = oldest_visit();
    oldest.done.synchronize();
    if (!report_ || step_cost_ == 0 || oldest.cost_so_far == 0) return;
    const double fraction = static_cast<double>(oldest.cost_so_far) / static_cast<double>(step_cost_);
    report_(lesser(fraction, 1.0));
  }

  /// Notes that a visit is done when `stream` has run what is now queued on it.
  void record_visit(typename B::Stream& stream, bool backward) {
    Visit& visit = oldest_visit();
    stream.record(visit.done);
    queued_cost_ += backward ? backward_cost : 1;
    visit.cost_so_far = queued_cost_;
    ++visits_;
  }

 private:
  /// Costs count forward visits. A backward visit does twice their work, and recomputes one.
  static constexpr Index backward_cost = 3;

  struct Visit {
    typename B::Event done;
    Index cost_so_far = 0;  // The cost of the step up to and including this visit.
  };

  Visit& oldest_visit() { return recent_visits_[visits_ % recent_visits_.size()]; }

  std::function<void(double)> report_;
  std::vector<Visit> recent_visits_;  // A new visit takes the place of the oldest.
  std::size_t visits_ = 0;
  Index queued_cost_ = 0;
  Index step_cost_ = 0;
};

}  // namespace megatrain::detail
