// megatrain plan: what `train` would do with the same options. "It does not fit" is an answer, not an error.
#include <optional>

#include "cli/reports/records.hpp"
#include "cli/reports/reports.hpp"
#include "cli/verbs/verbs.hpp"
#include "training/run/datasets.hpp"
#include "training/support/text.hpp"

namespace command {

namespace {

/// A plan needs no data, so data that cannot be read leaves only the length of the run open.
Lessons try_lessons(Job& job) {
  try {
    return Lessons(job);
  } catch (const megatrain::Error& error) {
    warn(text("the plan goes without the data: ", error.what()));
    return {};
  }
}

}  // namespace

void plan(const Options& options) {
  Job job(options);
  const Lessons lessons = try_lessons(job);
  const std::optional<Index> steps = lessons.data ? lessons.steps : options.steps;
  const megatrain::Forecast forecast = job.forecast();
  if (options.json) return print(plan_json(job, forecast, steps));
  print(describe_job(job) + describe_batch(job) + lessons.describe() + describe_plan(job, forecast, true));
  if (forecast.fits && steps > 0) {
    print(field("total", text(counted(*steps, "step"), " in about ",
                              duration(static_cast<double>(*steps) * forecast.step_seconds),
                              ", without loading, evaluating and saving")));
  }
  if (job.trains()) print(field("checkpoint", "about " + format_bytes(job.checkpoint_bytes())));
  print(field("fits", forecast.fits ? "yes" : "no: " + forecast.problem));
}

}  // namespace command
