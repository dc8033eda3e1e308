// The CPU backend's collectives. Its stand-in device is host memory, which MPI moves on a stream's thread.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "megatrain/core/collective.hpp"
#include "megatrain/cpu/stream.hpp"
#include "megatrain/ranks/mpi.hpp"

namespace megatrain {

/// Its calls run one after another, whatever their streams, as those of `NcclCollective` do.
class MpiCollective {
 public:
  /// All ranks construct it. `ranks` must outlive it.
  explicit MpiCollective(MpiRanks& ranks) : ranks_(&ranks), line_(ranks.communicator()) {}

  [[nodiscard]] Ranks& ranks() const { return *ranks_; }

  void all_gather(CpuStream& stream, DeviceView<std::byte> bytes, const Shares& shares) {
    each_share(stream, bytes, shares, [this](int owner, std::byte* first, int count, auto request) {
      MPI_Ibcast(first, count, MPI_BYTE, owner, line_.get(), request);
    });
  }

  void reduce_scatter(CpuStream& stream, DeviceView<float> values, const Shares& shares) {
    each_share(stream, values, shares, [this](int owner, float* first, int count, auto request) {
      const bool own = owner == ranks_->rank();
      MPI_Ireduce(own ? MPI_IN_PLACE : first, own ? first : nullptr, count, MPI_FLOAT, MPI_SUM, owner,
                  line_.get(), request);
    });
  }

  /// MPI's own does not promise the same bits on every rank.
  void all_reduce(CpuStream& stream, DeviceView<float> values) {
    const Shares shares = Shares::even(values.size, ranks_->size(), 1024);
    reduce_scatter(stream, values, shares);
    each_share(stream, values, shares, [this](int owner, float* first, int count, auto request) {
      MPI_Ibcast(first, count, MPI_FLOAT, owner, line_.get(), request);
    });
  }

 private:
  /// In rounds, since MPI takes buffers as large as all that is under way.
  template <class T, class Start>
  void each_share(CpuStream& stream, DeviceView<T> all, const Shares& shares, Start start) {
    stream.wait(last_call_);
    stream.call([all, shares, start] {
      const Index piece = MiB / Index{sizeof(T)};
      for (Index at = 0;; at += piece) {
        std::vector<MPI_Request> requests;
        for (int owner = 0; owner < shares.ranks(); ++owner) {
          if (const Index left = shares.size(owner) - at; left > 0)
            start(owner, &all[shares.begin(owner) + at], static_cast<int>(std::min(left, piece)),
                  &requests.emplace_back());
        }
        if (requests.empty()) return;
        detail::MpiLine::wait(requests);
      }
    });
    stream.record(last_call_);
  }

  MpiRanks* ranks_;
  detail::MpiLine line_;
  CpuEvent last_call_;
};

static_assert(Collective<MpiCollective, CpuStream>);

}  // namespace megatrain
