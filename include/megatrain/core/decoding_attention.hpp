// How the attention of a decoding step is described to its kernels. ops/decoding/attention.hpp has the
// portable ones, and cuda/decoding_attention.cuh the fused one.
//
// Each row has one query for each head, which attends to its sequence's keys in the cache. A few rows would
// leave a GPU idle, so a row's keys are cut into *splits*, which are attended to apart and then merged.
#pragma once

#include <cmath>

#include "megatrain/core/cache.hpp"
#include "megatrain/core/fused_kernel.hpp"
#include "megatrain/core/math.hpp"

namespace megatrain::detail {

/// Splits begin at multiples of so many positions. Such a *key tile* lies in one page, or in one turn of a
/// ring, wherever the fused kernel runs.
inline constexpr int key_tile = CachedSequences::fused_page_tokens;

/// The positions that one row sees, and how they are split.
struct VisibleKeys {
  int first = 0;
  int end = 0;
  int split_keys = 0;
  int splits = 1;  ///< Only so many of the call's splits have keys. A padding row has one, which is empty.

  /// The first split may begin before `first`.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE int split_begin(int split) const {
    return first / key_tile * key_tile + split * split_keys;
  }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE int split_end(int split) const {
    return lesser(split_begin(split + 1), end);
  }
};

template <class T>
struct DecodingAttention {
  Matrix<T> out;
  Matrix<const T> queries;
  CachedRows<T> keys;
  CachedRows<T> values;
  Matrix<const T> sinks;  ///< It has a score for each head, or is empty.
  DeviceView<const Token> slots;
  DeviceView<const Token> positions;
  int heads;
  int kv_heads;
  int key_size;
  int value_size;
  int window;
  float score_scale;
  int most_splits = 1;
  int least_split_keys = key_tile;
  // These two have a row for each row of the step, head and split: see `split_row`.
  Matrix<float> split_sums{};    ///< The sums of the values, each times exp(score - the largest score).
  Matrix<float> split_scales{};  ///< That largest score, and the sum of those factors.

  [[nodiscard]] MEGATRAIN_HOST_DEVICE int group_heads() const { return heads / kv_heads; }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index split_row(Index row, Index head, Index split) const {
    return (row * heads + head) * most_splits + split;
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE VisibleKeys visible(Index row) const {
    const int position = positions[row];
    if (slots[row] == no_slot) return {};
    VisibleKeys seen{.first = window > 0 ? greater(position + 1 - window, 0) : 0, .end = position + 1};
    const int tiles = (seen.end - seen.split_begin(0) + key_tile - 1) / key_tile;
    const int split_tiles = greater((tiles + most_splits - 1) / most_splits, least_split_keys / key_tile);
    seen.split_keys = split_tiles * key_tile;
    seen.splits = (tiles + split_tiles - 1) / split_tiles;
    return seen;
  }

  /// Sets one pack of a head's output, given what a split would hold that had all keys.
  MEGATRAIN_HOST_DEVICE void set_output(Index row, Index head, Index col, const Pack<>& sums, float largest,
                                        float factors) const {
    if (!sinks.empty()) factors += expf(static_cast<float>(sinks(0, head)) - largest);
    store(out.slice_cols(head * value_size, value_size), row, col,
          scaled(sums, factors > 0 ? 1 / factors : 0));
  }
};

/// A thread block of the fused kernel takes so many query heads, which share a key/value head.
inline constexpr int decoding_block_heads = 8;

/// Calls the fused kernel that is compiled for keys and values up to these sizes. It sets the output of a row
/// that has one split, and the splits of every other row.
template <int KeySize, int ValueSize>
struct FusedDecodingAttention {
  DecodingAttention<bf16> attention;

  /// A dry run does not know the sequences' lengths, so it leaves out the cache.
  [[nodiscard]] FusedCost cost() const {
    return {.bytes = 2 * attention.out.rows * (attention.queries.cols + attention.out.cols)};
  }
};

}  // namespace megatrain::detail
