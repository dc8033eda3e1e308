// Compiles the trainers for the CPU backend, and the planner.
#include "training/engine/backend_device.hpp"
#include "training/team/team.hpp"

// Every member is compiled here, so that the library's tests can share these two trainers.
template class megatrain::Trainer<megatrain::CpuBackend, megatrain::LanguageModel,
                                  std::vector<command::Optimizer>, float>;
template class megatrain::Trainer<megatrain::CpuBackend, megatrain::LanguageModel,
                                  std::vector<command::Optimizer>, megatrain::bf16>;

namespace command {

megatrain::Forecast forecast(const EngineOptions& options, const megatrain::Machine& machine) {
  if (options.frozen) {
    return megatrain::plan_with_frozen_model(options.model, options.optimizers, options.frozen->model,
                                             options.frozen->role, options.dtype, options.trainer, machine);
  }
  return megatrain::plan_training(options.model, options.optimizers, options.dtype, options.trainer, machine);
}

std::optional<double> predicted_speed(const EngineOptions& options, const megatrain::Machine& machine) {
  if (options.frozen) {
    const megatrain::Forecast both = forecast(options, machine);
    if (!both.fits) return std::nullopt;
    return static_cast<double>(options.trainer.batch_size * options.trainer.seq_len) / both.step_seconds;
  }
  return megatrain::predicted_speed(options.model, options.optimizers, options.dtype, options.trainer,
                                    machine);
}

std::unique_ptr<Device> open_cpu(int threads, megatrain::Index device_bytes) {
  return std::make_unique<BackendDevice<megatrain::CpuBackend>>(
      megatrain::CpuOptions{.threads = threads, .device_bytes = device_bytes},
      [](auto&) { return link_cpus(); });
}

}  // namespace command
