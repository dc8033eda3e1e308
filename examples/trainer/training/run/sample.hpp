// Draws text from a byte-level model, to show what it has learnt.
#pragma once

#include <optional>
#include <string>

#include "training/run/training_run.hpp"

namespace command {

struct ByteSample {
  std::string prompt;        ///< The first bytes of the training data.
  std::string continuation;  ///< The bytes that the model has added. They need not be printable.
};

/// Every byte takes a pass through the model, so this stops after about three seconds. It returns nothing if
/// `step_seconds`, the time of a training step, shows that a single pass would take longer than that.
std::optional<ByteSample> sample_bytes(TrainingRun& run, double step_seconds);

}  // namespace command
