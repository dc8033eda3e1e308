// megatrain eval: standard output gets one line of JSON, and standard error all else.
#include <iostream>

#include "job/job.hpp"
#include "reports/records.hpp"
#include "reports/reports.hpp"
#include "verbs/verbs.hpp"

namespace command {

namespace {

void evaluate_model(const Options& options, const megatrain::Checkpoint* checkpoint) {
  const Job job(options, checkpoint);
  std::cerr << describe_job(job);
  job.require_fit();
  // Shuffling changes no evaluation batch; it only allows the tighter packing.
  const Data data = job.open_data(options.data, true);
  std::cerr << describe_data("data", data);

  const megatrain::Evaluation result = evaluate(*job.start(), data.set);
  std::cout << evaluation_json(mean_loss(result), result.targets);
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
