#include "training/team/team.hpp"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <thread>

#include "cli/launcher/launcher.hpp"
#include "cli/reports/failure.hpp"
#include "cli/reports/progress.hpp"
#include "megatrain/ranks/cores.hpp"
#include "megatrain/ranks/launcher_binding.hpp"
#include "training/support/child_process.hpp"
#include "training/support/text.hpp"

#ifdef MEGATRAIN_MPI
#include "megatrain/ranks/mpi_collective.hpp"
#endif

namespace command {
namespace {

/// As Open MPI, MPICH and Slurm tell it. 1 without any of them.
long launched_ranks() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const std::string size = environment_path(name); !size.empty())
      return std::strtol(size.c_str(), nullptr, 10);
  }
  return 1;
}

#ifdef MEGATRAIN_MPI
std::unique_ptr<megatrain::MpiRanks> joined;

void start_ranks() { joined = std::make_unique<megatrain::MpiRanks>(); }
[[noreturn]] void end_ranks(int status) { joined->abort(status); }
#else
std::unique_ptr<megatrain::Ranks> joined;

void start_ranks() { throw UsageError("several ranks were started, but " + why_no_ranks()); }
[[noreturn]] void end_ranks(int status) { std::_Exit(status); }
#endif

}  // namespace

#ifdef MEGATRAIN_MPI
std::string why_no_ranks() { return ""; }

Links<megatrain::CpuStream> link_cpus() {
  if (!joined) return {};
  return Links<megatrain::CpuStream>::through(std::make_shared<megatrain::MpiCollective>(*joined));
}
#else
std::string why_no_ranks() {
  return "this program was built without MPI; install it (on Debian and Ubuntu: libopenmpi-dev and "
         "openmpi-bin), and build again";
}

Links<megatrain::CpuStream> link_cpus() { return {}; }
#endif

megatrain::Ranks* team() { return joined.get(); }

void join_team() {
  connect_to_launcher();
  const long size = launched_ranks();
  if (size > 1) start_ranks();
  megatrain::undo_default_binding(team());
  if (size <= 1) return;
  if (joined->size() != size) {
    joined.reset();
    throw UsageError(text(size,
                          " ranks were started, but MPI does not find them. With srun, add --mpi=pmix; "
                          "or use the mpirun of the MPI that megatrain was built with"));
  }
  // mpirun gives each rank a terminal of its own, wherever its output goes.
  if (environment_path(terminal_variable).empty()) StatusLine::turn_off();
  if (!follows()) return;
  std::cout.setstate(std::ios::badbit);
  std::cerr.setstate(std::ios::badbit);
}

void leave_team() { joined.reset(); }

void fail_team() {
  // A failure that several ranks share is told once: the first to tell it ends the others.
  std::this_thread::sleep_for(std::chrono::seconds(std::min(joined->rank(), 10)));
  std::cerr.clear();
  end_ranks(report_failure(follows() ? text("rank ", joined->rank(), ": ") : ""));
}

int take_share_of_cores(int threads, const std::string& pci_address) {
  static const int suitable = megatrain::take_cores(*joined, pci_address);  // A share is not divided again.
  return threads > 0 ? std::max(threads / static_cast<int>(joined->neighbours().size()), 1) : suitable;
}

}  // namespace command
