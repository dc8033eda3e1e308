#include "training/team/mpi_calls.hpp"

#include <array>
#include <memory>
#include <string>

#include "megatrain/ranks/mpi_collective.hpp"

namespace command {
namespace {

std::string describe_mpi_library() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> description{};
  int length = 0;
  MPI_Get_library_version(description.data(), &length);
  const std::string whole = description.data();
  return whole.substr(0, whole.find_first_of(",\n"));  // The rest tells who has built it, and how.
}

std::unique_ptr<megatrain::Ranks> join_mpi_ranks() { return std::make_unique<megatrain::MpiRanks>(); }

void abort_mpi_ranks(megatrain::Ranks& ranks, int status) {
  dynamic_cast<megatrain::MpiRanks&>(ranks).abort(status);
}

Links<megatrain::CpuStream> link_cpus_through_mpi(megatrain::Ranks& ranks) {
  return Links<megatrain::CpuStream>::through(
      std::make_shared<megatrain::MpiCollective>(dynamic_cast<megatrain::MpiRanks&>(ranks)));
}

}  // namespace

const MpiCalls* megatrain_mpi_calls() {
  static constexpr MpiCalls all{.describe = describe_mpi_library,
                                .join = join_mpi_ranks,
                                .abort = abort_mpi_ranks,
                                .link_cpus = link_cpus_through_mpi};
  return &all;
}

}  // namespace command
