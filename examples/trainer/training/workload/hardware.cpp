#include "training/workload/hardware.hpp"

#include <algorithm>
#include <utility>

#include "megatrain/core/system.hpp"
#include "megatrain/core/thread_pool.hpp"
#include "training/support/files.hpp"
#include "training/team/team.hpp"
#include "training/workload/assumed_machine.hpp"

namespace command {
namespace {

Index budget_bytes(const std::string& size) { return size.empty() ? 0 : parse_bytes(size); }

/// Returns "" only if every rank can use its GPU.
std::string why_no_gpu_on_some_rank(BackendKind backend) {
  std::string reason = backend == BackendKind::cpu ? "" : why_no_gpu();
  if (team() == nullptr) return reason;
  for (const std::string& other : team()->exchange(reason)) reason = std::max(reason, other);
  return reason;
}

}  // namespace

OpenedDevice open_device(const MachineOptions& options, bool only_plans) {
  OpenedDevice opened{.why_not_gpu = why_no_gpu_on_some_rank(options.backend),
                      .threads = count_threads(options)};
  const bool on_gpu = options.backend != BackendKind::cpu && opened.why_not_gpu.empty();
  if (team() != nullptr) {
    const int typed_threads = static_cast<int>(options.threads.value_or(0));
    opened.threads = take_share_of_cores(typed_threads, on_gpu ? gpu_address() : "");
  }
  if (on_gpu) {
    opened.device = open_gpu(kernel_choices(options));
    return opened;
  }

  // Whoever plans with a GPU's memory means a GPU, also on a machine without one.
  const bool means_gpu = options.backend == BackendKind::cuda ||
                         (options.backend == BackendKind::automatic && !options.gpu_memory.empty());
  if (only_plans && means_gpu && team() == nullptr) return opened;
  if (options.backend == BackendKind::cuda) {
    throw megatrain::DeviceError("--backend cuda: " + opened.why_not_gpu +
                                 ". To run without a GPU, use --backend cpu");
  }
  opened.device = open_cpu(opened.threads, budget_bytes(options.gpu_memory));
  return opened;
}

int count_threads(const MachineOptions& options) {
  return options.threads ? static_cast<int>(*options.threads) : default_threads(options.assumed);
}

Index count_ranks(const MachineOptions& options) {
  if (team() != nullptr) return team()->size();
  return options.gpus.value_or(1) * options.assumed.machines.value_or(1);
}

void try_disk_and_threads(const MachineOptions& options, Listener& listener) {
  if (!options.disk.empty()) require_writable(options.disk, "--disk");
  if (!options.threads) return;
  const megatrain::ThreadPool trial(count_threads(options));
  const Index cores = megatrain::available_threads();
  if (*options.threads > 16 * cores)
    listener.on_warning(
        text("--threads ", *options.threads, " on ", counted(cores, "core"), " will be slow"));
}

Hardware::Hardware(MachineOptions options, OpenedDevice opened)
    : asked_(std::move(options)),
      device_(std::move(opened.device)),
      why_not_gpu_(std::move(opened.why_not_gpu)),
      threads_(opened.threads),
      budgets_{.gpu_bytes = budget_bytes(asked_.gpu_memory),
               .host_bytes = budget_bytes(asked_.host_memory),
               .disk_bytes = budget_bytes(asked_.disk_space)} {}

Hardware Hardware::without_excessive_budgets(Listener& listener) const {
  const auto usable = [&](const char* option, Index budget, Index free) -> Index {
    if (budget <= free) return budget;
    listener.on_warning(text(option, " is ", format_bytes(budget), ", but only ", format_bytes(free),
                             " are free to plan with"));
    return 0;
  };
  const megatrain::Machine now = machine();
  Hardware limited = *this;
  limited.budgets_ = {.gpu_bytes = usable("--gpu-memory", budgets_.gpu_bytes, now.gpu_bytes),
                      .host_bytes = usable("--host-memory", budgets_.host_bytes, now.host_bytes),
                      .disk_bytes = usable("--disk-space", budgets_.disk_bytes, now.disk_bytes)};
  return limited;
}

std::filesystem::path Hardware::existing_disk_folder() const {
  return asked_.disk.empty() ? "" : nearest_existing(asked_.disk);
}

megatrain::Machine Hardware::machine() const {
  if (!device_) return assumed_machine(asked_, threads_, existing_disk_folder());
  return among_assumed_ranks(asked_, device_->run(calls::DescribeMachine{.disk = {existing_disk_folder()}}));
}

megatrain::Machine Hardware::measured_machine(const EngineOptions& options) const {
  if (!device_ || options.model.parameters() < megatrain::Machine::least_measured_parameters)
    return machine();
  const calls::MeasureMachine measure{.options = &options, .disk = {existing_disk_folder()}};
  return among_assumed_ranks(asked_, device_->run(measure));
}

}  // namespace command
