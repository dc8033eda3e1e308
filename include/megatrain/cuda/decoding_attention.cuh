// The fused kernel for the attention of a decoding step: see core/decoding_attention.hpp.
//
// Its time is that of reading the cache, so it reads each key and value once for eight query heads, straight
// into registers. A thread block takes one split of one row, and its warps take turns at the key tiles, each
// with a running softmax of its own. They meet only at the end. Tensor cores compute the transposes
//
//   scores^T = K Q^T   (16 keys x 8 heads)        sums^T += V^T P^T   (a head's elements x 8 heads)
//
// because their right factor is the narrow one. A sum may take its terms in any order, and the rows of the
// sums may lie in any order. So each lane reads 16 neighbouring bytes, whatever places those have in a tile.
#pragma once

#include <cstdint>

#include "megatrain/core/decoding_attention.hpp"
#include "megatrain/cuda/fused_launch.cuh"
#include "megatrain/cuda/warp_lanes.cuh"

namespace megatrain::detail {

template <int KeySize, int ValueSize>
class DecodingBlock {
 public:
  using Call = FusedDecodingAttention<KeySize, ValueSize>;

  static constexpr int warps = 4;
  static constexpr int threads = 32 * warps;
  static constexpr int blocks_per_multiprocessor = ValueSize <= 128 ? 4 : 2;

  // A warp's load covers 32 elements of 8 keys, or 64 elements of 4 values. Each such width is a *stretch*.
  static constexpr int key_stretches = KeySize / 32;
  static constexpr int value_stretches = ValueSize / 64;

  struct Shared {
    uint4 queries[key_stretches][32];  // Each lane has one pack for each stretch.
    // The padding spreads the heads over the banks.
    alignas(16) float sums[warps][decoding_block_heads][ValueSize + 4];
    float largest[warps][decoding_block_heads];
    float factors[warps][decoding_block_heads];
  };

  static Index count(const Call& call) {
    const DecodingAttention<bf16>& attention = call.attention;
    return attention.most_splits * attention.out.rows * attention.kv_heads * group_blocks(attention);
  }

  /// Later splits, which are often empty, come last in the grid.
  __device__ DecodingBlock(const Call& call, Shared& shared) : call_(call.attention), shared_(shared) {
    const int blocks = group_blocks(call_);
    const auto rows = static_cast<int>(call_.out.rows);
    const auto block = static_cast<int>(blockIdx.x);
    const int first_in_group = block % blocks * decoding_block_heads;
    kv_head_ = block / blocks % call_.kv_heads;
    row_ = block / blocks / call_.kv_heads % rows;
    split_ = block / blocks / call_.kv_heads / rows;
    first_head_ = kv_head_ * call_.group_heads() + first_in_group;
    heads_ = lesser(call_.group_heads() - first_in_group, int{decoding_block_heads});
  }

  __device__ void run() {
    // 1. The block finds its keys. It looks up each warp's first tile while the queries are on their way.
    const Token slot = call_.slots[row_];
    const VisibleKeys seen = call_.visible(row_);
    if (split_ >= seen.splits) return;
    const int end = seen.split_end(split_);
    int tile = seen.split_begin(split_) + warp_ * key_tile;
    const bf16* rows = tile < end ? call_.keys.row(slot, tile).data : nullptr;
    share_queries();

    // 2. Each warp attends to its tiles. It looks up the next one while this one is on its way.
    for (; tile < end; tile += warps * key_tile) {
      const KeyTile current{.rows = rows, .first = seen.first - tile, .end = end - tile};
      Keys keys = load_keys(current, 0);
      Values values = load_values(current, 0);
      if (tile + warps * key_tile < end) rows = call_.keys.row(slot, tile + warps * key_tile).data;

      float scores[4] = {};
#pragma unroll
      for (int stretch = 0; stretch < key_stretches; stretch += held_key_stretches) {
        if (stretch > 0) keys = load_keys(current, stretch);
        add_scores(scores, keys, stretch);
      }
      const Weights weights = advance_softmax(current, scores);
#pragma unroll
      for (int stretch = 0; stretch < value_stretches; stretch += held_value_stretches) {
        if (stretch > 0) values = load_values(current, stretch);
        add_values(values, weights, stretch);
      }
    }

    // 3. The warps' results are merged.
    share_sums();
    __syncthreads();
    merge_warps(seen.splits == 1);
  }

 private:
  // A warp has so many stretches in its registers at once, which is all of them unless heads are very wide.
  static constexpr int held_key_stretches = KeySize <= 256 ? key_stretches : 3;
  static constexpr int held_value_stretches = ValueSize <= 256 ? value_stretches : 2;
  static_assert(key_stretches % held_key_stretches == 0 && value_stretches % held_value_stretches == 0);

  /// The cached rows of 16 tokens, of which the query sees those from `first` to before `end`.
  struct KeyTile {
    const bf16* rows;
    int first;
    int end;

    [[nodiscard]] __device__ bool sees(int token) const { return token >= first && token < end; }
  };

  /// A lane has a pack of each stretch for the keys `quad_` and `quad_ + 8`.
  struct Keys {
    uint4 packs[held_key_stretches][2];
  };

  /// A lane has a pack of each stretch for the values `2 member_`, `2 member_ + 1`, and those 8 further on.
  struct Values {
    Pack<uint4, 4> packs[held_value_stretches];
  };

  /// The softmax's numerators for the first and the last eight keys, as the right factor of a multiplication.
  struct Weights {
    std::uint32_t upper;
    std::uint32_t lower;
  };

  __host__ __device__ static int group_blocks(const DecodingAttention<bf16>& call) {
    return (call.group_heads() + decoding_block_heads - 1) / decoding_block_heads;
  }

  __device__ void share_queries() {
    const bf16* const query = &call_.queries(row_, Index{first_head_ + quad_} * call_.key_size);
    for (int stretch = warp_; stretch < key_stretches; stretch += warps) {
      const int col = 32 * stretch + pack_size * member_;
      shared_.queries[stretch][own_lane()] =
          load_or_zeros(query + col, quad_ < heads_ && col < call_.key_size);
    }
    __syncthreads();
  }

  // Rows that the query does not see may hold anything, so the next two functions read zeros in their place.

  [[nodiscard]] __device__ Keys load_keys(const KeyTile& tile, int first_stretch) const {
    Keys keys;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = quad_ + 8 * half;
      const bf16* const key =
          tile.rows + (token * static_cast<int>(call_.keys.row_stride) + kv_head_ * call_.key_size);
#pragma unroll
      for (int i = 0; i < held_key_stretches; ++i) {
        const int col = 32 * (first_stretch + i) + pack_size * member_;
        keys.packs[i][half] = load_or_zeros(key + col, tile.sees(token) && col < call_.key_size);
      }
    }
    return keys;
  }

  [[nodiscard]] __device__ Values load_values(const KeyTile& tile, int first_stretch) const {
    const bf16* const rows = tile.rows + (call_.values.data - call_.keys.data);
    Values values;
#pragma unroll
    for (int which = 0; which < 4; ++which) {
      const int token = 2 * member_ + which % 2 + 8 * (which / 2);
      const bf16* const value =
          rows + (token * static_cast<int>(call_.keys.row_stride) + kv_head_ * call_.value_size);
#pragma unroll
      for (int i = 0; i < held_value_stretches; ++i) {
        const int col = 64 * (first_stretch + i) + pack_size * quad_;
        values.packs[i][which] = load_or_zeros(value + col, tile.sees(token) && col < call_.value_size);
      }
    }
    return values;
  }

  /// A lane's scores are those of key `quad_` and then of key `quad_ + 8`, each for its two heads.
  __device__ void add_scores(float (&scores)[4], const Keys& keys, int first_stretch) const {
#pragma unroll
    for (int i = 0; i < held_key_stretches; ++i) {
      const uint4 query = shared_.queries[first_stretch + i][own_lane()];
      warp_multiply_add_packs(scores, keys.packs[i][0], keys.packs[i][1], query);
    }
  }

  /// Takes a tile's scores into the running softmax, and shrinks the sums to its new largest score.
  __device__ Weights advance_softmax(const KeyTile& tile, float (&scores)[4]) {
    const bool sees_upper = tile.sees(quad_);
    const bool sees_lower = tile.sees(quad_ + 8);
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const float upper = sees_upper ? scores[head] * call_.score_scale : lowest_float;
      const float lower = sees_lower ? scores[head + 2] * call_.score_scale : lowest_float;
      float largest = fmaxf(largest_[head], fmaxf(upper, lower));
#pragma unroll
      for (int bit = 4; bit < 32; bit *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(all_lanes, largest, bit));
      // Every tile has a key that is seen, so the others' factors come out as zero.
      scores[head] = fast_exp(upper - largest);
      scores[head + 2] = fast_exp(lower - largest);
      const float shrink = fast_exp(largest_[head] - largest);
      largest_[head] = largest;
      factors_[head] = factors_[head] * shrink + scores[head] + scores[head + 2];
#pragma unroll
      for (auto& sums : sums_) {
        sums[head] *= shrink;
        sums[head + 2] *= shrink;
      }
    }
    return {.upper = warp_transpose_quarter(round_pair(scores[0], scores[1])),
            .lower = warp_transpose_quarter(round_pair(scores[2], scores[3]))};
  }

  /// A word of a pack has two elements of one value, but the multiplication takes one element of two values.
  __device__ void add_values(const Values& values, const Weights& weights, int first_stretch) {
    constexpr unsigned first_elements = 0x5410;
    constexpr unsigned second_elements = 0x7632;
#pragma unroll
    for (int i = 0; i < held_value_stretches; ++i) {
      const auto words = bit_cast<Pack<PackWords<bf16>, 4>>(values.packs[i]);
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const std::uint32_t transposed[4] = {__byte_perm(words[0][word], words[1][word], first_elements),
                                             __byte_perm(words[0][word], words[1][word], second_elements),
                                             __byte_perm(words[2][word], words[3][word], first_elements),
                                             __byte_perm(words[2][word], words[3][word], second_elements)};
        warp_multiply_add(sums_[4 * (first_stretch + i) + word], transposed, weights.upper, weights.lower);
      }
    }
  }

  __device__ void share_sums() {
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      const int head = 2 * member_ + own;
      shared_.largest[warp_][head] = largest_[own];
      shared_.factors[warp_][head] = sum_over_lanes<4, 16>(factors_[own]);
#pragma unroll
      for (int i = 0; i < 4 * value_stretches; ++i) {
        const int col = 64 * (i / 4) + pack_size * quad_ + 2 * (i % 4);
        shared_.sums[warp_][head][col] = sums_[i][own];
        shared_.sums[warp_][head][col + 1] = sums_[i][own + 2];
      }
    }
  }

  /// Sets the heads' outputs if the block has all of the row's keys, and otherwise its split.
  __device__ void merge_warps(bool has_all_keys) const {
    constexpr int head_packs = ValueSize / pack_size;
    for (int i = own_thread(); i < heads_ * head_packs; i += threads) {
      const int head = i / head_packs;
      const int col = i % head_packs * pack_size;
      if (col >= call_.value_size) continue;
      float largest = lowest_float;
      for (const auto& of_warp : shared_.largest) largest = fmaxf(largest, of_warp[head]);
      Pack<> sums{};
      float factors = 0;
#pragma unroll
      for (int warp = 0; warp < warps; ++warp) {
        const float shrink = fast_exp(shared_.largest[warp][head] - largest);
        factors += shrink * shared_.factors[warp][head];
#pragma unroll
        for (int lane = 0; lane < pack_size; ++lane)
          sums[lane] += shrink * shared_.sums[warp][head][col + lane];
      }
      if (has_all_keys) {
        call_.set_output(row_, first_head_ + head, col, sums, largest, factors);
        continue;
      }
      const Index split_row = call_.split_row(row_, first_head_ + head, split_);
      store_as<true>(call_.split_sums, split_row, col, sums);
      if (col > 0) continue;
      call_.split_scales(split_row, 0) = largest;
      call_.split_scales(split_row, 1) = factors;
    }
  }

  const DecodingAttention<bf16>& call_;
  Shared& shared_;
  int warp_ = own_warp();
  // Four neighbouring lanes are a quad. A lane's results are for the heads `2 member_` and `2 member_ + 1`.
  int quad_ = own_lane() / 4;
  int member_ = own_lane() % 4;
  int row_;
  int split_;
  int kv_head_;
  int first_head_;
  int heads_;
  float largest_[2] = {lowest_float, lowest_float};
  float factors_[2] = {};  // These sums cover only the lane's own keys.
  // For each word of the lane's packs, these are the sums of its first element, and then of its second.
  float sums_[4 * value_stretches][4] = {};
};

template <int KeySize, int ValueSize>
struct FusedBlockFor<FusedDecodingAttention<KeySize, ValueSize>> {
  using Type = DecodingBlock<KeySize, ValueSize>;
};

}  // namespace megatrain::detail
