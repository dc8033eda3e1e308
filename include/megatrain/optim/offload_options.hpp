// The workers that an offloaded optimizer has, and the memory that they take.
#pragma once

#include "megatrain/core/simd.hpp"
#include "megatrain/optim/staged_updates.hpp"

namespace megatrain {

struct OffloadOptions {
  DType type = DType::bf16;  ///< The type of the tiles' weights.
  /// The host's threads. 0 means all that are available. Their number changes no result.
  int threads = 0;
  /// So many pieces are on their way through the device at once. Each lane has a stream of its own, so that
  /// uploads, kernels and downloads overlap. With no lanes, the host does everything.
  int device_lanes = 0;
  Index device_piece = Index{1} << 23;  ///< The elements that such a lane takes at once.
  /// So many threads each read, update and write pieces of tiles on disk. Such tiles need at least one.
  int disk_lanes = 0;
  /// The elements that a disk lane takes at once. A multiple of 2,048 is fastest.
  Index disk_piece = Index{1} << 20;
  Simd simd = best_simd();  ///< The vector instructions that the host's threads use.
  bool trace = false;       ///< Whether to keep the records that `take_records` returns.
};

namespace detail {

/// The staging memory of all device lanes if `S` is the device, and that of all disk lanes if it is the host.
template <Space S>
Index staging_bytes(const OffloadOptions& options, int moments, Rounding rounding) {
  constexpr bool on_device = S == Space::device;
  const Index piece = on_device ? options.device_piece : options.disk_piece;
  const int lanes = on_device ? options.device_lanes : options.disk_lanes;
  ArenaSizer<S> one_lane;
  UpdateStaging::allocate(one_lane, piece, options.type, moments, rounding);
  return lanes * one_lane.used_bytes();
}

}  // namespace detail
}  // namespace megatrain
