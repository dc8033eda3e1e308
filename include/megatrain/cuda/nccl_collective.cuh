// The CUDA backend's collectives, on NCCL. Link `megatrain::nccl`, or NCCL itself. See docs/ranks.md.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>

#include "megatrain/core/collective.hpp"
#include "megatrain/core/ticker.hpp"
#include "megatrain/cuda/backend.cuh"
#include "megatrain/cuda/own_gpu.hpp"

namespace megatrain {

/// NCCL's kernels wait for their peers, so ranks can deadlock unless all start them in one order. Gathers and
/// sums therefore share one communicator, and each call waits on the device for the one before, whatever its
/// stream. That costs little overlap: the two share the links anyway, and the engine orders its calls so that
/// both run while a layer computes. NCCL_LAUNCH_ORDER_IMPLICIT would give two communicators the same order,
/// but it needs NCCL 2.26, and a library cannot rely on a variable that is read once for the whole process.
///
/// A thread polls NCCL's asynchronous errors, such as a broken link, and ends all ranks on one.
class NcclCollective {
 public:
  /// All ranks construct it, each with a GPU of its own. `ranks` must outlive it.
  NcclCollective(Ranks& ranks, CudaBackend& backend) : ranks_(&ranks), last_call_(backend.make_event()) {
    CudaStream stream = backend.make_stream(StreamKind::transfer);
    static_cast<void>(stream.native());  // NCCL takes the current device.
    int device = 0;
    detail::check_cuda(cudaGetDevice(&device), "cudaGetDevice");
    detail::require_distinct_gpus(ranks, device);
    line_ = connect();
    poller_.emplace(ErrorPoll::seconds, ErrorPoll{.ranks = ranks_, .line = line_.get()});
    warm_up(backend, stream);
  }

  [[nodiscard]] Ranks& ranks() const { return *ranks_; }

  void all_gather(CudaStream& stream, DeviceView<std::byte> bytes, const Shares& shares) {
    const DeviceView<std::byte> own = shares.of(bytes, ranks_->rank());
    in_order(stream, [&](ncclComm_t line, cudaStream_t native) {
      if (are_equal(shares)) return ncclAllGather(own.data, bytes.data, count(own), ncclUint8, line, native);
      return each_share(bytes, shares, [&](int owner, DeviceView<std::byte> share) {
        return ncclBroadcast(share.data, share.data, count(share), ncclUint8, owner, line, native);
      });
    });
  }

  void reduce_scatter(CudaStream& stream, DeviceView<float> values, const Shares& shares) {
    const DeviceView<float> own = shares.of(values, ranks_->rank());
    in_order(stream, [&](ncclComm_t line, cudaStream_t native) {
      if (are_equal(shares))
        return ncclReduceScatter(values.data, own.data, count(own), ncclFloat, ncclSum, line, native);
      return each_share(values, shares, [&](int owner, DeviceView<float> share) {
        return ncclReduce(share.data, share.data, count(share), ncclFloat, ncclSum, owner, line, native);
      });
    });
  }

  void all_reduce(CudaStream& stream, DeviceView<float> values) {
    in_order(stream, [&](ncclComm_t line, cudaStream_t native) {
      return ncclAllReduce(values.data, values.data, count(values), ncclFloat, ncclSum, line, native);
    });
  }

 private:
  /// After an asynchronous error NCCL's kernels never finish, so no other thread would notice it.
  struct ErrorPoll {
    static constexpr double seconds = 0.5;
    /// A rank that fails or is killed breaks its links too. These polls leave time for that cause to be told.
    static constexpr int grace = 6;

    const Ranks* ranks = nullptr;
    ncclComm_t line = nullptr;
    int failures = 0;

    void operator()() {
      ncclResult_t state = ncclSuccess;
      if (const ncclResult_t asked = ncclCommGetAsyncError(line, &state); asked != ncclSuccess) state = asked;
      if (state == ncclSuccess || state == ncclInProgress || ++failures <= grace) return;
      ranks->end_all(detail::concat(
          "rank ", ranks->rank(), " has lost its link to another GPU, so all ranks end. ", describe(state)));
    }
  };

  /// It waits for no other rank, of which one may have failed. All streams have finished by then.
  struct Abort {
    void operator()(ncclComm_t line) const { ncclCommAbort(line); }
  };
  using Line = std::unique_ptr<std::remove_pointer_t<ncclComm_t>, Abort>;

  static std::string describe(ncclResult_t result) {
    return detail::concat("NCCL: ", ncclGetErrorString(result), ": ", ncclGetLastError(nullptr));
  }

  static void check(ncclResult_t result) {
    if (result != ncclSuccess) throw DeviceError(describe(result));
  }

  /// Queues `call(line, native_stream)` behind all earlier calls.
  template <class Call>
  void in_order(CudaStream& stream, Call call) {
    stream.wait(last_call_);
    check(call(line_.get(), stream.native()));
    stream.record(last_call_);
  }

  template <class T>
  static std::size_t count(DeviceView<T> view) {
    return static_cast<std::size_t>(view.size);
  }

  /// Then one call does it, with fewer steps than a call for each share.
  static bool are_equal(const Shares& shares) {
    return shares.bounds == Shares::even(shares.ranks(), shares.ranks()).times(shares.size(0)).bounds;
  }

  template <class T, class Call>
  static ncclResult_t each_share(DeviceView<T> all, const Shares& shares, Call call) {
    check(ncclGroupStart());
    ncclResult_t result = ncclSuccess;
    for (int owner = 0; owner < shares.ranks() && result == ncclSuccess; ++owner) {
      if (shares.size(owner) > 0) result = call(owner, shares.of(all, owner));
    }
    const ncclResult_t ended = ncclGroupEnd();
    return result != ncclSuccess ? result : ended;
  }

  Line connect() {
    ncclUniqueId id{};
    ranks_->together([&] {
      if (ranks_->rank() == 0) check(ncclGetUniqueId(&id));
    });
    // As a string: nvcc 13.0 crashes on a vector of this type.
    ranks_->exchange(std::string(id.internal, sizeof(id.internal)))
        .front()
        .copy(id.internal, sizeof(id.internal));
    ncclComm_t line = nullptr;
    check(ncclCommInitRank(&line, ranks_->size(), id, ranks_->rank()));
    return Line(line);
  }

  /// NCCL allocates at the first call of each kind, which must come before memory is planned.
  void warm_up(CudaBackend& backend, CudaStream& stream) {
    const Index each = 4 * MiB / ranks_->size() / 64 * 64;
    const Index size = each * ranks_->size();
    const auto free = [&](void* memory) { backend.deallocate(memory, 4 * size); };
    const std::unique_ptr<void, decltype(free)> memory(backend.allocate(4 * size), free);
    for (const Index used : {size, size - 1, Index{ranks_->size()}}) {
      const DeviceView<float> values(static_cast<float*>(memory.get()), used);
      const Shares shares = Shares::even(used, ranks_->size());
      all_gather(stream, values.as<std::byte>(), shares.times(4));
      reduce_scatter(stream, values, shares);
      all_reduce(stream, values);
    }
    stream.synchronize();
  }

  Ranks* ranks_;
  CudaEvent last_call_;
  Line line_;
  std::optional<detail::Ticker> poller_;  // Last: its thread uses the communicator.
};

static_assert(Collective<NcclCollective, CudaStream>);

}  // namespace megatrain
