// The delta rule and Mamba-2 on states that lie in the cache, token by token.
//
// Both keep a matrix for each head, with a row s for each element of the head's output. The rows do not
// affect each other, and a token treats each alike, given its key k, its query q and that element v of its
// value:
//
//   the delta rule      s <- a s + strength (v - a s . k) k        output = s . q
//   Mamba-2             s <- a s + step v k                        output = s . q + skip v
//
// Training's chunks leave no state at the end of a packed sample. So a prefill runs this kernel too, with the
// rows in registers while it walks a prompt. A sequence's result then does not depend on where it is packed.
#pragma once

#include <cmath>

#include "megatrain/core/pass_cache.hpp"
#include "megatrain/ops/delta/shape.hpp"
#include "megatrain/ops/mamba/forward.hpp"

namespace megatrain::detail {

/// A team takes one row of one head's state of one sample.
template <class T>
struct Recur {
  static constexpr Index widest_state = 1024;
  /// A GPU gives a row of up to 128 elements four members, and a wider one a warp. The host gives it one.
  static constexpr int member_packs = on_gpu ? 4 : widest_state / pack_size;
  static constexpr bool fits_a_warp = true;
  static constexpr Index bytes_per_element = 0;  // A dry run leaves out the cache.

  CachedStates<float> states;  // The heads lie one below the other.
  CachedSamples samples;
  Matrix<T> out;
  Matrix<T> queries;
  Matrix<T> keys;
  Matrix<T> values;
  Matrix<float> log_decay;
  Matrix<float> strength;  // For Mamba-2 this is the step.
  Matrix<const T> skip;    // It is empty for the delta rule.
  int head_rows;
  int group_heads;  // So many heads share their keys and queries.

  /// Calls `use(number, col)` for each pack of the member.
  template <class Team, class Use>
  MEGATRAIN_HOST_DEVICE void for_own_packs(const Team& team, Use use) const {
    MEGATRAIN_DETAIL_UNROLL
    for (int number = 0; number < member_packs; ++number) {
      const Index col = (number * team.size() + team.rank()) * pack_size;
      if (col >= states.cols) return;
      use(number, col);
    }
  }

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index sample_and_row) const {
    const Index sample = sample_and_row / states.rows;
    const auto row = static_cast<int>(sample_and_row - sample * states.rows);
    const Index first_token = samples.first_token(sample);
    const Index end_token = samples.first_token(sample + 1);
    if (samples.slots[sample] == no_slot) {
      for (Index token = first_token + team.rank(); token < end_token; token += team.size())
        out(token, row) = T{};
      return;
    }
    const int head = row / head_rows;
    const Matrix<T> own_keys = keys.slice_cols(head / group_heads * states.cols, states.cols);
    const Matrix<T> own_queries = queries.slice_cols(head / group_heads * states.cols, states.cols);
    const Matrix<float> cached = states[samples.slots[sample]];
    const bool continues = samples.continues(sample);

    Pack<Pack<>, member_packs> state;
    for_own_packs(team, [&](int n, Index col) { state[n] = continues ? load(cached, row, col) : Pack<>{}; });
    for (Index token = first_token; token < end_token; ++token) {
      // 1. The state decays, and the delta rule reads what it holds for the key.
      const float decay = expf(log_decay(token, head));
      const auto value = static_cast<float>(values(token, row));
      Pack<Pack<>, member_packs> key;
      float held = 0;
      for_own_packs(team, [&](int n, Index col) {
        key[n] = load(own_keys, token, col);
        state[n] = scaled(state[n], decay);
        held += total(product(state[n], key[n]));
      });
      const float written = strength(token, head) * (skip.empty() ? value - team.sum(held) : value);

      // 2. The token writes along its key, and reads along its query.
      float read = 0;
      for_own_packs(team, [&](int n, Index col) {
        state[n] = added(state[n], scaled(key[n], written));
        read += total(product(state[n], load(own_queries, token, col)));
      });
      read = team.sum(read) + (skip.empty() ? 0 : static_cast<float>(skip(0, head)) * value);
      if (team.rank() == 0) out(token, row) = static_cast<T>(read);
    }
    for_own_packs(team, [&](int n, Index col) { store(cached, row, col, state[n]); });
  }
};

template <class Stream, class T>
void recur(Stream& stream, const Recur<T>& kernel) {
  require(kernel.states.cols <= kernel.widest_state, "a recurrence cannot generate with keys of more than ",
          kernel.widest_state, " elements, but has ", kernel.states.cols);
  stream.for_each_row(kernel.samples.count() * kernel.states.rows, kernel.states.cols, kernel);
}

/// Sets `out`, and takes the heads' states from the cache.
template <class Stream, class T>
void cached_delta_rule(Stream& stream, PassCache& cache, const DeltaShape& shape, const Sequences& sequences,
                       Matrix<T> out, const DeltaInputs<T>& in) {
  recur(stream, Recur<T>{.states = cache.states<float>(shape.value_width(), shape.key_size),
                         .samples = cache.samples(sequences),
                         .out = out,
                         .queries = in.q,
                         .keys = in.k,
                         .values = in.v,
                         .log_decay = in.log_decay,
                         .strength = in.strength,
                         .skip = {},
                         .head_rows = static_cast<int>(shape.value_size),
                         .group_heads = static_cast<int>(shape.value_heads / shape.key_heads)});
}

/// Sets `y`, and takes the heads' states from the cache.
template <class Stream, class T>
void cached_mamba_scan(Stream& stream, PassCache& cache, const MambaShape& shape, const Sequences& sequences,
                       Matrix<T> y, const MambaInputs<T>& in, ConstMatrix<T> skip) {
  recur(stream, Recur<T>{.states = cache.states<float>(shape.width(), shape.state_size),
                         .samples = cache.samples(sequences),
                         .out = y,
                         .queries = in.c,
                         .keys = in.b,
                         .values = in.x,
                         .log_decay = in.log_decay,
                         .strength = in.step,
                         .skip = skip,
                         .head_rows = static_cast<int>(shape.head_size),
                         .group_heads = static_cast<int>(shape.heads / shape.groups)});
}

}  // namespace megatrain::detail
