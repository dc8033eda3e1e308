// megatrain eval: standard output gets one line of JSON, and standard error all else.
#include <iostream>

#include "data/data_files.hpp"
#include "job/job.hpp"
#include "reports/records.hpp"
#include "reports/reports.hpp"
#include "verbs/verbs.hpp"

namespace command {

namespace {

void evaluate_model(const Options& options, const megatrain::Checkpoint* checkpoint) {
  const Job job(options, checkpoint);
  std::cerr << describe_job(job) + describe_batch(job);
  job.require_fit();
  constexpr auto role = DataFiles::Role::held_out;
  const auto data = DataFiles(options.data, role, job.options, job.model).open(role);
  std::cerr << data->describe("data");

  const Scores result = data->evaluate(*job.start());
  std::cout << evaluation_json(result.loss, result.targets);
}

}  // namespace

void eval(const Options& options) {
  const auto evaluate_saved = [&](const megatrain::Checkpoint& checkpoint) {
    evaluate_model(options, &checkpoint);
  };
  if (options.from_scratch || !use_checkpoint(options.model, evaluate_saved))
    evaluate_model(options, nullptr);
}

}  // namespace command
