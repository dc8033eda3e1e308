// megatrain plan: what `train` would do with the same options. "It does not fit" is an answer, not an error.
#include <iostream>

#include "job/job.hpp"
#include "reports/records.hpp"
#include "reports/reports.hpp"
#include "reports/text.hpp"
#include "verbs/verbs.hpp"

namespace command {

void plan(const Options& options) {
  const Job job(options);
  const megatrain::Forecast forecast = job.forecast();
  if (options.json) {
    std::cout << plan_json(job, forecast);
  } else {
    std::cout << describe_job(job) << describe_plan(job, forecast, true)
              << (job.trains() ? field("checkpoint", "about " + format_bytes(job.checkpoint_bytes())) : "")
              << field("fits", forecast.fits ? "yes" : "no: " + forecast.problem);
  }
}

}  // namespace command
