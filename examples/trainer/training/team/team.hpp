// The ranks that this process is one of. Only team.cpp knows of MPI.
#pragma once

#include <string>

#include "megatrain/cpu/stream.hpp"
#include "training/engine/engine.hpp"

namespace command {

/// Joins the ranks that mpirun or srun has started, if there are several. All but rank 0 fall silent.
/// Any rank, a lone one too, is freed from a binding to cores that the user has not asked for.
void join_team();
/// Waits for all to leave.
void leave_team();
/// Reports the exception that is being handled, and ends all ranks at once.
[[noreturn]] void fail_team();

/// Null for a process that is alone.
megatrain::Ranks* team();
inline bool follows() { return team() != nullptr && team()->rank() > 0; }

/// Empty if this build can start and join ranks.
std::string why_no_ranks();

/// All ranks call it. The CPU backend's links to the others.
Links<megatrain::CpuStream> link_cpus();

/// All ranks call it, before they open a device. Returns this rank's threads: its share of the machine's
/// `threads`, or of its cores if that is 0.
int take_share_of_cores(int threads, const std::string& pci_address);

}  // namespace command
