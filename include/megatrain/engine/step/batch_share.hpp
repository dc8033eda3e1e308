// One rank's part of a batch that all ranks are given whole.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "megatrain/core/batch.hpp"
#include "megatrain/core/bf16.hpp"
#include "megatrain/core/random.hpp"
#include "megatrain/core/ranks.hpp"

namespace megatrain::detail {

/// Every rank gets equally many sequences, so that all make the same calls. Those that the batch lacks are
/// filler, which has no targets and counts in no sum.
struct BatchShare {
  Batch batch;       ///< Its `padding` tells only whether the whole has any.
  Index filler = 0;  ///< Tokens, at the end.

  BatchShare(const Batch& whole, int rank, int ranks) {
    const Shares shares = Shares::even(whole.sequences, ranks).times(whole.length);
    filler = shares.size(0) - shares.size(rank);
    const auto own = [&]<class T>(const std::vector<T>& all, T fill) {
      if (all.empty()) return all;
      std::vector<T> part(all.begin() + shares.begin(rank), all.begin() + shares.end(rank));
      part.insert(part.end(), static_cast<std::size_t>(filler), fill);
      return part;
    };
    batch = {shares.size(0) / whole.length,
             whole.length,
             own(whole.tokens, whole.tokens[0]),
             own(whole.targets, no_target),
             own(whole.positions, Token{0}),
             whole.padding,
             own(whole.weights, 0.0F)};
    for (Index i = shares.size(rank); i < count(batch.positions); ++i)
      view_of(batch.positions)[i] = static_cast<Token>(i % whole.length);
  }
};

/// Ranks that select different rows of the table would mix up each other's weights. Ranks that weigh the
/// tokens differently would train on a loss that none of them asked for.
inline void require_same_batch(Ranks& ranks, const Batch& batch) {
  Random hash = Random(0).fork(batch.sequences);
  for (const auto* numbers : {&batch.tokens, &batch.targets, &batch.positions}) {
    for (const Token number : *numbers) hash = hash.fork(Index{number});
  }
  for (const float weight : batch.weights) hash = hash.fork(Index{bit_cast<std::uint32_t>(weight)});
  const auto all = ranks.exchange(std::vector{hash.bits(0)});
  require(std::ranges::count(all, all.front()) == count(all),
          "the ranks were given different batches; give each the whole batch, of which it takes its share");
}

inline Index sum_over(Ranks& ranks, Index own) {
  Index total = 0;
  for (const auto& theirs : ranks.exchange(std::vector{own})) total += theirs.at(0);
  return total;
}

/// From a number for each token of each rank's share, those of the whole batch's `tokens`.
inline std::vector<float> join_shares(Ranks& ranks, HostView<const float> own, Index tokens) {
  std::vector<float> all;
  for (const auto& share : ranks.exchange(std::vector(own.begin(), own.end())))
    all.insert(all.end(), share.begin(), share.end());
  all.resize(static_cast<std::size_t>(tokens));
  return all;
}

}  // namespace megatrain::detail
