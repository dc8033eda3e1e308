// Chooses the length of a run, and its learning rate over time.
#pragma once

#include "megatrain/optim/schedule.hpp"
#include "training/data/data.hpp"
#include "training/events/listener.hpp"
#include "training/options/options.hpp"
#include "training/workload/workload.hpp"

namespace command {

/// The length of a run, in the unit in which it was given. Exactly one of the two counts.
struct RunLength {
  Index steps = 0;
  double epochs = 0;

  [[nodiscard]] bool counts_epochs() const { return epochs > 0; }
};

/// Returns the length that was typed. The default is one epoch, or 300 steps for a tiny preset.
RunLength choose_length(const Options& options);

/// Returns the steps that a run of this `length` takes over `data`.
Index count_steps(RunLength length, const Data& data);

struct ScheduleSpec {
  megatrain::Schedule learning_rate{};  ///< Gives the learning rate of each step.
  double min_learning_rate = 0;         ///< Where the decay ends.
};

/// Returns the schedule of a run of `steps`. The defaults depend on the model, the objective and the
/// optimizer.
ScheduleSpec choose_schedule(const ScheduleOptions& typed, const Workload& workload, Index steps,
                             Listener& listener);

/// Returns the `typed` options with the defaults that `length` and `schedule` have filled in.
ScheduleOptions with_schedule(ScheduleOptions typed, RunLength length, const ScheduleSpec& schedule);

}  // namespace command
