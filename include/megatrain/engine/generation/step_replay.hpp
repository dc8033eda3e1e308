// Replays decoding steps as graphs. A step of a few sequences is hundreds of short kernels, which the host
// cannot launch as fast as the device runs them.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <optional>

#include "megatrain/core/error.hpp"
#include "megatrain/core/graph.hpp"

namespace megatrain::detail {

/// Returns the batch to which `sequences` are padded, so that a few graphs serve all batches up to `most`. A
/// small batch waits for its weights and not for its rows, so its padding costs next to nothing.
inline Index graph_batch(Index sequences, Index most) {
  constexpr Index doubles_up_to = 32;
  constexpr Index takes_half_steps_up_to = 128;
  constexpr Index step = 64;
  Index batch = 1;
  while (batch < std::min(sequences, doubles_up_to)) batch *= 2;
  if (sequences > doubles_up_to)
    batch = round_up(sequences, sequences > takes_half_steps_up_to ? step : step / 2);
  return std::min(batch, most);
}

/// On a stream without graphs, every step is queued directly.
template <class Stream>
class StepReplay {
 public:
  explicit StepReplay(Stream& /*stream*/) {}
  static void run(Index /*key*/, const std::function<void()>& queue_step) { queue_step(); }
  [[nodiscard]] static Index replays() { return 0; }
};

/// Owns one graph for each kind of step. The stream must outlive it.
template <RecordsGraphs Stream>
class StepReplay<Stream> {
 public:
  explicit StepReplay(Stream& stream) : stream_(&stream) {}

  /// Queues a step. All steps with one key must have the same kernels, sizes and addresses.
  void run(Index key, const std::function<void()>& queue_step) {
    Step& step = steps_[key];

    // 1. The first step is queued directly. Libraries then load, choose and time their kernels, and the step
    //    shows whether it waits for the device, as a loop over experts does.
    if (!step.has_run) {
      const Index event_calls = stream_->event_calls();
      queue_step();
      step.has_run = true;
      step.is_to_be_recorded = stream_->event_calls() == event_calls;
      return;
    }

    // 2. The second is recorded, once those timings have arrived.
    if (step.is_to_be_recorded) {
      step.is_to_be_recorded = false;
      stream_->synchronize();
      step.graph = stream_->record_graph(queue_step);
    }

    // 3. From then on no layer is called, and so no parameter is looked up.
    if (step.graph) {
      stream_->launch(*step.graph);
      ++replays_;
    } else {
      queue_step();
    }
  }

  /// How many steps have been launched as graphs.
  [[nodiscard]] Index replays() const { return replays_; }

 private:
  struct Step {
    bool has_run = false;
    bool is_to_be_recorded = false;
    std::optional<typename Stream::Graph> graph{};
  };

  Stream* stream_;
  std::map<Index, Step> steps_;
  Index replays_ = 0;
};

}  // namespace megatrain::detail
