// Attention's heads in groups that share no key or value. Each group is an attention of its own, so running
// them in turn divides the workspace by their number.
#pragma once

#include <algorithm>
#include <vector>

#include "megatrain/ops/attention.hpp"
#include "megatrain/ops/cast.hpp"

namespace megatrain::detail {

struct HeadGroup {
  AttentionShape shape;
  Index query_col = 0;  ///< Where it starts among all queries or outputs,
  Index kv_col = 0;     ///< among all keys or values,
  Index sums_col = 0;   ///< and among each token's log sums.

  /// Log sums per token. Rounded up, so that every group's start on the 16 bytes that fused kernels ask for.
  [[nodiscard]] Index sums_width() const { return round_up(shape.heads, 4); }
  [[nodiscard]] Index sums_end() const { return sums_col + sums_width(); }

  template <class T>
  [[nodiscard]] Matrix<T> outputs(Matrix<T> all) const {
    return all.slice_cols(query_col, shape.query_width());
  }

  template <class T>
  [[nodiscard]] Qkv<T> inputs(const Qkv<T>& all) const {
    return {outputs(all.q), all.k.slice_cols(kv_col, shape.kv_width()),
            all.v.slice_cols(kv_col, shape.kv_width())};
  }

  /// The backend chooses their order, so a group's share is one stretch of memory and not some columns. `all`
  /// is as wide as the last group's `sums_end`.
  [[nodiscard]] Matrix<float> log_sums(Matrix<float> all) const {
    return {all.data + all.rows * sums_col, all.rows, shape.heads};
  }

  /// Room for the group's queries, keys and values alone, or for their gradients.
  template <class T>
  [[nodiscard]] Qkv<T> allocate(Scratch& scratch, Index tokens) const {
    return split_qkv(scratch.matrix<T>(tokens, shape.query_width() + 2 * shape.kv_width()), shape);
  }
};

/// At most `most` groups, of one size but for the last.
inline std::vector<HeadGroup> head_groups(const AttentionShape& shape, Index most) {
  check_attention(shape);
  const Index size = ceil_div(shape.kv_heads, most);
  const Index members = shape.heads / shape.kv_heads;
  std::vector<HeadGroup> groups;
  for (Index first = 0; first < shape.kv_heads; first += size) {
    const Index kv_heads = std::min(size, shape.kv_heads - first);
    groups.push_back(
        {.shape = {kv_heads * members, kv_heads, shape.head_size, shape.window, shape.score_scale},
         .query_col = first * members * shape.head_size,
         .kv_col = first * shape.head_size,
         .sums_col = groups.empty() ? 0 : groups.back().sums_end()});
  }
  return groups;
}

template <class Stream, class T>
void copy_qkv(Stream& stream, const Qkv<T>& to, const Qkv<T>& from) {
  cast(stream, to.q, from.q);
  cast(stream, to.k, from.k);
  cast(stream, to.v, from.v);
}

}  // namespace megatrain::detail
