#include "training/run/step_record.hpp"

#include "training/workload/workload.hpp"

namespace command {

StepRecord begin_record(const megatrain::Forecast& forecast, Index step, double learning_rate) {
  return {.step = step,
          .learning_rate = learning_rate,
          .flops_per_token = forecast.flops_per_token,
          .predicted_seconds = forecast.step_seconds,
          .planned_gpu_bytes = forecast.gpu_bytes,
          .planned_host_bytes = forecast.host_bytes};
}

void measure_step(StepRecord& record, const Workload& workload, const Stopwatch& clock) {
  if (!record.result.auxiliary.empty())
    record.experts = megatrain::expert_load(workload.model->language_model(), record.result.auxiliary);
  record.usage = workload.hardware.device()->run(calls::GetUsage{});
  record.seconds = clock.seconds();
}

}  // namespace command
