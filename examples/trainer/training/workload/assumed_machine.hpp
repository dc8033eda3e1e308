// The machines that `plan` predicts for, where they are not this one.
#pragma once

#include <filesystem>

#include "megatrain/engine/planning/machine.hpp"
#include "training/options/options.hpp"

namespace command {

megatrain::KernelChoices kernel_choices(const Options& options);

/// This machine's cores, unless the card of --gpu is sold together with its host.
int default_threads(const Options& options);

/// With the card of --gpu, or else an H100. `threads` are the whole machine's.
megatrain::Machine assumed_machine(const Options& options, int threads, const std::filesystem::path& disk);

/// `own`, as one of the ranks that --gpus and --machines ask `plan` for, unless it is one of several already.
megatrain::Machine among_assumed_ranks(const Options& options, megatrain::Machine own);

}  // namespace command
