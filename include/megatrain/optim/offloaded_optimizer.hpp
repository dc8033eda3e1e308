// The offloaded optimizer, which updates weights in host memory or on disk, in the background.
#pragma once

#include <utility>

#include "megatrain/optim/update_workers.hpp"

namespace megatrain {

/// Runs an element-wise optimizer on tiles wherever they lie. It owns its threads and their staging memory.
/// The caller owns the tiles and the gradients, which must outlive their updates.
///
///   OffloadedOptimizer optimizer(backend, AdamW{}, {.device_lanes = 3});
///   const UpdateTicket ticket = optimizer.submit(
///       {.tile = tile, .spans = spans_of(layout), .gradient = gradient, .learning_rate = 1e-3});
///   optimizer.wait(ticket);
///
/// Its functions are those of its base class in update_workers.hpp: `submit`, `done`, `wait`, `launch` and
/// `take_records`.
template <Backend B, ElementOptimizer O>
class OffloadedOptimizer : public detail::UpdateWorkers<B> {
 public:
  OffloadedOptimizer(B& backend, O optimizer, OffloadOptions options = {})
      : detail::UpdateWorkers<B>(backend, detail::kernels_of<typename B::Stream>(std::move(optimizer)),
                                 options) {}
};

}  // namespace megatrain
