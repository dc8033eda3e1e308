// Prepares the queries, keys and values of a decoding step, and writes the last two into the cache:
//
//   q <- growth(RoPE(q_norm(q)))        cache <- RoPE(k_norm(k)), v_norm(v)
//
// Training takes a kernel for each of these steps. A decoding step has so few rows that the launches would
// cost more than the work, so one kernel does it all. It rounds where those kernels do.
#pragma once

#include <cmath>
#include <optional>

#include "megatrain/ops/decoding/attention.hpp"
#include "megatrain/ops/norm.hpp"
#include "megatrain/ops/query_growth.hpp"
#include "megatrain/ops/rope.hpp"

namespace megatrain::detail {

/// An RMSNorm over one head, if it is `present`.
template <class T>
struct HeadNorm {
  bool present = false;
  Norm norm{};
  Matrix<const T> gain{};
};

/// RoPE's frequencies, as the host has computed them. A kernel would need several microseconds for that.
struct RopeTable {
  static constexpr int most_pairs = 256;

  int pairs = 0;
  bool interleaved = false;
  float amplitude = 1;
  /// It is 0 unless the frequencies are LongRoPE's, whose second set then follows the first. That set is for
  /// sequences that may grow longer than this.
  int longest_short_sequence = 0;
  Pack<double, most_pairs> turns_per_position{};
  RopeGrid grid{};

  static RopeTable of(const std::optional<Rope>& rope, Index head_size) {
    if (!rope) return {};
    check_rope(*rope, head_size);
    const Index pairs = rope->turned(head_size) / 2;
    require(pairs <= most_pairs, "rope: a decoding step turns at most ", 2 * most_pairs,
            " elements of a head, not ", 2 * pairs);
    require(!rope->grid.repeats_frequencies(), "rope: a decoding step cannot turn by rows and columns alone");
    const bool has_two_sets = rope->scaling == RopeScaling::longrope;
    RopeTable table{.pairs = static_cast<int>(pairs),
                    .interleaved = rope->interleaved,
                    .amplitude = static_cast<float>(rope->amplitude),
                    .longest_short_sequence = has_two_sets ? static_cast<int>(rope->original_length) : 0,
                    .grid = rope->grid};
    for (int i = 0; i < (has_two_sets ? 2 : 1) * table.pairs; ++i)
      table.turns_per_position[i] = rope->frequency(i % pairs, 2 * pairs, i >= pairs) / full_turn;
    return table;
  }
};

/// A team takes one head of one row: first come the query heads, then the key heads, then the value heads.
/// Each member takes pairs of elements, of which RoPE turns the first `rope.pairs`.
template <class T>
struct PrepareNewHeads {
  static constexpr int team_size = 32;
  static constexpr Index bytes_per_element = 4;

  Matrix<T> qkv;
  CachedHeads<T> cached;
  CachedSamples samples;
  int heads;
  int kv_heads;
  int head_size;
  HeadNorm<T> q_norm;
  HeadNorm<T> k_norm;
  HeadNorm<T> v_norm;
  QueryGrowth growth;
  RopeTable rope;
  Matrix<const Token> grid_positions{};  ///< RoPE may take these in place of the positions in the cache.

  MEGATRAIN_HOST_DEVICE static float rounded(float value) {
    return static_cast<float>(static_cast<T>(value));
  }

  template <class Team>
  MEGATRAIN_HOST_DEVICE float inverse_rms(Team& team, const T* head, float epsilon) const {
    float squares = 0;
    for (Index i = team.rank(); i < head_size; i += team.size())
      squares += static_cast<float>(head[i]) * static_cast<float>(head[i]);
    return 1 / sqrtf(team.sum(squares) / static_cast<float>(head_size) + epsilon);
  }

  /// Returns element `i` of a head behind its norm.
  MEGATRAIN_HOST_DEVICE static float normalized(const T* head, int i, const HeadNorm<T>& norm, float scale) {
    const auto value = static_cast<float>(head[i]);
    if (!norm.present) return value;
    const float gain = norm.gain.empty() ? 0 : static_cast<float>(norm.gain(0, i));
    return rounded(value * scale * (gain + norm.norm.gain_offset));
  }

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index row_and_head) const {
    // 1. The team finds its head, and where that goes.
    const int row_heads = heads + 2 * kv_heads;
    const int row = static_cast<int>(row_and_head) / row_heads;
    const int head = static_cast<int>(row_and_head) % row_heads;
    const Token slot = samples.slots[row];
    const Token position = samples.positions[row];
    if (slot == no_slot) return;
    const bool is_query = head < heads;
    const bool is_value = head >= heads + kv_heads;
    T* const from = &qkv(row, Index{head} * head_size);
    const CachedRows<T>& rows = is_value ? cached.values : cached.keys;
    T* const to =
        is_query ? from : &rows.row(slot, position)(0, Index{(head - heads) % kv_heads} * head_size);

    // 2. It finds the factors that all elements share.
    const HeadNorm<T>& kv_norm = is_value ? v_norm : k_norm;
    const HeadNorm<T>& norm = is_query ? q_norm : kv_norm;
    const float scale = norm.present ? inverse_rms(team, from, norm.norm.epsilon) : 1;
    const float grown = is_query && growth.rate != 0 ? growth.factor(position) : 1;
    const bool is_long =
        rope.longest_short_sequence > 0 && samples.final_lengths[slot] > rope.longest_short_sequence;
    const int turned_pairs = is_value ? 0 : rope.pairs;
    const bool on_grid = rope.grid.reads(grid_positions);

    // 3. Each member reads a pair before it writes that pair, so the queries can stay where they are.
    for (auto pair = static_cast<int>(team.rank()); 2 * pair < head_size;
         pair += static_cast<int>(team.size())) {
      const bool in_halves = pair < turned_pairs && !rope.interleaved;
      const int first = in_halves ? pair : 2 * pair;
      const int second = in_halves ? pair + turned_pairs : lesser(first + 1, head_size - 1);
      float a = normalized(from, first, norm, scale);
      float b = normalized(from, second, norm, scale);
      if (pair < turned_pairs) {
        const Token turned_by = on_grid ? grid_positions(row, rope.grid.axis(pair, rope.pairs)) : position;
        const float angle =
            angle_of_turns(turned_by * rope.turns_per_position[pair + (is_long ? rope.pairs : 0)]);
        const float cos = rope.amplitude * cosf(angle);
        const float sin = rope.amplitude * sinf(angle);
        const float turned_a = a * cos - b * sin;
        b = rounded(b * cos + a * sin);
        a = rounded(turned_a);
      }
      to[first] = static_cast<T>(a * grown);
      to[second] = static_cast<T>(b * grown);
    }
  }
};

}  // namespace megatrain::detail
