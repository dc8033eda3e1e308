// How a batch is divided among ranks, and how their results are put together again. Every rank is given the
// whole batch, and computes one shard of it.
#pragma once

#include <cstddef>
#include <vector>

#include "megatrain/core/batch.hpp"
#include "megatrain/core/ranks.hpp"

namespace megatrain::detail {

/// One rank's consecutive rows of a batch. All ranks must make the same calls, so all shards have equally
/// many tokens. Where the batch runs out, a shard ends in filler, which has no targets and counts as padding.
///
///   5 sequences on 3 ranks:   | 0 1 | 2 3 | 4 filler |
struct BatchShard {
  Index first_token = 0;  // Its place in the batch.
  Index real_tokens = 0;  // So many tokens come from the batch.
  Index tokens = 0;       // This count includes the filler.

  static BatchShard of(const Batch& batch, int rank, int ranks) {
    const Shares shards = Shares::even(batch.sequences, ranks).times(batch.length);
    return {.first_token = shards.begin(rank), .real_tokens = shards.size(rank), .tokens = shards.size(0)};
  }

  static BatchShard whole(const Batch& batch) { return of(batch, 0, 1); }

  [[nodiscard]] bool has_filler() const { return real_tokens < tokens; }
};

/// All ranks call it, and all get the sum of their numbers. `ranks` is null for a rank that is alone.
inline Index sum_over_ranks(Ranks* ranks, Index own) {
  if (ranks == nullptr) return own;
  Index total = 0;
  for (const std::vector<Index>& theirs : ranks->exchange(std::vector{own})) total += theirs.at(0);
  return total;
}

/// All ranks call it, each with a number for every token of its shard. All get those of the batch's tokens,
/// without the filler's. `ranks` is null for a rank that is alone.
inline std::vector<float> gather_shards(Ranks* ranks, HostView<const float> own, const Batch& batch) {
  std::vector<float> own_shard(own.begin(), own.end());
  if (ranks == nullptr) return own_shard;
  std::vector<float> all;
  for (const std::vector<float>& shard : ranks->exchange(own_shard))
    all.insert(all.end(), shard.begin(), shard.end());
  all.resize(batch.tokens.size());
  return all;
}

}  // namespace megatrain::detail
