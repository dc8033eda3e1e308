#include "training/workload/fit.hpp"

#include <string>
#include <utility>

#include "training/workload/gpu_presence.hpp"
#include "training/workload/remedies.hpp"
#include "training/workload/stored_plan.hpp"

namespace command {
namespace {

/// Beyond its positions a teacher's answers mean nothing, and the student would learn those.
void require_teacher_takes_length(const Workload& workload) {
  if (!workload.has_teacher()) return;
  const ModelSource& teacher = *workload.frozen_model;
  const ModelShape& shape = teacher.shape();
  const bool has_limit = teacher.pretrained() || shape.learns_positions || shape.index_top_k > 0;
  if (!has_limit || workload.batch.seq_len <= shape.longest_sequence()) return;
  throw UsageError(text("sequences of ", workload.batch.seq_len, " tokens are more than the teacher ",
                        teacher.name(), " can take; give --seq-len ", shape.longest_sequence(), " or less"));
}

}  // namespace

megatrain::Forecast for_whole_steps(megatrain::Forecast forecast, const Workload& workload) {
  if (!workload.trains) return forecast;
  const double forward_seconds = forecast.step_seconds / 3;  // This is only roughly so.
  if (workload.objective.kind == ObjectiveKind::kto) forecast.step_seconds += forward_seconds;
  if (!workload.answers || !workload.generation || !forecast.generation) return forecast;

  // Several steps may share a batch, which is generated once, and scored once by the reference.
  double seconds_per_batch = forecast.generation->seconds;
  if (workload.answers->keeps_starting_weights) seconds_per_batch += forward_seconds;
  if (forecast.frozen_model && !workload.has_teacher()) {
    forecast.step_seconds -= forecast.frozen_model->step_seconds;
    seconds_per_batch += forecast.frozen_model->step_seconds;
  }
  forecast.step_seconds += workload.generation->rounds_per_step * seconds_per_batch;
  return forecast;
}

megatrain::Forecast forecast_of(const Workload& workload, const std::optional<megatrain::Plan>& fixed_plan) {
  require_teacher_takes_length(workload);
  EngineOptions options = engine_options(workload);
  options.trainer.plan = fixed_plan;
  const megatrain::Machine machine = workload.hardware.measured_machine(options);
  megatrain::Forecast result = forecast(options, machine);
  if (!result.fits) result.problem += command_remedies(workload, machine);
  return for_whole_steps(std::move(result), workload);
}

megatrain::Forecast require_fit(const Workload& workload) {
  megatrain::Forecast result = forecast_of(workload);
  if (result.fits) return result;
  const std::string& why_not_gpu = workload.hardware.why_not_gpu();
  throw megatrain::OutOfMemory(
      result.problem + (why_not_gpu.empty() ? "" : "\nNo GPU is in use: " + why_not_gpu + '.') +
      "\nThe budgets are --gpu-memory, --host-memory and --disk-space, --disk names a folder, and "
      "megatrain " +
      (workload.only_generates() ? "plan generate" : "plan") + " lists every allocation");
}

void require_fit_with(const Workload& workload, const megatrain::Plan& plan) {
  EngineOptions options = engine_options(workload);
  options.trainer.plan = plan;
  const megatrain::Forecast result = forecast(options, workload.hardware.machine());
  if (result.fits) return;
  const std::string first_sentence = result.problem.substr(0, result.problem.find(".\n"));
  throw megatrain::OutOfMemory(first_sentence);
}

void require_suitable_backend(const Workload& workload, Index steps,
                              const std::optional<megatrain::Plan>& fixed_plan) {
  const std::string& why_not_gpu = workload.hardware.why_not_gpu();
  const bool resumes_on_cpu = workload.resumed() != nullptr && was_planned_for_cpu(workload.resumed()->notes);
  if (why_not_gpu.empty() || steps <= 0 || resumes_on_cpu) return;

  const std::string way_out = ". To run on the CPU all the same, add --backend cpu";
  if (has_visible_gpu())
    throw megatrain::DeviceError("this machine has a GPU, but it cannot be used: " + why_not_gpu + way_out);
  constexpr double most_seconds = 3600;
  const megatrain::Forecast predicted = forecast_of(workload, fixed_plan);
  const bool only_generates = workload.only_generates() && predicted.generation;
  const double seconds =
      only_generates ? predicted.generation->seconds : static_cast<double>(steps) * predicted.step_seconds;
  if (seconds > most_seconds) {
    throw megatrain::DeviceError(text("on the CPU this run is predicted to take ", duration(seconds),
                                      ", and no GPU can be used: ", why_not_gpu, way_out));
  }
}

}  // namespace command
