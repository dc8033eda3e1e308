// Ranks on MPI. Link `megatrain::mpi`, or MPI itself. See docs/ranks.md.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "megatrain/core/ranks.hpp"
#include "megatrain/ranks/mpi_heartbeat.hpp"
#include "megatrain/ranks/mpi_line.hpp"
#include "megatrain/ranks/timeout.hpp"

namespace megatrain {

/// The processes that `mpirun` or `srun` has started; without those, this one alone. All construct it.
///
/// While it lives, the ranks watch each other's heartbeat. If one is silent for `timeout` seconds, another
/// prints its number and ends all. No exception could do that, since a thread that waits for a GPU's
/// collective cannot be woken. Rank 0's timeout holds for all, and 0 sets no limit.
class MpiRanks final : public Ranks {
 public:
  explicit MpiRanks(MPI_Comm world = MPI_COMM_WORLD, double timeout = rank_timeout())
      : line_(world), heartbeat_(world, timeout, [this](const std::string& cause) { end_all(cause); }) {
    MPI_Comm_rank(line_.get(), &rank_);
    MPI_Comm_size(line_.get(), &size_);
    MPI_Comm machine = MPI_COMM_NULL;
    MPI_Comm_split_type(line_.get(), MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &machine);
    int here = 0;
    MPI_Comm_size(machine, &here);
    neighbours_.resize(static_cast<std::size_t>(here));
    MPI_Allgather(&rank_, 1, MPI_INT, neighbours_.data(), 1, MPI_INT, machine);
    MPI_Comm_free(&machine);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] std::vector<int> neighbours() const override { return neighbours_; }
  [[nodiscard]] MPI_Comm communicator() const { return line_.get(); }

  void send(int to, HostView<const std::byte> message) override {
    std::vector<MPI_Request> requests;
    detail::MpiLine::start_pieces(message, requests,
                                  [&](const std::byte* first, int count, MPI_Request* request) {
                                    MPI_Isend(first, count, MPI_BYTE, to, 0, line_.get(), request);
                                  });
    detail::MpiLine::wait(requests);
  }

  void receive(int from, HostView<std::byte> message) override {
    std::vector<MPI_Request> requests;
    detail::MpiLine::start_pieces(message, requests, [&](std::byte* first, int count, MPI_Request* request) {
      MPI_Irecv(first, count, MPI_BYTE, from, 0, line_.get(), request);
    });
    detail::MpiLine::wait(requests);
  }

  /// Ends all ranks at once.
  [[noreturn]] void abort(int status) const {
    exit_soon(status);
    MPI_Abort(line_.get(), status);
    std::_Exit(status);
  }

  [[noreturn]] void end_all(const std::string& cause) const override {
    exit_soon(1);
    print_cause(cause);
    abort(1);
  }

 private:
  /// Printing and aborting both need the launcher, which may be out of reach by now.
  static void exit_soon(int status) {
    std::thread([status] {
      std::this_thread::sleep_for(std::chrono::seconds(10));
      std::_Exit(status);
    }).detach();
  }

  std::vector<std::string> exchange_bytes(const std::string& own) override {
    std::vector<std::int64_t> lengths(static_cast<std::size_t>(size_));
    const std::int64_t length = detail::count(own);
    std::vector<MPI_Request> request(1);
    MPI_Iallgather(&length, 1, MPI_INT64_T, lengths.data(), 1, MPI_INT64_T, line_.get(), request.data());
    detail::MpiLine::wait(request);
    const std::int64_t total = std::accumulate(lengths.begin(), lengths.end(), std::int64_t{0});
    detail::require(total <= std::numeric_limits<int>::max(), "ranks cannot exchange ", format_bytes(total));
    const std::vector<int> counts(lengths.begin(), lengths.end());
    std::vector<int> starts(counts.size());
    std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), 0);
    std::string joined(static_cast<std::size_t>(total), ' ');
    MPI_Iallgatherv(own.data(), static_cast<int>(length), MPI_BYTE, joined.data(), counts.data(),
                    starts.data(), MPI_BYTE, line_.get(), request.data());
    detail::MpiLine::wait(request);
    std::vector<std::string> all;
    for (std::size_t i = 0; i < counts.size(); ++i) all.emplace_back(joined.data() + starts[i], counts[i]);
    return all;
  }

  detail::MpiLifetime lifetime_;
  detail::MpiLine line_;
  int rank_ = 0, size_ = 1;
  std::vector<int> neighbours_;
  detail::MpiHeartbeat heartbeat_;
};

}  // namespace megatrain
