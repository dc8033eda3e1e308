// How a layer asks for its part of the cache with which a model generates text.
#pragma once

#include <cstddef>

#include "megatrain/core/attention.hpp"
#include "megatrain/core/cache.hpp"
#include "megatrain/core/error.hpp"

namespace megatrain {

/// The cache that one layer needs. A dry run learns it, and both numbers are multiples of 16.
struct CacheSizes {
  Index token_bytes = 0;     ///< A page has `page_tokens` times as many bytes.
  Index sequence_bytes = 0;  ///< Each slot has these, for states and for the rings of sliding windows.
};

/// One layer's memory in the cache. Its rows start at multiples of 16 bytes, and it need not be cleared.
/// Copying a row copies all that the layer has in that page or slot, which is how a sequence is forked.
struct CachePools {
  Matrix<std::byte> pages{};  ///< It has a row of `page_tokens * token_bytes` for each page.
  Matrix<std::byte> slots{};  ///< It has a row of `sequence_bytes` for each slot.
};

/// Hands out a layer's cache, as `Pass::keep` hands out saved activations. A layer must ask for the same
/// things in the same order in every pass, and then gets the same memory:
///
///     if (pass.cache.active()) {
///       const CachedRows<T> keys = pass.cache.template rows<T>(width);
///       const CachedStates<float> sums = pass.cache.template states<float>(1, width);
///     }
///
/// It owns nothing, and asking launches nothing.
class PassCache {
 public:
  PassCache() = default;

  PassCache(const CachedSequences& sequences, const CachePools& pools)
      : sequences_(sequences), pools_(pools) {}

  /// Returns a cache for a dry run, which sets `sizes` to what the layer asks for. They depend on
  /// `max_length`, but not on the phase or on the batch. `phantom` is an address that is never touched.
  static PassCache measuring(const CachedSequences& sequences, std::byte* phantom, CacheSizes& sizes) {
    PassCache cache(sequences, {.pages = {phantom, 0, 0}, .slots = {phantom, 0, 0}});
    cache.measured_ = &sizes;
    return cache;
  }

  [[nodiscard]] bool active() const { return sequences_.phase != CachePhase::none; }
  [[nodiscard]] bool prefilling() const { return sequences_.phase == CachePhase::prefill; }
  [[nodiscard]] bool decoding() const { return sequences_.phase == CachePhase::decode; }
  [[nodiscard]] const CachedSequences& sequences() const { return sequences_; }

  /// Returns what a kernel needs to find the slots of the pass's `tokens`. Without a cache it is empty.
  [[nodiscard]] CachedSamples samples(const Sequences& tokens) const {
    if (!active()) return {};
    const Index samples = decoding() ? tokens.tokens() : tokens.samples();
    detail::require(sequences_.slots.size == samples, "cache: a pass has ", samples, " samples, but ",
                    sequences_.slots.size, " slots");
    return {.slots = sequences_.slots,
            .starts = decoding() ? DeviceView<const Token>{} : tokens.device_starts,
            .positions = tokens.positions,
            .final_lengths = sequences_.final_lengths,
            .max_length = sequences_.max_length};
  }

  /// Takes a row of `cols` numbers for each token. With a `window`, only so many of a sequence's last tokens
  /// stay, the newest included.
  template <class T>
  CachedRows<T> rows(Index cols, Index window = 0) {
    const Index row_bytes = detail::round_up(cols * Index{sizeof(T)}, alignment);
    const Index ring_rows = detail::round_up(window, CachedSequences::fused_page_tokens);
    // A ring that is as long as any sequence would take more memory than pages do.
    const bool in_ring = window > 0 && ring_rows < sequences_.max_length;
    std::byte* const first = in_ring ? take_from_slots(ring_rows * row_bytes) : take_from_pages(row_bytes);
    return {.data = reinterpret_cast<T*>(first),
            .cols = cols,
            .row_stride = row_bytes / Index{sizeof(T)},
            .block_stride = (in_ring ? pools_.slots : pools_.pages).stride / Index{sizeof(T)},
            .page_tokens = static_cast<int>(sequences_.page_tokens),
            .ring_rows = static_cast<int>(in_ring ? ring_rows : 0),
            .page_table = sequences_.page_table};
  }

  /// Takes a matrix for each sequence. It may hold anything when the sequence starts.
  template <class T>
  CachedStates<T> states(Index height, Index width) {
    std::byte* const first = take_from_slots(detail::round_up(height * width * Index{sizeof(T)}, alignment));
    return {.data = reinterpret_cast<T*>(first),
            .rows = height,
            .cols = width,
            .slot_stride = pools_.slots.stride / Index{sizeof(T)}};
  }

 private:
  static constexpr Index alignment = 16;

  std::byte* take_from_pages(Index token_bytes) {
    const Index offset = taken_.token_bytes * sequences_.page_tokens;
    taken_.token_bytes += token_bytes;
    account(taken_.token_bytes * sequences_.page_tokens, pools_.pages);
    return pools_.pages.data + offset;
  }

  std::byte* take_from_slots(Index bytes) {
    const Index offset = taken_.sequence_bytes;
    taken_.sequence_bytes += bytes;
    account(taken_.sequence_bytes, pools_.slots);
    return pools_.slots.data + offset;
  }

  /// Reports what has been taken to a dry run, or else checks that the pool has it.
  void account(Index bytes, Matrix<std::byte> pool) const {
    detail::require(active(), "cache: this pass has none; ask for it only if pass.cache.active()");
    if (measured_ != nullptr) {
      *measured_ = taken_;
      return;
    }
    detail::require(bytes <= pool.cols, "cache: a layer asks for ", bytes,
                    " bytes of a page or slot, but for ", pool.cols,
                    " in its dry run; it must ask for the same in every pass");
  }

  CachedSequences sequences_{};
  CachePools pools_{};
  CacheSizes taken_{};
  CacheSizes* measured_ = nullptr;
};

}  // namespace megatrain
