// The Collective concept: all that the engine asks of the links between several ranks' devices.
#pragma once

#include <concepts>
#include <cstddef>
#include <functional>

#include "megatrain/core/backend.hpp"
#include "megatrain/core/ranks.hpp"

namespace megatrain {

// clang-format off

/// Each call queues work on a stream and returns at once. All ranks make the same calls in the same order,
/// and all work in place. The caller orders the streams of two gathers, and those of two sums. A gather and a
/// sum may run side by side, or in the order of their calls, as they do with NCCL and MPI.
///
/// - `all_gather(stream, bytes, shares)` fills in the other ranks' shares.
/// - `reduce_scatter(stream, values, shares)` leaves the sum over all ranks in each rank's own share, and
///   anything in the rest.
/// - `all_reduce(stream, values)` leaves that sum everywhere, with the same bits.
template <class C, class Stream>
concept Collective =
    requires(C c) { { c.ranks() } -> std::convertible_to<Ranks&>; } &&
    requires(C c, Stream s, DeviceView<std::byte> v, const Shares shares) { c.all_gather(s, v, shares); } &&
    requires(C c, Stream s, DeviceView<float> v, const Shares shares) { c.reduce_scatter(s, v, shares); } &&
    requires(C c, Stream s, DeviceView<float> v) { c.all_reduce(s, v); };
// clang-format on

/// Refers to any `Collective`, which must outlive it. One of a single rank, or none, makes every call do
/// nothing. So a trainer is compiled once, whatever links its ranks.
template <class Stream>
class AnyCollective {
 public:
  AnyCollective() = default;

  template <Collective<Stream> C>
  AnyCollective(C& collective) {
    if (collective.ranks().size() == 1) return;
    ranks_ = &collective.ranks();
    gather_ = [&collective](auto&... arguments) { collective.all_gather(arguments...); };
    scatter_ = [&collective](auto&... arguments) { collective.reduce_scatter(arguments...); };
    reduce_ = [&collective](auto&... arguments) { collective.all_reduce(arguments...); };
  }

  /// Null for a rank that is alone.
  [[nodiscard]] Ranks* others() const { return ranks_; }
  [[nodiscard]] int rank() const { return ranks_ != nullptr ? ranks_->rank() : 0; }
  [[nodiscard]] int size() const { return ranks_ != nullptr ? ranks_->size() : 1; }

  /// `shares` count elements of `element_bytes` each.
  void all_gather(Stream& stream, DeviceView<std::byte> bytes, const Shares& shares,
                  Index element_bytes) const {
    if (ranks_ != nullptr && shares.whole() > 0) gather_(stream, bytes, shares.times(element_bytes));
  }
  void reduce_scatter(Stream& stream, DeviceView<float> values, const Shares& shares) const {
    if (ranks_ != nullptr && shares.whole() > 0) scatter_(stream, values, shares);
  }
  void all_reduce(Stream& stream, DeviceView<float> values) const {
    if (ranks_ != nullptr && !values.empty()) reduce_(stream, values);
  }

  /// `Ranks::together`.
  template <class Work>
  void together(Work work) const {
    if (ranks_ != nullptr) {
      ranks_->together(work);
    } else {
      work();
    }
  }

 private:
  Ranks* ranks_ = nullptr;
  std::function<void(Stream&, const DeviceView<std::byte>&, const Shares&)> gather_;
  std::function<void(Stream&, const DeviceView<float>&, const Shares&)> scatter_;
  std::function<void(Stream&, const DeviceView<float>&)> reduce_;
};

}  // namespace megatrain
