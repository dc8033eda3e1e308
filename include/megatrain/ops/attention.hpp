// Self-attention with a mask, grouped heads, a sliding window, sinks and packed samples. It uses the
// backend's fused kernels where they apply, and tiles on its GEMM elsewhere.
//
// No fused kernel has the mask `whole_images`. A causal one computes all tokens, and the tiles then replace
// the results of the images' tokens. In the backward pass the kernel gets a zero gradient for those results,
// and the tiles add what they owe.
#pragma once

#include <concepts>
#include <cstddef>

#include "megatrain/ops/padded_attention.hpp"
#include "megatrain/ops/tiled_attention.hpp"

namespace megatrain {

/// Splits a matrix that holds queries, keys and values side by side.
template <class T>
Qkv<T> split_qkv(Matrix<T> m, const AttentionShape& shape) {
  return {m.slice_cols(0, shape.query_width()), m.slice_cols(shape.query_width(), shape.kv_width()),
          m.slice_cols(shape.query_width() + shape.kv_width(), shape.value_width())};
}

/// What attention writes, and its backward pass reads.
template <class T>
struct Attended {
  Matrix<T> out;
  Matrix<float> log_sums;  ///< Tokens x heads numbers for the fused kernels' own use.
};

namespace detail {

/// Checks what the buffers' sizes and the tiles rely on: no sample is beyond its bound, and the images follow
/// each other, each within one sample.
inline void check_samples(const AttentionShape& shape, const Sequences& sequences) {
  const HostView<const TokenRange> images = whole_images(shape, sequences);
  if (images.empty() && sequences.longest_sample == 0) return;
  Index next_image = 0;
  for (Index sample = 0; sample < sequences.samples(); ++sample) {
    Token first = sequences.starts[sample];
    const Token end = sequences.starts[sample + 1];
    require(end - first <= sequences.sample_bound(), "attention: a sample has ", end - first,
            " tokens, but the longest was to have ", sequences.sample_bound());
    for (; next_image < images.size; ++next_image) {
      const TokenRange image = images[next_image];
      if (image.first < first || image.end < image.first || image.end > end) break;
      first = image.end;
    }
  }
  if (next_image == images.size) return;
  throw InvalidArgument(concat("attention: the image of tokens ", images[next_image].first, " up to ",
                               images[next_image].end,
                               " must lie within one sample, behind the image before it"));
}

template <class T>
FusedAttentionCall attention_call(const AttentionShape& shape, const Sequences& sequences, const Qkv<T>& in,
                                  const Attended<T>& result) {
  check_attention(shape);
  check_samples(shape, sequences);
  return {shape, sequences, in.q, in.k, in.v, result.out, result.log_sums.data};
}

/// A stream's fused kernels serve sinks if it says how it orders their log sums.
template <class Stream>
concept PlacesLogSums =
    requires(Stream stream, FusedAttentionCall call) { stream.orders_log_sums_by_token(call); };

/// Without a mask even a single sample is padded, because each has a length of its own.
inline bool needs_padding(const FusedAttentionCall& call, KernelChoices choices) {
  const bool lengths_vary = call.sequences.packed() || call.shape.mask == AttentionMask::none;
  return avoids_ragged_kernels(call.shape, choices) && lengths_vary &&
         call.shape.head_size % pack_size == 0 && call.shape.value_size % pack_size == 0;
}

template <class Stream>
LogSums log_sums_of([[maybe_unused]] Stream& stream, const FusedAttentionCall& call) {
  LogSums sums{call.log_sums, call.shape.heads, call.sequences.length, false};
  if constexpr (PlacesLogSums<Stream>)
    sums.by_token = needs_padding(call, stream.kernel_choices()) || stream.orders_log_sums_by_token(call);
  return sums;
}

/// Whether the backend is offered such attention at all. It may still turn a call down.
template <class T, class Stream>
bool may_fuse([[maybe_unused]] Stream& stream, [[maybe_unused]] const AttentionShape& shape,
              [[maybe_unused]] bool has_sinks) {
  if constexpr (FusesAttention<Stream> && std::same_as<T, bf16>) {
    const KernelChoices choices = stream.kernel_choices();
    return choices.fused_attention && (!has_sinks || PlacesLogSums<Stream>) &&
           shape.widest_size() <= choices.widest_fused_head;
  } else {
    return false;
  }
}

/// Returns a copy with the same stride, in which the rows of the images are zero.
template <class Stream, class T>
Matrix<T> without_images(Stream& stream, Scratch& scratch, Matrix<const T> rows,
                         HostView<const TokenRange> images) {
  const Matrix<T> memory = scratch.matrix<T>(rows.rows, rows.stride);
  cast(stream, memory.slice_cols(0, rows.cols), rows);
  for (const TokenRange& image : images)
    zero(stream, memory.slice_rows(image.first, image.end - image.first).flat());
  return memory.slice_cols(0, rows.cols);
}

/// Returns whether the backend took the call. Its workspace overlays the tiled buffers, which are used only
/// after it.
template <class T, class Stream>
bool try_fused_attention([[maybe_unused]] Stream& stream, [[maybe_unused]] Scratch scratch,
                         [[maybe_unused]] FusedAttentionCall call, [[maybe_unused]] bool has_sinks) {
  if constexpr (FusesAttention<Stream> && std::same_as<T, bf16>) {
    if (!may_fuse<T>(stream, call.shape, has_sinks)) return false;
    const KernelChoices choices = stream.kernel_choices();
    if (avoids_ragged_kernels(call.shape, choices)) {
      const PaddedAttention padded(scratch, call, choices);
      if (needs_padding(call, choices)) return padded.run(stream);
    }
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
               const Attended<T>& result, const Qkv<T>& in, const Sinks<T>& sinks = {}) {
  const FusedAttentionCall call = detail::attention_call(shape, sequences, in, result);
  Scratch tiles = scratch;
  const detail::TiledAttention<T> tiled(tiles, shape, sequences, false, sinks.scores);
  if (!detail::try_fused_attention<T>(stream, scratch, call, !sinks.scores.empty()))
    return tiled.forward(stream, detail::TiledQueries::all, result.out, in);
  if (!sinks.scores.empty()) {
    const detail::LogSums log_sums = detail::log_sums_of(stream, call);
    for_each_pack(stream, result.out.rows, result.out.cols,
                  detail::ShrinkBySink<T>{result.out, log_sums, sinks.scores});
    stream.for_each(result.out.rows * shape.heads, detail::AddSinkToSums<T>{log_sums, sinks.scores});
  }
  if (!detail::whole_images(shape, sequences).empty())
    tiled.forward(stream, detail::TiledQueries::images, result.out, in);
}

/// Sets `grads`. Each gradient must have the stride of its tensor.
template <class Stream, class T>
void attention_backward(Stream& stream, Scratch scratch, const AttentionShape& shape,
                        const Sequences& sequences, const Qkv<T>& grads, ConstMatrix<T> out_grad,
                        const Attended<T>& result, const Qkv<T>& in, const Sinks<T>& sinks = {}) {
  detail::require(grads.q.stride == in.q.stride && grads.k.stride == in.k.stride &&
                      grads.v.stride == in.v.stride && out_grad.stride == result.out.stride,
                  "attention_backward: each gradient must have the stride of its tensor");
  FusedAttentionCall call = detail::attention_call(shape, sequences, in, result);
  call.q_grad = grads.q;
  call.k_grad = grads.k;
  call.v_grad = grads.v;
  call.out_grad = out_grad;
  const HostView<const TokenRange> images = detail::whole_images(shape, sequences);
  if (!images.empty() && detail::may_fuse<T>(stream, shape, !sinks.scores.empty()))
    call.out_grad = detail::without_images(stream, scratch, out_grad, images);
  const auto terms = scratch.matrix<float>(sequences.tokens(), sinks.grad.cols);
  Scratch tiles = scratch;
  const detail::TiledAttention<T> tiled(tiles, shape, sequences, true, sinks.scores, terms);
  if (detail::try_fused_attention<T>(stream, scratch, call, !sinks.scores.empty())) {
    if (!terms.empty()) {
      stream.for_each(terms.rows * terms.cols, detail::SinkTerms<T>{terms, result.out, out_grad, sinks.scores,
                                                                    detail::log_sums_of(stream, call)});
    }
    // The tiles also replace the sinks' terms of the images.
    if (!images.empty()) tiled.backward(stream, detail::TiledQueries::images, grads, out_grad, in);
  } else {
    tiled.backward(stream, detail::TiledQueries::all, grads, out_grad, in);
  }
  if (!terms.empty())
    detail::add_column_sums(stream, scratch, sinks.grad, terms.rows, detail::Elements<float>{terms});
}

}  // namespace megatrain
