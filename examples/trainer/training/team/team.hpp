// The team: the processes, or ranks, that mpirun or srun has started to train one model together. Rank 0 is
// the leader, and the others are its followers.
//
// A process belongs to at most one team for its whole life, as MPI has it, so the team is the process's own
// state and not an object that is passed round. It reaches MPI through mpi_calls.hpp.
#pragma once

#include <functional>
#include <string>

#include "megatrain/core/ranks.hpp"
#include "megatrain/cpu/stream.hpp"
#include "training/team/links.hpp"

namespace command {

/// Tells the user of the exception that is being handled, with `prefix` before its message, and returns the
/// exit status with which all ranks end.
using FailureReporter = std::function<int(const std::string& prefix)>;

/// Joins the ranks that mpirun or srun has started, if there are several. It also frees this process, even
/// one that is alone, from a binding to cores that the user has not asked for. `fail_team` will call
/// `report`.
void join_team(FailureReporter report);

/// Waits until all ranks have called it. It does nothing in a process that is alone.
void leave_team();

/// Reports the exception that is being handled, and ends all ranks at once. It is for a failure on one rank,
/// for which the others may be waiting in a collective.
[[noreturn]] void fail_team();

/// Returns the ranks, or null in a process that is alone.
megatrain::Ranks* team();

/// Whether this process is a follower.
inline bool follows() { return team() != nullptr && team()->rank() > 0; }

/// Returns the reason why this build cannot start or join ranks, or an empty string if it can.
std::string why_no_ranks();

/// Returns the name and the version of the MPI that ranks would use, or an empty string if there is none.
std::string describe_mpi();

/// Links the CPU backends of all ranks, which must all call it.
Links<megatrain::CpuStream> link_cpus();

/// Binds this rank to its share of the machine's cores, near the GPU at `pci_address` if that is not empty.
/// All ranks call it before they open a device. It returns the number of threads for this rank: its share of
/// the machine's `threads`, or of the machine's cores if `threads` is 0.
int take_share_of_cores(int threads, const std::string& pci_address);

}  // namespace command
