// megatrain eval: standard output gets one line of JSON, and standard error all else.
#include <iostream>

#include "job/job.hpp"
#include "reports/records.hpp"
#include "reports/reports.hpp"
#include "verbs/verbs.hpp"

namespace command {

void eval(const Options& options) {
  const Job job(options);
  std::cerr << describe_job(job);
  job.require_fit();
  // Shuffling changes no evaluation batch; it only allows the tighter packing.
  const Data data = job.open_data(options.data, true);
  std::cerr << describe_data("data", data);

  const megatrain::Evaluation result = evaluate(*job.start(), data.set);
  std::cout << evaluation_json(mean_loss(result), result.targets);
}

}  // namespace command
