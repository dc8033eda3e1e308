// Describes the machines that a plan predicts for, where they are not this one.
#pragma once

#include <filesystem>

#include "megatrain/engine/planning/machine.hpp"
#include "training/options/options.hpp"

namespace command {

/// Returns the kernels that the options ask for. A card may lack some of them.
megatrain::KernelChoices kernel_choices(const MachineOptions& options);

/// Returns the number of this machine's cores, unless the card of --gpu is sold together with its host.
int default_threads(const AssumedMachineOptions& assumed);

/// Returns a machine with the card of --gpu, or else with an H100. `threads` are those of the whole machine.
megatrain::Machine assumed_machine(const MachineOptions& options, int threads,
                                   const std::filesystem::path& disk);

/// Returns the real machine `own` as one of the ranks that --gpus and --machines ask a plan for. If it is one
/// of several ranks already, it stays as it is.
megatrain::Machine among_assumed_ranks(const MachineOptions& options, megatrain::Machine own);

}  // namespace command
