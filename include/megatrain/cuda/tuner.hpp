// Picks the fastest of a few ways to do the same work, by timing the calls that are made anyway.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "megatrain/cuda/graph.hpp"

namespace megatrain::detail {

/// Of timings that rotate through `candidates`, the candidate to keep. Other streams only ever slow a call,
/// and a cool chip speeds up one or two, so each is judged by its second-best time. The first candidate is
/// the library's own choice, and gives way only to a clear gain.
inline std::size_t fastest_candidate(const std::vector<double>& seconds, std::size_t candidates) {
  constexpr double clear_gain = 0.985;
  std::vector<double> scores;
  for (std::size_t candidate = 0; candidate < candidates; ++candidate) {
    std::vector<double> own;
    for (std::size_t i = candidate; i < seconds.size(); i += candidates) own.push_back(seconds[i]);
    std::sort(own.begin(), own.end());
    scores.push_back(own.at(1) * (candidate == 0 ? clear_gain : 1));
  }
  return static_cast<std::size_t>(std::min_element(scores.begin(), scores.end()) - scores.begin());
}

/// Never waits for the device: until all timings have arrived, calls beyond the trials take candidate 0. So
/// does a call that a graph captures before then, since events cannot time it.
class Tuner {
 public:
  explicit Tuner(std::size_t candidates = 1) : candidates_(candidates), settled_(candidates <= 1) {}

  /// Calls `queue(candidate)` once, which must put its work on `stream`.
  template <class Queue>
  void run(cudaStream_t stream, const Queue& queue) {
    const bool lacks_trials = !settled_ && trials_.size() < candidates_ * trials_each;
    if (lacks_trials && !is_capturing(stream)) {
      Trial trial{create_event(), create_event()};
      check_cuda(cudaEventRecord(trial.begin.get(), stream), "cudaEventRecord");
      queue(trials_.size() % candidates_);
      check_cuda(cudaEventRecord(trial.end.get(), stream), "cudaEventRecord");
      trials_.push_back(std::move(trial));
      return;
    }
    if (!settled_ && !lacks_trials && event_reached(trials_.back().end.get())) settle();
    queue(choice_);
  }

 private:
  static constexpr std::size_t trials_each = 5;

  struct Trial {
    OwnedEvent begin;
    OwnedEvent end;
  };

  void settle() {
    std::vector<double> seconds;
    seconds.reserve(trials_.size());
    for (const Trial& trial : trials_) seconds.push_back(seconds_between(trial.begin.get(), trial.end.get()));
    choice_ = fastest_candidate(seconds, candidates_);
    settled_ = true;
    trials_.clear();
  }

  std::size_t candidates_;
  bool settled_;
  std::size_t choice_ = 0;
  std::vector<Trial> trials_;
};

}  // namespace megatrain::detail
