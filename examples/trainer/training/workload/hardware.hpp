// The machine that a run computes on, or that a plan predicts for, and how much of it the run may use.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "training/engine/device.hpp"
#include "training/events/listener.hpp"
#include "training/options/options.hpp"

namespace command {

struct OpenedDevice {
  std::unique_ptr<Device> device{};  ///< Is null if a plan assumes a GPU that is not there.
  std::string why_not_gpu{};         ///< Says why a GPU that was wanted is not in use.
  int threads = 0;                   ///< This rank's share of the machine's threads.
};

/// Opens the backend that the options choose. All ranks call this together, and if one of them has no GPU,
/// none uses one. With `only_plans`, a missing GPU is assumed and is no error.
OpenedDevice open_device(const MachineOptions& options, bool only_plans);

/// Returns the host threads that the options give a rank that is alone.
int count_threads(const MachineOptions& options);

/// Returns the ranks that share each batch, or that a plan is to assume.
Index count_ranks(const MachineOptions& options);

/// Throws if --disk cannot be written, or if the system refuses to start --threads. Both would otherwise show
/// only after the data has been prepared.
void try_disk_and_threads(const MachineOptions& options, Listener& listener);

/// An open device, with the budgets and the threads that the run has on it. Copies share the device.
class Hardware {
 public:
  Hardware(MachineOptions options, OpenedDevice opened);

  /// Returns the same hardware without those budgets that are more than is free now, and warns of each.
  [[nodiscard]] Hardware without_excessive_budgets(Listener& listener) const;

  /// Is null if a plan assumes a GPU that is not there.
  [[nodiscard]] const std::shared_ptr<Device>& device() const { return device_; }
  [[nodiscard]] const std::string& why_not_gpu() const { return why_not_gpu_; }
  /// Returns the host threads of this rank.
  [[nodiscard]] int threads() const { return threads_; }
  /// A budget of 0 means all that is free.
  [[nodiscard]] const megatrain::Budgets& budgets() const { return budgets_; }
  /// Returns what the user asked for, so that a report can say why the hardware is as it is.
  [[nodiscard]] const MachineOptions& asked() const { return asked_; }

  /// Returns --disk, or while that does not exist, the nearest folder above it. Returns "" without --disk.
  [[nodiscard]] std::filesystem::path existing_disk_folder() const;

  /// Describes the machine with the memory that is free now, and with nominal rates.
  [[nodiscard]] megatrain::Machine machine() const;
  /// Describes it as a trainer with these options will see it. For a large model on a GPU, the first call
  /// measures the rates, which takes about a second.
  [[nodiscard]] megatrain::Machine measured_machine(const EngineOptions& options) const;

 private:
  MachineOptions asked_;
  std::shared_ptr<Device> device_;
  std::string why_not_gpu_;
  int threads_;
  megatrain::Budgets budgets_;
};

}  // namespace command
