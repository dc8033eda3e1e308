// How self-attention is described to a backend.
#pragma once

#include <bit>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>

#include "megatrain/core/gemm.hpp"
#include "megatrain/core/view.hpp"

namespace megatrain {

/// The tokens from `first` up to `end`, which is not one of them.
struct TokenRange {
  Token first = 0;
  Token end = 0;
};

/// How the tokens of a micro-batch divide into rows, and those into samples that cannot see each other.
struct Sequences {
  Index count = 0;
  Index length = 0;
  DeviceView<const Token> positions{};  ///< Each token's place in its sample.
  /// Each sample's first token, and then the number of tokens. Read only while work is being queued.
  HostView<const Token> starts{};
  DeviceView<const Token> device_starts{};  ///< The same numbers, for kernels.
  DeviceView<const Token> padding{};  ///< For each token, whether it only fills a row. Empty if none does.
  /// Each token's position in time, in rows and in columns. It is empty if there are no images.
  ///
  /// A patch has the time 0, and its place in its image. In text, all three count on together. An image that
  /// comes when they have reached p gives its tokens (p, p + row, p + column), and the text behind it goes on
  /// from p plus the image's longer side in tokens.
  Matrix<const Token> grid_positions{};
  /// The tokens of each image in the text, in rising order. Read only while work is being queued.
  HostView<const TokenRange> images{};
  Index longest_sample = 0;  ///< If it is not 0, no sample has more tokens.

  [[nodiscard]] Index tokens() const { return count * length; }
  [[nodiscard]] Index samples() const { return starts.size - 1; }
  [[nodiscard]] bool packed() const { return samples() > count; }
  /// No sample has more tokens than this.
  [[nodiscard]] Index sample_bound() const {
    return longest_sample > 0 ? detail::lesser(longest_sample, length) : length;
  }
};

/// Which tokens of its own sample a token sees. A window then hides those that lie too far before it.
enum class AttentionMask : std::uint8_t {
  causal,        ///< It sees itself and those before it.
  whole_images,  ///< A token of an image also sees the rest of that image.
  none,          ///< It sees all of them. There can be no window.
};

struct AttentionShape {
  static constexpr Index widest_fused_head = 256;  ///< No fused kernel has a backward pass beyond it.
  /// With wider values or wider keys than these two, packed samples are padded on every card.
  static constexpr Index widest_ragged_head = 128;
  static constexpr Index widest_ragged_key = 192;

  Index heads = 0;
  Index kv_heads = 0;  ///< Query head h uses key and value head h / (heads / kv_heads).
  Index head_size = 0;
  Index window = 0;       ///< How many tokens back each sees, itself included. 0 means all before it.
  float score_scale = 0;  ///< Multiplies the scores. 0 means one over the root of the head size.
  Index value_size = 0;   ///< The size of a head's values and of its output. 0 means `head_size`.
  AttentionMask mask = AttentionMask::causal;

  [[nodiscard]] Index value_head_size() const { return value_size > 0 ? value_size : head_size; }
  /// The larger of a head's two sizes, which decides the kernels that can take it.
  [[nodiscard]] Index widest_size() const { return detail::greater(head_size, value_size); }
  /// On ragged samples with heads of 256, the gradients of cuDNN 9.14 are wrong by a sixth. With keys of 192
  /// and values of 128 they are right.
  [[nodiscard]] bool suits_ragged_kernels() const {
    return value_head_size() <= widest_ragged_head && head_size <= widest_ragged_key;
  }

  // These are the widths of all heads together. `kv_width` is that of the keys, and of values of their size.
  [[nodiscard]] Index query_width() const { return heads * head_size; }
  [[nodiscard]] Index kv_width() const { return kv_heads * head_size; }
  [[nodiscard]] Index value_width() const { return kv_heads * value_head_size(); }
  [[nodiscard]] Index output_width() const { return heads * value_head_size(); }
  [[nodiscard]] Index qkv_width() const { return query_width() + kv_width() + value_width(); }

  [[nodiscard]] float scale() const {
    return score_scale > 0 ? score_scale : 1 / std::sqrt(static_cast<float>(head_size));
  }
};

/// One call of a backend's fused attention. Matrices have a row per token and their heads side by side. Each
/// gradient has the stride of its tensor, and is absent in the forward pass. The kernels know nothing of
/// images: they take `AttentionMask::whole_images` as causal.
struct FusedAttentionCall {
  AttentionShape shape;
  Sequences sequences;
  Operand q;
  Operand k;
  Operand v;
  Operand out;
  float* log_sums = nullptr;  ///< One number per token and head, in an order of the backend's choosing.
  Operand q_grad{};
  Operand k_grad{};
  Operand v_grad{};
  Operand out_grad{};
  DeviceView<std::byte> workspace{};
  /// If set, each row has one sample of so many tokens. No token sees the rest of the row, whose results are
  /// not defined.
  DeviceView<const Token> row_lengths{};
};

/// What decides a backend's need for scratch memory. The planner takes it in place of a backend.
struct KernelChoices {
  bool fused_attention = false;
  bool deterministic = false;  ///< No algorithm is picked by timing, and none adds with atomics.
  /// The fused kernels get only rows of one length, into which packed samples are copied.
  bool padded_attention = false;
  Index widest_fused_head = AttentionShape::widest_fused_head;  ///< On this card. Wider heads run tiled.
  GroupedGemmPath grouped_gemm = GroupedGemmPath::loop;
  /// The card and the compiled code have Ampere's tensor core instructions, which our own fused kernels need.
  bool warp_mma = false;
};

/// A stream with attention kernels of its own. Where `fuses` says no, attention runs tiled on its GEMM.
/// The answer must be the same for a forward call and its backward call.
template <class S>
concept FusesAttention = requires(S stream, const FusedAttentionCall& call) {
  { stream.kernel_choices() } -> std::same_as<KernelChoices>;
  { stream.fuses(call) } -> std::same_as<bool>;
  stream.fused_attention(call);
};

namespace detail {

/// The deterministic backward pass has kernels of its own, which get ragged samples only with heads up to
/// 128.
inline bool avoids_ragged_kernels(const AttentionShape& shape, KernelChoices choices) {
  if (choices.deterministic && shape.head_size > AttentionShape::widest_ragged_head) return true;
  return choices.padded_attention || !shape.suits_ragged_kernels();
}

inline void check_attention(const AttentionShape& s) {
  require(s.heads > 0 && s.kv_heads > 0 && s.head_size > 0 && s.window >= 0, "attention: ", s.heads,
          " heads, ", s.kv_heads, " key/value heads, head size ", s.head_size, " and window ", s.window,
          " must be positive");
  require(s.value_size >= 0, "attention: values cannot have the size ", s.value_size);
  require(s.mask != AttentionMask::none || s.window == 0, "attention: a window of ", s.window,
          " tokens needs a causal mask");
  require(s.heads % s.kv_heads == 0, "attention: ", s.kv_heads, " key/value heads do not divide ", s.heads,
          " heads");
}

/// Each shape costs the compiling of a kernel, so there are few: 128, 256, 512, 1024, 1536, 2048, 3072, ...
inline Index padded_length(Index length) {
  const auto power = static_cast<Index>(std::bit_ceil(static_cast<std::size_t>(greater<Index>(length, 128))));
  return power > 1024 && length <= power / 4 * 3 ? power / 4 * 3 : power;
}

/// The length of a row for which fused kernels are compiled. A tower's row has another length in each
/// micro-batch, so without a mask the lengths are coarser.
inline Index fused_row_length(const AttentionShape& shape, const Sequences& sequences) {
  return shape.mask == AttentionMask::none ? padded_length(sequences.length)
                                           : round_up(sequences.length, 128);
}

/// The greatest length of a sample for which they are compiled.
inline Index fused_sample_length(const AttentionShape& shape, const Sequences& sequences) {
  const Index row = fused_row_length(shape, sequences);
  return sequences.longest_sample > 0 ? lesser(round_up(sequences.longest_sample, 128), row) : row;
}

/// The workspace that fused attention may use, whether or not the rows are packed: fp32 gradients of queries,
/// keys and values for every query head; for packed rows with grouped heads, copies of the keys and values;
/// and in deterministic mode all score gradients (beyond 4 GiB of those, attention runs tiled).
inline Index fused_workspace_bytes(const AttentionShape& s, const Sequences& sequences,
                                   KernelChoices choices) {
  const Index length = fused_row_length(s, sequences);
  const Index rows = sequences.count * length * s.heads;
  const Index scores =
      choices.deterministic ? lesser(rows * fused_sample_length(s, sequences) * 2, 4 * GiB) : 0;
  const Index copies =
      s.kv_heads < s.heads ? sequences.count * length * s.kv_heads * s.widest_size() * 16 : 0;
  return rows * (round_up(s.widest_size(), 64) * 12 + 64) + copies + scores + 4 * MiB;
}

}  // namespace detail
}  // namespace megatrain
