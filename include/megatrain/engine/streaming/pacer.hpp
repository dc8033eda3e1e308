// Keeps the host a few tiles ahead of the device, and so knows how far the device has got.
#pragma once

#include <cstddef>
#include <functional>
#include <utility>
#include <vector>

#include "megatrain/core/backend.hpp"

namespace megatrain::detail {

/// With no limit on its lead, the host would fill the device's queues and block in them.
template <Backend B>
class Pacer {
 public:
  Pacer(B& backend, int lead, std::function<void(double)> report) : report_(std::move(report)) {
    for (int i = 0; i < lead; ++i) visits_.push_back({backend.make_event()});
  }

  /// A step has so many visits each way. With none, nothing is reported.
  void expect(Index forward, Index backward) {
    total_ = forward + backward_cost * backward;
    queued_ = 0;
    for (Visit& visit : visits_) visit.cost_so_far = 0;
  }

  /// Blocks until the visit that lies `lead` before the next is done.
  void await_turn() {
    const Visit& oldest = next();
    oldest.done.synchronize();
    if (report_ && total_ > 0 && oldest.cost_so_far > 0)
      report_(lesser(static_cast<double>(oldest.cost_so_far) / static_cast<double>(total_), 1.0));
  }

  /// All of a visit's work is on `stream`.
  void queued(typename B::Stream& stream, bool backward) {
    stream.record(next().done);
    next().cost_so_far = queued_ += backward ? backward_cost : 1;
    ++turn_;
  }

 private:
  static constexpr Index backward_cost = 3;  // In forward passes, with one for recomputing.

  struct Visit {
    typename B::Event done;
    Index cost_so_far = 0;
  };

  Visit& next() { return visits_[turn_ % visits_.size()]; }

  std::function<void(double)> report_;
  std::vector<Visit> visits_;
  std::size_t turn_ = 0;
  Index queued_ = 0, total_ = 0;
};

}  // namespace megatrain::detail
