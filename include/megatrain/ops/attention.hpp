// Causal self-attention with grouped heads, a sliding window and packed samples. It uses the backend's fused
// kernels where they apply, and tiles on its GEMM elsewhere.
#pragma once

#include <concepts>
#include <cstddef>

#include "megatrain/ops/tiled_attention.hpp"

namespace megatrain {

/// Splits a matrix that holds queries, keys and values side by side.
template <class T>
Qkv<T> split_qkv(Matrix<T> m, const AttentionShape& shape) {
  return {m.slice_cols(0, shape.query_width()), m.slice_cols(shape.query_width(), shape.kv_width()),
          m.slice_cols(shape.query_width() + shape.kv_width(), shape.kv_width())};
}

/// What attention writes, and its backward pass reads.
template <class T>
struct Attended {
  Matrix<T> out;
  Matrix<float> log_sums;  ///< Tokens x heads numbers for the fused kernels' own use.
};

namespace detail {

template <class T>
FusedAttentionCall attention_call(const AttentionShape& shape, const Sequences& sequences, const Qkv<T>& in,
                                  const Attended<T>& result) {
  check_attention(shape);
  return {shape, sequences, in.q, in.k, in.v, result.out, result.log_sums.data};
}

/// Returns whether the backend took the call. Its workspace overlays the tiled buffers: only one is used.
template <class T, class Stream>
bool try_fused_attention([[maybe_unused]] Stream& stream, [[maybe_unused]] Scratch scratch,
                         [[maybe_unused]] FusedAttentionCall call) {
  if constexpr (FusesAttention<Stream> && std::same_as<T, bf16>) {
    const KernelChoices choices = stream.kernel_choices();
    if (!choices.fused_attention) return false;
    call.workspace = scratch.vector<std::byte>(fused_workspace_bytes(call.shape, call.sequences, choices));
    if (!stream.fuses(call)) return false;
    stream.fused_attention(call);
    return true;
  } else {
    return false;
  }
}

}  // namespace detail

template <class Stream, class T>
void attention(Stream& stream, Scratch scratch, const AttentionShape& shape, const Sequences& sequences,
               const Attended<T>& result, const Qkv<T>& in) {
  const FusedAttentionCall call = detail::attention_call(shape, sequences, in, result);
  Scratch tiles = scratch;
  const detail::TiledAttention<T> tiled(tiles, shape, sequences, false);
  if (!detail::try_fused_attention<T>(stream, scratch, call)) tiled.forward(stream, result.out, in);
}

/// Sets `grads`. Each gradient must have the stride of its tensor.
template <class Stream, class T>
void attention_backward(Stream& stream, Scratch scratch, const AttentionShape& shape,
                        const Sequences& sequences, const Qkv<T>& grads, ConstMatrix<T> out_grad,
                        const Attended<T>& result, const Qkv<T>& in) {
  detail::require(grads.q.stride == in.q.stride && grads.k.stride == in.k.stride &&
                      grads.v.stride == in.v.stride && out_grad.stride == result.out.stride,
                  "attention_backward: each gradient must have the stride of its tensor");
  FusedAttentionCall call = detail::attention_call(shape, sequences, in, result);
  call.q_grad = grads.q;
  call.k_grad = grads.k;
  call.v_grad = grads.v;
  call.out_grad = out_grad;
  Scratch tiles = scratch;
  const detail::TiledAttention<T> tiled(tiles, shape, sequences, true);
  if (!detail::try_fused_attention<T>(stream, scratch, call)) tiled.backward(stream, grads, out_grad, in);
}

}  // namespace megatrain
