// The events that only a training run has.
#pragma once

#include "training/events/listener.hpp"
#include "training/run/datasets.hpp"
#include "training/run/schedule.hpp"

namespace command {

/// `resolve` and `TrainingRun` report to this. As in `Listener`, each member does nothing unless it is
/// overridden. The arguments are valid only during the call.
class RunListener : public Listener {
 public:
  /// The data is open, and the workload has its final batch. It is not yet known to fit in memory.
  virtual void on_data_opened(const Workload& /*workload*/, const Datasets& /*data*/) {}
  /// A run that updates weights has chosen its learning rates.
  virtual void on_schedule_chosen(const ScheduleSpec& /*schedule*/, const Workload& /*workload*/,
                                  const Data& /*training*/) {}

  /// The starting model begins to score the data, for an objective that compares with it.
  virtual void on_reference_begun() {}
  virtual void on_reference_complete(double /*seconds*/) {}

  /// Steps count from 1. `TrainingRun::step` returns the result.
  virtual void on_step_begun(Index /*step*/) {}
};

}  // namespace command
