// The three ways to run an update: on the host, on the device, and streamed through the device.
#pragma once

#include <cstddef>

#include "megatrain/cpu/simd.hpp"
#include "megatrain/optim/update_kernel.hpp"

namespace megatrain::detail {

/// On the calling thread, for a tile on the host.
template <ElementOptimizer O>
void update_on_host(const O& optimizer, const Update& update, const UpdateSpan& span, Simd simd) {
  constexpr int block = 64;
  const auto kernel = update_kernel<block>(optimizer, update, span.decay,
                                           arrays_of(update.tile, update.gradient, update, span));
  const Index whole = span.size / block * block;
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

/// Device memory for one piece of a host tile.
struct UpdateStaging {
  TileStorage tile;
  View<std::byte> gradient;

  template <class Arena>
  static UpdateStaging allocate(Arena& arena, Index elements, DType type, int moments, Rounding rounding) {
    return {TileStorage::allocate(arena, elements, type, moments, rounding),
            arena.template allocate<std::byte>("gradient", elements * size_of(DType::fp32))};
  }
};

/// Queues the trip of one span, no larger than the staging memory, to the device and back.
template <class Stream, ElementOptimizer O>
void update_through_device(Stream& stream, const UpdateStaging& staging, const O& optimizer,
                           const Update& update, const UpdateSpan& span) {
  const bool has_gradient = span.gradient_offset != UpdateSpan::zero_gradient;
  const UpdateArrays home = arrays_of(update.tile, update.gradient, update, span);
  UpdateArrays away = arrays_of(staging.tile, staging.gradient, update,
                                {0, span.size, has_gradient ? 0 : UpdateSpan::zero_gradient, span.decay});
  away.first = home.first;
  const Index moment_bytes = size_of(update.tile.master_type());
  const auto move_state = [&](const UpdateArrays& to, const UpdateArrays& from) {
    stream.copy_bytes(to.weights, from.weights, span.size * size_of(update.tile.type));
    if (to.remainders != nullptr) stream.copy_bytes(to.remainders, from.remainders, span.size * 2);
    for (Index k = 0; k != O::moments; ++k) {
      stream.copy_bytes(to.moments + k * to.moment_stride * moment_bytes,
                        from.moments + k * from.moment_stride * moment_bytes, span.size * moment_bytes);
    }
  };
  move_state(away, home);
  if (has_gradient)
    stream.copy_bytes(staging.gradient.data, home.gradient, span.size * size_of(update.gradient_type));
  launch_update(stream, optimizer, update, span.decay, away);
  move_state(home, away);
}

}  // namespace megatrain::detail
