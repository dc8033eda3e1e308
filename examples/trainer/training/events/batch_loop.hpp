// The loop of every pass over many batches, such as an evaluation.
#pragma once

#include <functional>
#include <string>

#include "training/events/listener.hpp"
#include "training/events/stop_request.hpp"
#include "training/support/stopwatch.hpp"

namespace command {

/// Runs batches one after the other, reports each to a listener, and ends early if a stop is requested.
class BatchLoop {
 public:
  /// Both arguments must outlive the loop.
  BatchLoop(Listener& listener, const StopRequest& stop) : listener_(&listener), stop_(&stop) {}

  /// Calls `work` with the numbers from 0 to `batches` - 1. `task` names the work, as in "evaluating".
  void run(const std::string& task, Index batches, const std::function<void(Index)>& work) const {
    const ScopedTask reports_end(*listener_, "");
    const Stopwatch clock;
    for (Index done = 0; done < batches && !stop_->is_requested(); ++done) {
      listener_->on_batch({.task = task, .done = done, .batches = batches, .seconds = clock.seconds()});
      work(done);
    }
  }

 private:
  Listener* listener_;
  const StopRequest* stop_;
};

}  // namespace command
