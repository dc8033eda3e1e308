// The ways to run an update: on the host, on the device, streamed through the device, and from the disk.
#pragma once

#include <algorithm>
#include <cstddef>

#include "megatrain/core/simd.hpp"
#include "megatrain/optim/update_kernel.hpp"

namespace megatrain::detail {

/// On the calling thread, for arrays in host memory.
template <ElementOptimizer O>
void update_on_host(const O& optimizer, const Update& update, bool decay, const UpdateArrays& arrays,
                    Simd simd) {
  constexpr int block = 64;
  const auto kernel = update_kernel<block>(optimizer, update, decay, arrays);
  const Index whole = arrays.size / block * block;
  with_simd(simd, [&kernel, whole] {
    const auto local = kernel;  // A copy that the stores cannot alias.
    for (Index at = 0; at < whole; at += block) local.update(at, block);
    // With the same instructions, so that no result depends on where a span ends.
    if (whole < local.a.size) local.update(whole, local.a.size - whole);
  });
}

template <class Stream, ElementOptimizer O>
void launch_update(Stream& stream, const O& optimizer, const Update& update, bool decay,
                   const UpdateArrays& arrays, const double* guard = nullptr) {
  stream.for_each(ceil_div(arrays.size, pack_size),
                  update_kernel<pack_size>(optimizer, update, decay, arrays, guard));
}

/// Memory for one piece of a tile that lies in a slower tier.
struct UpdateStaging {
  TileStorage tile;
  View<std::byte> gradient;

  template <class Arena>
  static UpdateStaging allocate(Arena& arena, Index elements, DType type, int moments, Rounding rounding) {
    return {TileStorage::allocate(arena, elements, type, moments, rounding),
            arena.template allocate<std::byte>("gradient", elements * size_of(DType::fp32))};
  }
};

/// Calls `move(to, from, bytes)` for the weights, their remainders and each moment.
template <class Move>
void move_state(const TileStorage& tile, const UpdateArrays& to, const UpdateArrays& from, Move move) {
  const Index moment_bytes = size_of(tile.master_type());
  move(to.weights, from.weights, from.size * size_of(tile.type));
  if (to.remainders != nullptr) move(to.remainders, from.remainders, from.size * 2);
  for (Index k = 0; k < tile.moment_count; ++k) {
    move(to.moments + k * to.moment_stride * moment_bytes,
         from.moments + k * from.moment_stride * moment_bytes, from.size * moment_bytes);
  }
}

/// Where a span lies in staging memory that begins with the tile's element `begin`.
inline UpdateArrays staged_arrays(const UpdateStaging& staging, const Update& update, UpdateSpan span,
                                  Index begin) {
  span.offset -= begin;
  if (span.gradient_offset != UpdateSpan::zero_gradient) span.gradient_offset = span.offset;
  UpdateArrays arrays = arrays_of(staging.tile, staging.gradient, update, span);
  arrays.first += begin;
  return arrays;
}

/// Queues the trip of one span, no larger than the staging memory, to the device and back.
template <class Stream, ElementOptimizer O>
void update_through_device(Stream& stream, const UpdateStaging& staging, const O& optimizer,
                           const Update& update, const UpdateSpan& span) {
  const UpdateArrays home = arrays_of(update.tile, update.gradient, update, span);
  const UpdateArrays away = staged_arrays(staging, update, span, span.offset);
  const auto move = [&](void* to, const void* from, Index bytes) { stream.copy_bytes(to, from, bytes); };
  move_state(update.tile, away, home, move);
  if (home.gradient != nullptr)
    move(staging.gradient.data, home.gradient, span.size * size_of(update.gradient_type));
  launch_update(stream, optimizer, update, span.decay, away);
  move_state(update.tile, home, away, move);
}

/// Reads a stretch of a tile on disk, no larger than the staging memory, updates the spans' parts in it, and
/// writes it back.
template <ElementOptimizer O>
void update_from_disk(const UpdateStaging& staging, const O& optimizer, const Update& update,
                      const UpdateSpan& stretch, Simd simd) {
  const DiskArena& disk = *update.tile.disk;
  const UpdateArrays home = arrays_of(update.tile, {}, update, stretch);
  const UpdateArrays away = staged_arrays(staging, update, stretch, stretch.offset);
  move_state(update.tile, away, home, [&](void* to, const void* from, Index n) { disk.read(to, from, n); });
  const Index bytes = size_of(update.gradient_type);
  for (const UpdateSpan& whole : update.spans) {
    const Index begin = std::max(whole.offset, stretch.offset);
    const Index end = std::min(whole.offset + whole.size, stretch.offset + stretch.size);
    if (begin >= end) continue;
    const UpdateSpan span = part_of(whole, begin - whole.offset, end - begin);
    UpdateArrays arrays = staged_arrays(staging, update, span, stretch.offset);
    const std::byte* gradient = arrays_of(update.tile, update.gradient, update, span).gradient;
    if (disk.holds(gradient)) {
      disk.read(&staging.gradient[(begin - stretch.offset) * bytes], gradient, span.size * bytes);
    } else {
      arrays.gradient = gradient;
    }
    update_on_host(optimizer, update, span.decay, arrays, simd);
  }
  move_state(update.tile, home, away, [&](void* to, const void* from, Index n) { disk.write(to, from, n); });
}

}  // namespace megatrain::detail
