// What a run trains and is evaluated on, and for how long. `train` and `plan` settle that alike.
#pragma once

#include <memory>

#include "training/data/data.hpp"
#include "training/workload/workload.hpp"

namespace command {

struct Lessons {
  Lessons() = default;
  /// Opens the data, fits the batch to it, sets the length of the run, and has `job` expect such batches.
  explicit Lessons(Job& job);

  /// Whole lines, for the user.
  [[nodiscard]] std::string describe() const;

  std::unique_ptr<Data> data, held_out;  ///< Either may be null.
  Index steps = 0;
};

}  // namespace command
