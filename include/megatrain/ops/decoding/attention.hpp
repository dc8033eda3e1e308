// The attention of a decoding step: each row's queries attend to its sequence's keys and values in the cache.
// core/decoding_attention.hpp describes how a row's keys are split.
//
// The portable kernel splits a row by that row's length alone, so its result does not depend on the batch.
// The fused kernel, for bf16, splits more finely the fewer rows there are.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "megatrain/core/decoding_attention.hpp"
#include "megatrain/core/pass_cache.hpp"
#include "megatrain/core/scratch.hpp"

namespace megatrain {

/// The cached keys and values of one layer. Each has its heads side by side, and they may overlap.
template <class T>
struct CachedHeads {
  CachedRows<T> keys{};
  CachedRows<T> values{};

  /// Takes them from a pass's cache.
  static CachedHeads take(PassCache& cache, const AttentionShape& shape) {
    const CachedRows<T> both = cache.rows<T>(shape.kv_width() + shape.value_width(), shape.window);
    return {both.slice_cols(0, shape.kv_width()), both.slice_cols(shape.kv_width(), shape.value_width())};
  }
};

namespace detail {

/// A team takes one split of one head. It goes through the keys eight at a time, with a running softmax.
template <class T>
struct AttendToSplit {
  static constexpr int team_size = 32;

  DecodingAttention<T> call;

  /// Returns one head's part of a token's cached row.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Matrix<T> head_row(const CachedRows<T>& rows, Index size, Index row,
                                                         Index head, int position) const {
    return rows.row(call.slots[row], position).slice_cols(head / call.group_heads() * size, size);
  }

  template <class Team>
  MEGATRAIN_HOST_DEVICE float score(Team& team, Index row, Index head, int position) const {
    const Matrix<const T> query = call.queries.slice_cols(head * call.key_size, call.key_size);
    const Matrix<T> key = head_row(call.keys, call.key_size, row, head, position);
    float sum = 0;
    for (Index col = team.rank() * pack_size; col < key.cols; col += team.size() * pack_size)
      sum += total(product(load(query, row, col), load(key, 0, col)));
    return team.sum(sum) * call.score_scale;
  }

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index split_row) const {
    const auto split = static_cast<int>(split_row % call.most_splits);
    const Index head = split_row / call.most_splits % call.heads;
    const Index row = split_row / call.most_splits / call.heads;
    const VisibleKeys seen = call.visible(row);
    if (split >= seen.splits) return;
    const Index first_col = team.rank() * pack_size;
    const Index col_step = team.size() * pack_size;
    for (Index col = first_col; col < call.value_size; col += col_step)
      store(call.split_sums, split_row, col, Pack<>{});

    float largest = lowest_float;
    float factors = 0;
    const int end = seen.split_end(split);
    for (int first = greater(seen.split_begin(split), seen.first); first < end; first += pack_size) {
      // 1. The new scores may raise the largest one, which shrinks all that has been summed.
      const int count = lesser(pack_size, end - first);
      const float largest_before = largest;
      Pack<> weights{};
      MEGATRAIN_DETAIL_NO_UNROLL
      for (int i = 0; i < count; ++i) {
        weights[i] = score(team, row, head, first + i);
        largest = fmaxf(largest, weights[i]);
      }
      for (int i = 0; i < pack_size; ++i) weights[i] = i < count ? expf(weights[i] - largest) : 0;
      const float shrink = expf(largest_before - largest);
      factors = factors * shrink + total(weights);

      // 2. Each member adds its columns of the values.
      for (Index col = first_col; col < call.value_size; col += col_step) {
        Pack<> sums = scaled(load(call.split_sums, split_row, col), shrink);
        MEGATRAIN_DETAIL_NO_UNROLL
        for (int i = 0; i < count; ++i) {
          const Matrix<T> value = head_row(call.values, call.value_size, row, head, first + i);
          sums = added(sums, scaled(load(value, 0, col), weights[i]));
        }
        store(call.split_sums, split_row, col, sums);
      }
    }
    if (team.rank() > 0) return;
    call.split_scales(split_row, 0) = largest;
    call.split_scales(split_row, 1) = factors;
  }
};

/// Merges the splits of each head into its output. The launch has a row for each row of the step and head.
template <class T>
struct MergeSplits {
  DecodingAttention<T> call;
  int least_splits;  // The output of a row with fewer splits has been set already.

  MEGATRAIN_HOST_DEVICE void operator()(Index row_and_head, Index col) const {
    const Index row = row_and_head / call.heads;
    const Index head = row_and_head % call.heads;
    const int splits = call.visible(row).splits;
    if (splits < least_splits) return;
    const Index first = call.split_row(row, head, 0);
    float largest = lowest_float;
    for (int split = 0; split < splits; ++split)
      largest = fmaxf(largest, call.split_scales(first + split, 0));
    Pack<> sums{};
    float factors = 0;
    for (int split = 0; split < splits; ++split) {
      const float shrink = expf(call.split_scales(first + split, 0) - largest);
      factors += shrink * call.split_scales(first + split, 1);
      // The rows of the sums are padded to whole packs, so these loads need no branch and can overlap.
      sums = added(sums, scaled(load_as<on_gpu>(call.split_sums, first + split, col), shrink));
    }
    call.set_output(row, head, col, sums, largest, factors);
  }
};

/// Takes the memory for the splits of `heads` heads, in all rows together.
template <class T>
void take_split_memory(Scratch& scratch, DecodingAttention<T>& call, Index heads) {
  call.split_sums = scratch.matrix<float>(heads, round_up(call.value_size, pack_size));
  call.split_scales = scratch.matrix<float>(heads, 2);
}

template <class Stream, class T>
void merge_splits(Stream& stream, const DecodingAttention<T>& call, int least_splits) {
  for_each_pack(stream, call.out.rows * call.heads, call.value_size, MergeSplits<T>{call, least_splits});
}

/// The widest keys and values that the fused kernel takes are those of DeepSeek's latent.
inline constexpr int widest_decoding_key = 576;
inline constexpr int widest_decoding_value = 512;

template <class Stream>
bool fuses_decoding(const Stream& stream, const DecodingAttention<bf16>& call) {
  const auto as_matrix = [](const CachedRows<bf16>& rows) {
    return Matrix<bf16>(rows.data, 1, rows.cols, rows.row_stride | rows.block_stride);
  };
  return can_fuse(stream, call.queries, call.out, as_matrix(call.keys), as_matrix(call.values)) &&
         call.key_size % pack_size == 0 && call.key_size <= widest_decoding_key &&
         call.value_size % pack_size == 0 && call.value_size <= widest_decoding_value &&
         call.keys.page_tokens % key_tile == 0 && call.keys.row_stride == call.values.row_stride;
}

/// Queues the fused kernel, and the merging of its splits if there can be any.
template <class Stream>
void run_fused_decoding(Stream& stream, const DecodingAttention<bf16>& call) {
  const int size = greater(call.key_size, call.value_size);
  if (size <= 64) {
    stream.run_fused(FusedDecodingAttention<64, 64>{call});
  } else if (size <= 128) {
    stream.run_fused(FusedDecodingAttention<128, 128>{call});
  } else if (size <= 256) {
    stream.run_fused(FusedDecodingAttention<256, 256>{call});
  } else {
    stream.run_fused(FusedDecodingAttention<widest_decoding_key, widest_decoding_value>{call});
  }
  if (call.most_splits > 1) merge_splits(stream, call, 2);
}

/// Chooses the splits for the fused kernel, and takes their memory. No row sees more than `most_keys`.
inline void split_for_fused_decoding(Scratch& scratch, DecodingAttention<bf16>& call, Index most_keys) {
  constexpr Index most_blocks = 4096;
  constexpr Index block_keys = 64;  // A block's warps take so many at once.
  const Index row_blocks = call.kv_heads * ceil_div(call.group_heads(), decoding_block_heads);
  const Index unsplit_blocks = call.out.rows * row_blocks;
  const Index finest_splits = std::min<Index>(ceil_div(most_keys, block_keys), 64);

  // Few rows fill the GPU only in short splits. Among many rows, splits serve only to share out a long one.
  const Index least_keys = std::min<Index>(round_up(unsplit_blocks, block_keys), 1024);
  const Index splits =
      std::min({finest_splits, ceil_div(most_keys, least_keys), most_blocks / unsplit_blocks});
  call.least_split_keys = static_cast<int>(least_keys);
  call.most_splits = static_cast<int>(std::max<Index>(splits, 1));
  // This bound on the splits of all rows never falls as rows are added, so fewer never need more scratch.
  take_split_memory(scratch, call,
                    call.heads * std::min(call.out.rows * finest_splits, most_blocks / row_blocks));
}

template <class Stream, class T>
void run_portable_decoding(Stream& stream, Scratch scratch, DecodingAttention<T> call) {
  call.most_splits = 4;
  const Index split_rows = call.out.rows * call.heads * call.most_splits;
  take_split_memory(scratch, call, split_rows);
  stream.for_each_row(split_rows, call.key_size + call.value_size, AttendToSplit<T>{call});
  merge_splits(stream, call, 1);
}

template <class T>
DecodingAttention<T> decoding_call(const AttentionShape& shape, const CachedSamples& samples, Matrix<T> out,
                                   ConstMatrix<T> queries, const CachedHeads<T>& cached,
                                   ConstMatrix<T> sinks) {
  check_attention(shape);
  require(samples.starts.empty() && samples.count() == out.rows && queries.rows == out.rows,
          "attend_to_cache: it takes a decoding step, with one row for each sequence");
  require(queries.cols == shape.query_width() && out.cols == shape.output_width() &&
              cached.keys.cols == shape.kv_width() && cached.values.cols == shape.value_width(),
          "attend_to_cache: the matrices' widths do not fit the heads");
  return {.out = out,
          .queries = queries,
          .keys = cached.keys,
          .values = cached.values,
          .sinks = sinks,
          .slots = samples.slots,
          .positions = samples.positions,
          .heads = static_cast<int>(shape.heads),
          .kv_heads = static_cast<int>(shape.kv_heads),
          .key_size = static_cast<int>(shape.head_size),
          .value_size = static_cast<int>(shape.value_head_size()),
          .window = static_cast<int>(shape.window),
          .score_scale = shape.scale()};
}

}  // namespace detail

/// Sets `out` in a decoding step. The cache must already have each row's own key and value. `sinks` has a
/// score for each head, or is empty. The output of a padding row is zero.
template <class Stream, class T>
void attend_to_cache(Stream& stream, Scratch scratch, const AttentionShape& shape,
                     const CachedSamples& samples, Matrix<T> out, ConstMatrix<T> queries,
                     const CachedHeads<T>& cached, ConstMatrix<T> sinks = {}) {
  detail::DecodingAttention<T> call = detail::decoding_call(shape, samples, out, queries, cached, sinks);
  if constexpr (detail::MayFuse<Stream, T>) {
    if (detail::fuses_decoding(stream, call)) {
      const Index most_keys =
          std::min(shape.window > 0 ? shape.window : samples.max_length, samples.max_length);
      detail::split_for_fused_decoding(scratch, call, most_keys);
      detail::run_fused_decoding(stream, call);
      return;
    }
  }
  detail::run_portable_decoding(stream, scratch, call);
}

}  // namespace megatrain
