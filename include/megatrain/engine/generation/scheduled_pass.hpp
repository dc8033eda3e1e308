// What one rank does in one pass through the model, as the scheduler decides it. It is plain host data.
#pragma once

#include <cstdint>
#include <vector>

#include "megatrain/core/image.hpp"
#include "megatrain/core/view.hpp"

namespace megatrain::detail {

/// A sequence's part in a pass, from which it gets one new token.
struct SequenceTurn {
  Index completion = 0;  ///< Its place among the results of the call.
  Token slot = 0;
  Token position = 0;           ///< The position of its last token, whose logits are drawn from.
  Token page = 0;               ///< The page of that position.
  Token last_token = 0;         ///< That token, or 0 if the pass before has not reported it yet.
  std::uint64_t noise_key = 0;  ///< It is a function of the seed, the sample and the new token's number.
  Token grid_position = 0;      ///< All three `Sequences::grid_positions` of a last token that is text.
};

/// Tokens that go through the model once, for all the samples that start from them.
struct Prefill {
  std::vector<Token> tokens{};
  std::vector<Token> pages{};  ///< These are the first sample's.
  Token final_length = 0;      ///< At most so many tokens of each sample will go through the model.
  /// The layers write to the first sample's place. Each of the others then gets a copy of its slot, and
  /// shares all its pages, except that it gets a copy of the last if its own `SequenceTurn::page` is another.
  std::vector<SequenceTurn> samples{};
  Index prompt = 0;  ///< The place of the samples' prompt in its list.
  /// The scheduler leaves them out, and `PixelSource` adds them on the rank that runs the pass.
  std::vector<Image> images{};
};

/// The prefills that are packed into one micro-batch.
struct PrefillRow {
  std::vector<Prefill> prefills{};
  Index tokens = 0;  ///< This count leaves out the filler.
};

struct ScheduledPass {
  std::vector<SequenceTurn> decoding{};  ///< The sequences that are in the cache already.
  std::vector<PrefillRow> rows{};
  Index image_tokens = 0;  ///< So many tokens of the rows stand for images.
  /// Some rank's pass has images. All ranks then visit the tower, because they gather its weights together.
  bool visits_tower = false;

  /// All turns, in the order in which the pass reports their tokens.
  [[nodiscard]] std::vector<SequenceTurn> turns() const {
    std::vector<SequenceTurn> all = decoding;
    for (const PrefillRow& row : rows) {
      for (const Prefill& prefill : row.prefills)
        all.insert(all.end(), prefill.samples.begin(), prefill.samples.end());
    }
    return all;
  }

  [[nodiscard]] Index prefill_tokens() const {
    Index tokens = 0;
    for (const PrefillRow& row : rows) tokens += row.tokens;
    return tokens;
  }
};

}  // namespace megatrain::detail
