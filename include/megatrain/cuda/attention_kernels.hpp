// The seam between the backend and a library of fused attention kernels. Such a library is slow to compile,
// so it sits behind virtual functions in a translation unit of its own.
#pragma once

#include <compare>
#include <cstdint>
#include <string>

#include "megatrain/core/types.hpp"

namespace megatrain::detail {

/// All that selects a kernel for attention in bf16. Strides are elements from a token to the next, and
/// hold for a tensor and its gradient.
struct AttentionProblem {
  bool backward = false;
  bool causal = true;
  bool padded = false;  ///< Each sample has a row of `length` tokens, but only its own length counts.
  Index heads = 0;
  Index kv_heads = 0;
  Index head_size = 0;
  Index value_size = 0;
  Index window = 0;  ///< As in `AttentionShape`.
  Index samples = 0;
  Index length = 0;         ///< Of every sample; or, if they are ragged, a bound.
  Index ragged_tokens = 0;  ///< 0 if samples have one length; or else a bound on all tokens.
  Index q_stride = 0;
  Index k_stride = 0;
  Index v_stride = 0;
  Index out_stride = 0;
  float scale = 1;  ///< Of the scores.

  [[nodiscard]] bool ragged() const { return ragged_tokens > 0; }
  [[nodiscard]] bool has_lengths() const { return ragged() || padded; }
  auto operator<=>(const AttentionProblem&) const = default;
};

/// Where ragged samples lie: a length for each, and for each tensor the element that each sample starts at,
/// followed by the last one's end. All are device arrays.
struct RaggedTables {
  std::int32_t* lengths = nullptr;
  Index *q = nullptr, *k = nullptr, *v = nullptr, *out = nullptr, *log_sums = nullptr;
};

/// Device memory, aligned to 16 bytes. The problem decides which of it is written.
struct AttentionBuffers {
  const void *q, *k, *v, *out, *log_sums;
  const void *q_grad, *k_grad, *v_grad, *out_grad;
  const std::int32_t* lengths = nullptr;  ///< Each sample's, if the problem has them.
  RaggedTables tables{};
  void* workspace = nullptr;
};

struct AttentionSupport {
  std::string refusal;  ///< Why there is no kernel; empty if there is one.
  Index workspace_bytes = 0;
};

/// The kernels of one stream.
class AttentionKernels {
 public:
  AttentionKernels() = default;
  AttentionKernels(const AttentionKernels&) = delete;
  AttentionKernels& operator=(const AttentionKernels&) = delete;
  virtual ~AttentionKernels() = default;

  /// The first call for a problem may compile for a second or so; later ones are look-ups.
  virtual AttentionSupport prepare(const AttentionProblem& problem) = 0;
  virtual void run(const AttentionProblem& problem, const AttentionBuffers& buffers) = 0;
};

}  // namespace megatrain::detail
