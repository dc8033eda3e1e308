// The limits within which a decoder schedules its passes, and by which its buffers are sized.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <vector>

#include "megatrain/core/cache.hpp"
#include "megatrain/core/error.hpp"
#include "megatrain/engine/step/generation_plan.hpp"
#include "megatrain/engine/step/tower_tiles.hpp"

namespace megatrain::detail {

/// A `DecoderShape`, rounded to whole pages and rows. It is raised so far that one sequence of any allowed
/// length can always be prefilled and finished. All sizes are those of one rank.
///
/// Prefill packs prompts into *rows*, each of which is one micro-batch. A row ends in filler up to one of a
/// few lengths, because each new length costs the choosing of kernels.
struct DecoderSizes {
  static constexpr Index limit = Index{1} << 30;  ///< Sequences, tokens and pages are counted in 32 bits.
  static constexpr Index shortest_row = 16;
  static constexpr Index packed_row = 4096;  ///< So many tokens keep a GPU busy. Only one prompt is longer.
  static constexpr Index logit_rows = 256;   ///< The most sequences that have logits at once.

  Index sequences = 1;  ///< The slots of the cache.
  Index longest = 1;    ///< The most tokens of one sequence.
  Index page_tokens = CachedSequences::fused_page_tokens;
  Index pages = 1;
  Index longest_row = shortest_row;
  Index prefill_tokens = shortest_row;  ///< The most tokens in all rows of one pass, filler included.
  ImageRoom images{};                   ///< The images of all rows go through the tower in one call.

  static DecoderSizes of(const DecoderShape& shape) {
    require(shape.sequences >= 1 && shape.longest >= 1 && shape.sequences < limit && shape.longest < limit,
            "a decoder cannot have ", shape.sequences, " sequences of ", shape.longest, " tokens");
    DecoderSizes sizes{.sequences = shape.sequences, .longest = shape.longest};
    const Index pages_of_one = sizes.pages_for(shape.longest);
    const Index most_useful = std::max(pages_of_one, std::min(shape.sequences * pages_of_one, limit));
    sizes.pages = std::clamp(sizes.pages_for(shape.cache_tokens), pages_of_one, most_useful);
    const Index pass_tokens = round_up(std::min(shape.pass_tokens, limit), shortest_row);
    sizes.longest_row = std::max(round_up(shape.longest, shortest_row), std::min(pass_tokens, packed_row));
    sizes.prefill_tokens = std::max(pass_tokens, sizes.longest_row);
    if (shape.images) {
      const double share = std::ceil(shape.image_share * static_cast<double>(sizes.prefill_tokens));
      sizes.images = {.tokens = std::max(static_cast<Index>(share), shape.images->tokens_per_sequence),
                      .tokens_per_image = shape.images->tokens_per_image};
    }
    return sizes;
  }

  [[nodiscard]] Index pages_for(Index tokens) const { return ceil_div(tokens, page_tokens); }

  /// The most tokens of one pass: a new one for each sequence, and the prefill.
  [[nodiscard]] Index pass_tokens() const { return sequences + prefill_tokens; }

  /// The length of a row that has so many tokens: 16, 32, 48, 64, 96, 128, 192 and so on.
  [[nodiscard]] Index row_length(Index tokens) const {
    const auto power =
        static_cast<Index>(std::bit_ceil(static_cast<std::size_t>(std::max(tokens, shortest_row))));
    const Index three_quarters = round_up(power / 4 * 3, shortest_row);
    return std::min(tokens <= three_quarters ? three_quarters : power, longest_row);
  }

  /// Every result of `row_length`, in rising order.
  [[nodiscard]] std::vector<Index> row_lengths() const {
    std::vector<Index> lengths{row_length(1)};
    while (lengths.back() < longest_row) lengths.push_back(row_length(lengths.back() + 1));
    return lengths;
  }
};

}  // namespace megatrain::detail
