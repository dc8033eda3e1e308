// Chooses the next token of many sequences from their logits, on the device.
//
// Top-k, top-p and min-p each keep the tokens whose logits reach some threshold. So nothing is sorted: a
// team of threads finds each threshold by bisection. It then adds Gumbel noise to the logits that are kept,
// and takes the largest sum, which is a draw from their softmax. A token's noise depends only on the draw's
// key and on the token. So a change in the last bits of the logits almost never changes the choice.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "megatrain/core/pack.hpp"
#include "megatrain/core/random.hpp"
#include "megatrain/ops/log_sum_exp.hpp"

namespace megatrain::detail {

/// The numbers of a `Sampling`. They lie in device memory, so that one CUDA graph serves any values.
struct SamplingRule {
  float repetition_penalty = 1;
  float temperature = 1;  // It is 0 for greedy choices.
  float top_p = 1;
  float min_p = 0;
  Token top_k = 0;       // It is 0 if all tokens are kept.
  Token vocabulary = 0;  // Only the tokens below it are chosen.
};

/// Asks for one token from one row of logits.
struct DrawRequest {
  std::uint64_t noise_key = 0;
  Token slot = -1;  // The sequence's row in `SamplingHistory`. A row with a negative slot is skipped.
};

struct DrawnToken {
  Token token = 0;
  float log_probability = 0;  // It is that of the logits as they were given, and NaN if they are not finite.
};

/// What sampling remembers of each sequence. A draw enters its token in both.
struct SamplingHistory {
  DeviceView<Token> last_tokens{};
  /// Each row has a bit for each token id, which is set if the sequence has that token. It is kept only if
  /// there is a repetition penalty.
  Matrix<std::uint8_t> seen{};

  MEGATRAIN_HOST_DEVICE void mark_seen(Token slot, Token token) const {
    seen(slot, token / 8) |= static_cast<std::uint8_t>(1U << static_cast<unsigned>(token % 8));
  }
};

inline constexpr float minus_infinity = -std::numeric_limits<float>::infinity();

/// Maps floats to integers of the same order, between which a bisection ends after 32 steps.
MEGATRAIN_HOST_DEVICE inline std::uint32_t ordered_bits(float value) {
  const auto bits = bit_cast<std::uint32_t>(value);
  return (bits >> 31U) != 0 ? ~bits : bits | 0x80000000U;
}

MEGATRAIN_HOST_DEVICE inline float from_ordered_bits(std::uint32_t ordered) {
  return bit_cast<float>((ordered >> 31U) != 0 ? ordered & 0x7FFFFFFFU : ~ordered);
}

/// Standard Gumbel noise from 64 random bits. It lies between -2.9 and 28.5.
MEGATRAIN_HOST_DEVICE inline float gumbel_noise(std::uint64_t bits) {
  // The large values come from a uniform number near 0, where a float is fine enough for unlikely tokens.
  const float uniform = (static_cast<float>(static_cast<std::int64_t>(bits >> 24U)) + 0.5F) * 0x1p-40F;
  return -logf(-log1pf(-fminf(uniform, 0x1.FFFFFEp-1F)));
}

/// One row of logits, after the repetition penalty, as one member of a team sees it. The member has every
/// `team.size()`-th pack. It holds its few largest logits in registers, and most thresholds lie above the
/// rest, so most steps of a bisection read no memory. All members must make the same calls.
template <class Team>
class LogitRow {
 public:
  MEGATRAIN_HOST_DEVICE LogitRow(Team& team, Matrix<const float> logits, const std::uint8_t* seen,
                                 const SamplingRule& rule)
      : team_(team),
        logits_(logits.slice_cols(0, rule.vocabulary)),
        seen_(seen),
        penalty_(rule.repetition_penalty),
        temperature_(rule.temperature) {
    for (float& value : own_largest_.lanes) value = minus_infinity;
    for (Index col = first_col(); col < logits_.cols; col += col_step()) {
      const Pack<> values = read(col);
      MEGATRAIN_DETAIL_UNROLL
      for (int i = 0; i < pack_size; ++i) note(values[i]);
    }
    largest_ = team.max(own_largest_[0]);
    largest_not_held_ = team.max(own_largest_[held - 1]);
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE float largest() const { return largest_; }

  /// What a threshold is measured by: the number of the tokens that reach it, or their probability.
  enum class Measure : std::uint8_t { count, probability };

  /// Measures the tokens that reach `threshold`. The likeliest token's probability counts as 1.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE float total(Measure measure, float threshold) const {
    const bool holds_all = own_largest_[held - 1] < threshold;
    return team_.sum(holds_all ? held_total(measure, threshold) : stored_total(measure, threshold));
  }

  /// Returns the highest threshold from `lowest` on whose `total` is at least `wanted`.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE float highest_threshold(Measure measure, float wanted,
                                                              float lowest) const {
    std::uint32_t low = ordered_bits(lowest);
    std::uint32_t high = ordered_bits(largest_);
    while (low < high) {
      const std::uint32_t middle = high - (high - low) / 2;
      const float threshold = from_ordered_bits(middle);
      // The logits in registers give a lower bound, which is exact if no other logit reaches the threshold.
      float reached = team_.sum(held_total(measure, threshold));
      if (reached < wanted && threshold <= largest_not_held_) reached = total(measure, threshold);
      if (reached >= wanted) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return from_ordered_bits(low);
  }

  /// Draws one of the tokens that reach `threshold`. Without a temperature it takes the first of them.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Token draw(float threshold, Random noise) const {
    float best_score = minus_infinity;
    Index best_token = 0;
    const Index end = own_largest_[0] >= threshold ? logits_.cols : 0;
    for (Index col = first_col(); col < end; col += col_step()) {
      const Pack<> values = read(col);
      MEGATRAIN_DETAIL_UNROLL
      for (int i = 0; i < pack_size; ++i) {
        if (values[i] < threshold) continue;
        const float score = temperature_ > 0 ? scaled(values[i]) + gumbel_noise(noise.bits(col + i)) : 0;
        if (score > best_score) {
          best_score = score;
          best_token = col + i;
        }
      }
    }
    // A second reduction finds the lowest token with the best score. A float holds its id exactly.
    const bool is_best = best_score >= team_.max(best_score);
    return static_cast<Token>(-team_.max(is_best ? -static_cast<float>(best_token) : minus_infinity));
  }

 private:
  static constexpr int held = 4;
  static_assert(pack_size == 8, "one byte of SamplingHistory::seen must cover one pack");

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index first_col() const { return team_.rank() * pack_size; }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index col_step() const { return team_.size() * pack_size; }

  /// Lanes past the row's end are minus infinity.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Pack<> read(Index col) const {
    Pack<> values = load(logits_, 0, col);
    const unsigned seen = penalty_ != 1 ? seen_[col / pack_size] : 0U;
    if (seen == 0 && col + pack_size <= logits_.cols) return values;
    MEGATRAIN_DETAIL_UNROLL
    for (int i = 0; i < pack_size; ++i) {
      if ((seen >> static_cast<unsigned>(i) & 1U) != 0)
        values[i] = values[i] < 0 ? values[i] * penalty_ : values[i] / penalty_;
      if (col + i >= logits_.cols) values[i] = minus_infinity;
    }
    return values;
  }

  /// Inserts a logit into `own_largest_`, if it belongs there.
  MEGATRAIN_HOST_DEVICE void note(float value) {
    if (!(value > own_largest_[held - 1])) return;
    MEGATRAIN_DETAIL_UNROLL
    for (int i = 0; i < held; ++i) {
      const float larger = fmaxf(own_largest_[i], value);
      value = fminf(own_largest_[i], value);
      own_largest_[i] = larger;
    }
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE float scaled(float logit) const {
    return (logit - largest_) / temperature_;
  }

  template <int N>
  [[nodiscard]] MEGATRAIN_HOST_DEVICE float pack_total(const Pack<float, N>& values, Measure measure,
                                                       float threshold) const {
    float sum = 0;
    MEGATRAIN_DETAIL_UNROLL
    for (int i = 0; i < N; ++i) {
      if (values[i] >= threshold) sum += measure == Measure::count ? 1 : expf(scaled(values[i]));
    }
    return sum;
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE float held_total(Measure measure, float threshold) const {
    return pack_total(own_largest_, measure, threshold);
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE float stored_total(Measure measure, float threshold) const {
    float sum = 0;
    for (Index col = first_col(); col < logits_.cols; col += col_step())
      sum += pack_total(read(col), measure, threshold);
    return sum;
  }

  Team& team_;
  Matrix<const float> logits_;
  const std::uint8_t* seen_;
  float penalty_;
  float temperature_;
  Pack<float, held> own_largest_{};  // In falling order.
  float largest_ = 0;
  float largest_not_held_ = 0;  // No member has a larger logit outside its registers.
};

struct DrawTokens {
  static constexpr int team_size = 1024;
  static constexpr Index bytes_per_element = 8;

  DeviceView<DrawnToken> drawn;
  Matrix<const float> logits;
  DeviceView<const DrawRequest> requests;
  const SamplingRule* shared_rule;
  SamplingHistory history;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index row) const {
    using Measure = typename LogitRow<Team>::Measure;
    const DrawRequest request = requests[row];
    if (request.slot < 0) return;
    const SamplingRule rule = *shared_rule;

    // 1. The model's own distribution gives the log-probability that is reported.
    const Matrix<const float> own_logits = logits.slice_rows(row, 1);
    const float log_normalizer = log_sum_exp(team, own_logits, 1.0F);

    // 2. Each filter raises the threshold that a token's logit must reach. The first only saves work: the
    //    noise spans less than 32, so it cannot lift a token that lies further below the likeliest one.
    const LogitRow<Team> candidates(team, own_logits, &history.seen(request.slot, 0), rule);
    float threshold = candidates.largest() - 32 * rule.temperature;
    if (rule.temperature > 0) {
      if (rule.top_k > 0)
        threshold = candidates.highest_threshold(Measure::count, static_cast<float>(rule.top_k), threshold);
      if (rule.top_p < 1) {
        const float wanted = rule.top_p * candidates.total(Measure::probability, threshold);
        threshold = candidates.highest_threshold(Measure::probability, wanted, threshold);
      }
      if (rule.min_p > 0)
        threshold = fmaxf(threshold, candidates.largest() + rule.temperature * logf(rule.min_p));
    }

    // 3. Draw. That ends in a reduction, so all members have read the history before one of them writes it.
    const Token token = candidates.draw(threshold, Random(request.noise_key));
    if (team.rank() != 0) return;
    drawn[row] = {token, own_logits(0, token) - log_normalizer};
    history.last_tokens[request.slot] = token;
    if (rule.repetition_penalty != 1) history.mark_seen(request.slot, token);
  }
};

/// Draws a token from each row of `logits`. `rule` has one element. No two requests may have the same slot.
template <class Stream>
void draw_tokens(Stream& stream, DeviceView<DrawnToken> drawn, Matrix<const float> logits,
                 DeviceView<const DrawRequest> requests, DeviceView<const SamplingRule> rule,
                 const SamplingHistory& history) {
  require(logits.cols <= Index{1} << 24, "sampling takes a vocabulary of at most 2^24, not ", logits.cols);
  stream.for_each_row(logits.rows, logits.cols, DrawTokens{drawn, logits, requests, rule.data, history});
}

}  // namespace megatrain::detail
