// How the GPT block and the Llama block describe themselves to the code that they share.
#pragma once

#include <cstdint>

#include "megatrain/core/attention.hpp"
#include "megatrain/ops/norm.hpp"
#include "megatrain/ops/rope.hpp"

namespace megatrain {

/// When and how finely a block divides its work on long sequences.
struct LongContext {
  Index threshold = 32768;   ///< Sequences of more tokens than this are worked through in pieces.
  Index tile_tokens = 8192;  ///< At a time, for all but attention.
  Index head_groups = 8;     ///< Attention runs in this many parts at most, each of whole key/value heads.
};

namespace detail {

inline void check_long_context(const LongContext& c) {
  require(c.threshold > 0 && c.tile_tokens > 0 && c.head_groups > 0, "long context: threshold ", c.threshold,
          ", tile ", c.tile_tokens, " and head groups ", c.head_groups, " must be positive");
}

enum class BlockKind : std::uint8_t {
  gpt,    ///< GELU; matrices are stored as [inputs, outputs].
  llama,  ///< SwiGLU and RoPE; matrices are stored as [outputs, inputs].
};

struct BlockShape {
  AttentionShape attention;
  Index mlp_width;
  Norm norm;
  LongContext long_context;
  Rope rope{};

  /// It goes by length alone, so that fewer sequences never need more scratch.
  [[nodiscard]] bool in_pieces(const Sequences& sequences) const {
    return sequences.length > long_context.threshold;
  }
};

/// A block's weights, or their gradients, by what they do. Those that it lacks are empty.
template <class T>
struct BlockParts {
  struct Affine {
    Matrix<T> weight{}, bias{};
  };
  Affine norm1, qkv, out, norm2, up, down;
  Matrix<T> q_gain{}, k_gain{};
};

}  // namespace detail
}  // namespace megatrain
