// The memory and the work that a decoder of one shape needs. A dry run measures them, and the plan for
// generating is chosen by them.
#pragma once

#include <vector>

#include "megatrain/core/pass_cache.hpp"
#include "megatrain/layers/dry_stream.hpp"

namespace megatrain::detail {

/// The weights, and the buffers through which they reach a layer, are not part of these costs.
struct DecoderCosts {
  Index device_bytes = 0;            ///< All the decoder's buffers on the device take so much.
  Index host_bytes = 0;              ///< Its pinned buffers take so much.
  Index cache_bytes = 0;             ///< The part of `device_bytes` that has pages and states.
  Index bytes_per_cached_token = 0;  ///< A step reads so much of the cache for each earlier token.
  Index page_tokens = 1;             ///< A sequence takes its cache in pages of so many tokens.
  std::vector<Work> decode{};        ///< For each tile, one step of a full batch, without reading the cache.
  std::vector<Work> prefill{};       ///< For each tile, one pass that is full of prompts and images.
  std::vector<CacheSizes> cache{};   ///< For each tile, what it stores in the cache.
  Index scratch_bytes = 0;           ///< The part of `device_bytes` that is the layers' scratch.
};

}  // namespace megatrain::detail
