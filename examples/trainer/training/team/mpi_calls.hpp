// All that the command asks of MPI.
//
// mpi_calls.cpp is the only file that includes MPI. A build with CMake links it into the command. A wheel has
// it as a library of its own, which team.cpp loads when several ranks start, so that one rank needs no MPI.
#pragma once

#include <memory>
#include <string>

#include "megatrain/core/ranks.hpp"
#include "megatrain/cpu/stream.hpp"
#include "training/team/links.hpp"

namespace command {

/// Each `ranks` must be what `join` has returned.
struct MpiCalls {
  /// Returns the name and the version of the MPI that was loaded. It does not start MPI.
  std::string (*describe)();
  /// Starts MPI, and returns the ranks that the launcher has started.
  std::unique_ptr<megatrain::Ranks> (*join)();
  /// Ends all ranks with this exit status.
  void (*abort)(megatrain::Ranks& ranks, int status);
  Links<megatrain::CpuStream> (*link_cpus)(megatrain::Ranks& ranks);
};

/// The symbol is weak, so its address is null in a program that does not link mpi_calls.cpp.
extern "C" [[gnu::weak]] const MpiCalls* megatrain_mpi_calls();

}  // namespace command
