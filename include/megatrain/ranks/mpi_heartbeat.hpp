// Finds a rank that has stopped answering.
#pragma once

#include <algorithm>
#include <array>
#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/core/error.hpp"
#include "megatrain/core/ticker.hpp"
#include "megatrain/ranks/mpi_line.hpp"

namespace megatrain::detail {

/// The ranks form a ring. On each, a thread that does nothing else sends empty messages to the next rank, and
/// listens to the previous one. So the beats go on however long a step, a save or the tokenizer takes, and
/// they end only if a process is stopped, or if its machine or the network fails.
///
/// Silence is counted in the listener's own ticks and not by the clock. A job that is suspended as a whole,
/// by Ctrl-Z or a scheduler, therefore finds no silence when it goes on.
class MpiHeartbeat {
 public:
  using Alarm = std::function<void(const std::string& cause)>;

  /// All ranks construct it, and rank 0's `timeout` holds for all. The thread calls `alarm` after so many
  /// seconds of silence. A timeout of 0 starts no thread.
  MpiHeartbeat(MPI_Comm world, double timeout, Alarm alarm)
      : line_(world), timeout_(timeout), alarm_(std::move(alarm)) {
    int rank = 0;
    int size = 1;
    MPI_Comm_rank(line_.get(), &rank);
    MPI_Comm_size(line_.get(), &size);
    MPI_Bcast(&timeout_, 1, MPI_DOUBLE, 0, line_.get());
    if (size == 1 || timeout_ <= 0) return;
    next_ = (rank + 1) % size;
    previous_ = (rank + size - 1) % size;
    learn_previous_machine();

    // A program may finalize MPI while this object lives. MPI then first deletes the attributes of
    // MPI_COMM_SELF, which is the standard's way to let a library finish.
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, &MpiHeartbeat::on_deletion, &key_, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key_, this);

    const double interval = std::clamp(timeout_ / 20, 0.001, 0.1);
    ticker_.emplace(interval, [this, interval] { tick(interval); });
  }
  MpiHeartbeat(const MpiHeartbeat&) = delete;
  MpiHeartbeat& operator=(const MpiHeartbeat&) = delete;
  ~MpiHeartbeat() {
    if (!ticker_) return;
    MPI_Comm_delete_attr(MPI_COMM_SELF, key_);
    MPI_Comm_free_keyval(&key_);
  }

 private:
  static constexpr int name_tag = 0;
  static constexpr int beat_tag = 1;
  static constexpr int farewell_tag = 2;

  static int on_deletion(MPI_Comm /*self*/, int /*key*/, void* heartbeat, void* /*state*/) {
    static_cast<MpiHeartbeat*>(heartbeat)->finish();
    return MPI_SUCCESS;
  }

  void learn_previous_machine() {
    std::array<char, MPI_MAX_PROCESSOR_NAME> own{};
    int length = 0;
    MPI_Get_processor_name(own.data(), &length);
    MPI_Sendrecv(own.data(), length, MPI_CHAR, next_, name_tag, previous_machine_.data(),
                 MPI_MAX_PROCESSOR_NAME, MPI_CHAR, previous_, name_tag, line_.get(), MPI_STATUS_IGNORE);
  }

  void tick(double interval) {
    // A synchronous send is complete only once it is received, so no beats pile up before a stopped rank.
    int delivered = 0;
    MPI_Test(&beat_, &delivered, MPI_STATUS_IGNORE);
    if (delivered != 0) MPI_Issend(nullptr, 0, MPI_BYTE, next_, beat_tag, line_.get(), &beat_);

    int heard = 0;
    MPI_Iprobe(previous_, beat_tag, line_.get(), &heard, MPI_STATUS_IGNORE);
    if (heard != 0) MPI_Recv(nullptr, 0, MPI_BYTE, previous_, beat_tag, line_.get(), MPI_STATUS_IGNORE);

    silence_ = heard != 0 ? 0 : silence_ + interval;
    if (silence_ < timeout_) return;
    alarm_(concat("rank ", previous_, ", on ", previous_machine_.data(), ", has not answered for ", timeout_,
                  " s, so all ranks end. Its process was stopped, or its machine or the network has failed. "
                  "MEGATRAIN_RANK_TIMEOUT sets this limit"));
  }

  /// Beats until all ranks have come here, and then receives what is still on its way. A rank that leaves by
  /// an exception waits for nobody: if its process lives on, its silence ends the others.
  void finish() {
    if (std::uncaught_exceptions() > 0) {
      ticker_.reset();
      return;
    }
    std::vector<MPI_Request> barrier(1);
    MPI_Ibarrier(line_.get(), barrier.data());
    MpiLine::wait(barrier);
    ticker_.reset();

    std::vector<MPI_Request> sends{beat_, MPI_REQUEST_NULL};
    MPI_Isend(nullptr, 0, MPI_BYTE, next_, farewell_tag, line_.get(), &sends.back());
    for (MPI_Status last{}; last.MPI_TAG != farewell_tag;)
      MPI_Recv(nullptr, 0, MPI_BYTE, previous_, MPI_ANY_TAG, line_.get(), &last);
    MpiLine::wait(sends);
  }

  MpiLine line_;
  double timeout_;
  Alarm alarm_;
  int next_ = 0;
  int previous_ = 0;
  std::array<char, MPI_MAX_PROCESSOR_NAME + 1> previous_machine_{};
  int key_ = MPI_KEYVAL_INVALID;
  MPI_Request beat_ = MPI_REQUEST_NULL;
  double silence_ = 0;
  std::optional<Ticker> ticker_;
};

}  // namespace megatrain::detail
