// The closing summary: how fast a run was, where its time went, and what would help.
#pragma once

#include <string>
#include <vector>

#include "cli/reports/records.hpp"
#include "training/workload/workload.hpp"

namespace command {

class Summary {
 public:
  void add(const StepRecord& record);

  /// Whole lines. At least one step must have been added.
  [[nodiscard]] std::string describe(const Job& job, const megatrain::Forecast& forecast) const;

 private:
  struct Timing {
    double seconds;
    double tokens_per_second;
    megatrain::TimeSplit split;
  };

  // The first steps tune kernels, and have no earlier update to wait for.
  static constexpr Index warm_up_steps = 2;
  // Memory stays flat however long the run: only the latest steps are kept.
  static constexpr Index most_timings = 4096;

  std::vector<Timing> timings_;
  StepRecord first_;
  StepRecord last_;
  Index steps_ = 0;
  Index tokens_ = 0;
  Index incomplete_steps_ = 0;
  Index peak_gpu_bytes_ = 0;
};

}  // namespace command
