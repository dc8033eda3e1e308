// The summary at the end of a run: how fast it was, where its time went, and what would help.
#pragma once

#include <string>
#include <vector>

#include "training/run/step_record.hpp"
#include "training/workload/workload.hpp"

namespace command {

class Summary {
 public:
  void add(const StepRecord& record);
  [[nodiscard]] bool empty() const { return steps_ == 0; }

  /// Returns whole lines. At least one step must have been added.
  [[nodiscard]] std::string describe(const Workload& workload, const megatrain::Forecast& forecast) const;

 private:
  struct Timing {
    double seconds = 0;
    double generation_seconds = 0;  // They are a part of `seconds`.
    double tokens_per_second = 0;
    megatrain::TimeSplit split{};
  };

  [[nodiscard]] std::string describe_work() const;
  [[nodiscard]] std::string describe_speed(const megatrain::Forecast& forecast) const;
  [[nodiscard]] std::string describe_peaks(const Hardware& hardware,
                                           const megatrain::Forecast& forecast) const;

  // The first steps tune kernels, and have no earlier update to wait for.
  static constexpr Index warm_up_steps = 2;
  // Only the latest steps are kept, so that memory stays flat however long the run lasts.
  static constexpr Index most_timings = 4096;

  std::vector<Timing> timings_;  // This is a ring, in no particular order.
  StepRecord first_;
  StepRecord last_;
  Index steps_ = 0;
  Index tokens_ = 0;
  Index incomplete_steps_ = 0;
  Index peak_gpu_bytes_ = 0;
};

}  // namespace command
