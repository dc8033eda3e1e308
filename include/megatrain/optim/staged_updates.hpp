// Updates that cannot run where the state lies. They copy one piece of it into staging memory, update it
// there, and copy it back: from the host to the device, or from the disk to the host.
#pragma once

#include <cstddef>
#include <cstdint>

#include "megatrain/optim/element_kernels.hpp"

namespace megatrain::detail {

/// The memory for one piece of a tile that lies in a slower tier. Each lane has its own.
struct UpdateStaging {
  TileStorage tile;
  View<std::byte> gradient;  // It has room for fp32.

  template <class Arena>
  static UpdateStaging allocate(Arena& arena, Index elements, DType type, int moments, Rounding rounding) {
    return {TileStorage::allocate(arena, elements, type, moments, rounding),
            arena.template allocate<std::byte>("gradient", elements * size_of(DType::fp32))};
  }
};

/// Calls `copy_bytes(to, from, bytes)` for the weights of a span of `tile`, for their remainders, and for
/// each moment.
template <class CopyBytes>
void copy_state(const TileStorage& tile, const UpdateArrays& to, const UpdateArrays& from,
                CopyBytes copy_bytes) {
  const Index moment_bytes = size_of(tile.master_type());
  copy_bytes(to.weights, from.weights, from.size * size_of(tile.type));
  if (to.remainders != nullptr)
    copy_bytes(to.remainders, from.remainders, from.size * Index{sizeof(std::int16_t)});
  for (Index k = 0; k < tile.moment_count; ++k) {
    copy_bytes(to.moments + k * to.moment_stride * moment_bytes,
               from.moments + k * from.moment_stride * moment_bytes, from.size * moment_bytes);
  }
}

/// Where a span lies in staging memory whose first element is the tile's element `piece_begin`.
inline UpdateArrays staged_arrays(const UpdateStaging& staging, const Update& update, UpdateSpan span,
                                  Index piece_begin) {
  span.offset -= piece_begin;
  if (has_gradient(span)) span.gradient_offset = span.offset;
  UpdateArrays arrays = arrays_of(staging.tile, staging.gradient, update, span);
  arrays.first += piece_begin;
  return arrays;
}

/// Queues the upload of one span of a host tile, its update, and its download. The span must fit the staging
/// memory.
template <class Stream>
void update_through_device(Stream& stream, const UpdateStaging& staging,
                           const ElementKernels<Stream>& kernels, const Update& update,
                           const UpdateSpan& span) {
  const UpdateArrays on_host = arrays_of(update.tile, update.gradient, update, span);
  const UpdateArrays staged = staged_arrays(staging, update, span, span.offset);
  const auto queue_copy = [&](void* to, const void* from, Index bytes) {
    stream.copy_bytes(to, from, bytes);
  };
  copy_state(update.tile, staged, on_host, queue_copy);
  if (on_host.gradient != nullptr)
    queue_copy(staging.gradient.data, on_host.gradient, span.size * size_of(update.gradient_type));
  kernels.launch(stream, update, span.decay, staged, nullptr);
  copy_state(update.tile, on_host, staged, queue_copy);
}

/// Updates one piece of a tile on disk, on the calling thread. The piece must fit the staging memory. It is
/// cut without regard to the tile's tensors, so it may overlap several of the update's spans.
template <class Stream>
void update_from_disk(const UpdateStaging& staging, const ElementKernels<Stream>& kernels,
                      const Update& update, const UpdateSpan& piece, Simd simd) {
  const DiskArena& disk = *update.tile.disk;
  const Index gradient_bytes = size_of(update.gradient_type);

  // 1. Read the piece's weights and state.
  const UpdateArrays on_disk = arrays_of(update.tile, {}, update, piece);
  const UpdateArrays staged = staged_arrays(staging, update, piece, piece.offset);
  copy_state(update.tile, staged, on_disk,
             [&](void* to, const void* from, Index bytes) { disk.read(to, from, bytes); });

  // 2. Update what each span has of the piece. A retained gradient is on disk too, and a transient one in
  // memory.
  for (const UpdateSpan& whole : update.spans) {
    const UpdateSpan span = intersection(whole, piece.offset, piece.offset + piece.size);
    if (span.size == 0) continue;
    UpdateArrays arrays = staged_arrays(staging, update, span, piece.offset);
    const std::byte* gradient = arrays_of(update.tile, update.gradient, update, span).gradient;
    if (disk.holds(gradient)) {
      const Index place = span.offset - piece.offset;
      disk.read(&staging.gradient[place * gradient_bytes], gradient, span.size * gradient_bytes);
    } else {
      arrays.gradient = gradient;
    }
    kernels.run_on_host(update, span.decay, arrays, simd);
  }

  // 3. Write the piece back.
  copy_state(update.tile, on_disk, staged,
             [&](void* to, const void* from, Index bytes) { disk.write(to, from, bytes); });
}

}  // namespace megatrain::detail
