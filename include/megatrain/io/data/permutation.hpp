// A shuffle that is computed instead of stored, so that a billion windows cost no memory.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "megatrain/core/random.hpp"

namespace megatrain::detail {

/// Where `index` goes in the shuffle of 0 to `size` - 1 that `random` picks.
///
/// A Feistel network permutes the numbers of an even count of bits, whatever its round function. Applying it
/// until the result falls below `size` follows a cycle back into the range, which is again a permutation.
inline Index permute(Index index, Index size, Random random) {
  constexpr Index rounds = 8;
  const auto bits = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(size - 1)));
  const int half = std::max(2, (bits + 1) / 2);
  const Index mask = (Index{1} << half) - 1;
  do {
    Index left = index >> half;
    Index right = index & mask;
    for (Index round = 0; round < rounds; ++round) {
      const Index mixed = left ^ (static_cast<Index>(random.bits(right * rounds + round)) & mask);
      left = right;
      right = mixed;
    }
    index = (left << half) | right;
  } while (index >= size);
  return index;
}

}  // namespace megatrain::detail
