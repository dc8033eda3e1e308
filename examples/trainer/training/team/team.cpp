#include "training/team/team.hpp"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <thread>
#include <utility>

#include "megatrain/ranks/cores.hpp"
#include "megatrain/ranks/launcher_binding.hpp"
#include "training/support/child_process.hpp"
#include "training/support/text.hpp"

#ifdef MEGATRAIN_MPI
#include "megatrain/ranks/mpi_collective.hpp"
#endif

namespace command {
namespace {

FailureReporter report_team_failure;

/// Returns the number of ranks that Open MPI, MPICH or Slurm says it has started, or 1 without any of them.
long launched_ranks() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const std::string size = environment_path(name);
    if (!size.empty()) return std::strtol(size.c_str(), nullptr, 10);
  }
  return 1;
}

#ifdef MEGATRAIN_MPI
std::unique_ptr<megatrain::MpiRanks> joined_ranks;

void start_mpi() { joined_ranks = std::make_unique<megatrain::MpiRanks>(); }
[[noreturn]] void abort_all_ranks(int status) { joined_ranks->abort(status); }
#else
std::unique_ptr<megatrain::Ranks> joined_ranks;

void start_mpi() { throw UsageError("several ranks were started, but " + why_no_ranks()); }
[[noreturn]] void abort_all_ranks(int status) { std::_Exit(status); }
#endif

}  // namespace

#ifdef MEGATRAIN_MPI
std::string why_no_ranks() { return ""; }

Links<megatrain::CpuStream> link_cpus() {
  if (!joined_ranks) return {};
  return Links<megatrain::CpuStream>::through(std::make_shared<megatrain::MpiCollective>(*joined_ranks));
}
#else
std::string why_no_ranks() {
  return "this program was built without MPI; install it (on Debian and Ubuntu: libopenmpi-dev and "
         "openmpi-bin), and build again";
}

Links<megatrain::CpuStream> link_cpus() { return {}; }
#endif

megatrain::Ranks* team() { return joined_ranks.get(); }

void join_team(FailureReporter report) {
  report_team_failure = std::move(report);
  const long launched = launched_ranks();
  if (launched > 1) start_mpi();
  megatrain::undo_default_binding(team());

  // A launcher that this MPI does not understand leaves each process in a world of its own.
  if (joined_ranks && joined_ranks->size() != launched) {
    joined_ranks.reset();
    throw UsageError(text(launched,
                          " ranks were started, but MPI does not find them. With srun, add --mpi=pmix; "
                          "or use the mpirun of the MPI that megatrain was built with"));
  }
}

void leave_team() { joined_ranks.reset(); }

void fail_team() {
  // Several ranks may fail for one cause. Each waits a second longer than the rank before it, so the lowest
  // one reports the cause and ends the others before they repeat it.
  constexpr int longest_wait_seconds = 10;
  const int rank = joined_ranks->rank();
  std::this_thread::sleep_for(std::chrono::seconds(std::min(rank, longest_wait_seconds)));
  abort_all_ranks(report_team_failure(rank > 0 ? text("rank ", rank, ": ") : ""));
}

int take_share_of_cores(int threads, const std::string& pci_address) {
  // A process may open several devices in turn. It is bound only once, or its share would be divided again.
  static const int threads_for_own_cores = megatrain::take_cores(*joined_ranks, pci_address);
  if (threads <= 0) return threads_for_own_cores;
  const auto ranks_on_machine = static_cast<int>(joined_ranks->neighbours().size());
  return std::max(threads / ranks_on_machine, 1);
}

}  // namespace command
