// Owners for MPI itself and for its communicators.
#pragma once

// MPI's old C++ bindings would need another library.
#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX
#endif
#ifndef MPICH_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#endif
#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <thread>
#include <vector>

#include "megatrain/core/clock.hpp"
#include "megatrain/core/error.hpp"
#include "megatrain/core/view.hpp"

namespace megatrain::detail {

/// A communicator of its own, so that its messages meet no others. MPI's errors end all ranks.
class MpiLine {
 public:
  /// Elements in one call, whose counts are `int`.
  static constexpr Index most = Index{1} << 28;

  explicit MpiLine(MPI_Comm world) { MPI_Comm_dup(world, &line_); }
  MpiLine(const MpiLine&) = delete;
  MpiLine& operator=(const MpiLine&) = delete;
  ~MpiLine() {
    int ended = 0;
    MPI_Finalized(&ended);
    if (ended == 0 && std::uncaught_exceptions() == 0) MPI_Comm_free(&line_);
  }

  [[nodiscard]] MPI_Comm get() const { return line_; }

  /// Calls `start(first, count, request)` for each piece of `view`.
  template <class T, Space S, class Start>
  static void start_pieces(View<T, S> view, std::vector<MPI_Request>& requests, Start start) {
    for (Index at = 0; at < view.size; at += most)
      start(&view[at], static_cast<int>(std::min(most, view.size - at)), &requests.emplace_back());
  }

  /// MPI's own wait spins, which would take a core from the optimizer's threads.
  static void wait(std::vector<MPI_Request>& requests) {
    const double begin = now();
    for (int done = 0;;) {
      MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
      if (done != 0) return;
      const double waited = now() - begin;
      if (waited < 1e-3) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(waited < 0.1 ? 50 : 1000));
      }
    }
  }

 private:
  MPI_Comm line_ = MPI_COMM_NULL;
};

/// Starts MPI unless the program has, and then ends it too.
class MpiLifetime {
 public:
  MpiLifetime() {
    int started = 0, level = 0;
    MPI_Initialized(&started);
    owns_ = started == 0;
    if (owns_) MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
    MPI_Query_thread(&level);
    require(level == MPI_THREAD_MULTIPLE, "ranks need an MPI that was started with MPI_THREAD_MULTIPLE");
  }
  MpiLifetime(const MpiLifetime&) = delete;
  MpiLifetime& operator=(const MpiLifetime&) = delete;
  /// Finalizing waits for all ranks, who may be waiting for the one that failed. Its exit ends them instead.
  ~MpiLifetime() {
    if (owns_ && std::uncaught_exceptions() == 0) MPI_Finalize();
  }

 private:
  bool owns_;
};

}  // namespace megatrain::detail
