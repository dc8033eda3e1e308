// Writes a row for each token of a pass into the cache.
#pragma once

#include "megatrain/core/cache.hpp"
#include "megatrain/core/pack.hpp"

namespace megatrain {
namespace detail {

template <class T>
struct WriteToCache {
  static constexpr Index bytes_per_element = 4;

  CachedRows<T> to;
  Matrix<const T> from;
  CachedSamples samples;

  MEGATRAIN_HOST_DEVICE void operator()(Index token, Index col) const {
    const Index sample = samples.sample_of(token);
    const Token slot = samples.slots[sample];
    // A later token of the same prompt may have this token's place in the ring.
    const bool is_replaced = to.ring_rows > 0 && token + to.ring_rows < samples.first_token(sample + 1);
    if (slot == no_slot || is_replaced) return;
    store(to.row(slot, samples.positions[token]), 0, col, load(from, token, col));
  }
};

}  // namespace detail

/// Copies each token's row to its place in the cache, in a prefill or in a decoding step.
template <class Stream, class T>
void write_to_cache(Stream& stream, const CachedSamples& samples, const CachedRows<T>& to,
                    ConstMatrix<T> from) {
  detail::require(to.cols == from.cols && from.rows == samples.positions.size, "write_to_cache: a matrix of ",
                  from.rows, " rows and ", from.cols, " columns does not fit ", samples.positions.size,
                  " tokens with cached rows of ", to.cols);
  for_each_pack(stream, from.rows, from.cols, detail::WriteToCache<T>{to, from, samples});
}

}  // namespace megatrain
