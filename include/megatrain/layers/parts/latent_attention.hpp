// The mixer of DeepSeek V3 and its kin: attention whose heads are expanded from a narrow latent.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "megatrain/layers/parts/absorbed_projection.hpp"
#include "megatrain/layers/parts/heads.hpp"
#include "megatrain/layers/parts/linear.hpp"
#include "megatrain/ops/latent_heads.hpp"

namespace megatrain {

/// Multi-head latent attention, as a mixer for a `Block`. Queries, keys and values each pass a narrow latent.
/// RoPE turns only the last `rope_size` elements of each query and key, and all heads share those of the key:
///
///     cq, ckv, k_end = down(x)
///     q_front, q_end = q_up(q_norm(cq))          for each head
///     k_front, v     = kv_up(kv_norm(ckv))       for each head
///     y              = out(attention([q_front, RoPE(q_end)], [k_front, RoPE(k_end)], v))
///
/// Save level 1 holds the latent, which is the output of `down`. Level 2 also holds attention's output. The
/// heads are many times as wide as the latent, and cheap to expand again, so only level 4 holds them.
///
/// With two heads, whose keys have 8 + 4 elements and whose values have 6:
///
///     LatentAttention{.shape = {.heads = 2, .kv_heads = 2, .head_size = 12, .value_size = 6},
///                     .rope_size = 4,
///                     .down = {32, {{"q_down", 10}, {"kv_down", 7 + 4}}},
///                     .q_norm = {"q_norm", 10},
///                     .q_up = Linear{10, {{"q_up", 2 * 12}}},
///                     .kv_norm = {"kv_norm", 7},
///                     .kv_up = {7, {{"kv_up", 2 * (8 + 6)}}},
///                     .out = {2 * 6, {{"out", 32}}}}
struct LatentAttention {
  AttentionShape shape{};  ///< Every head has keys and values of its own, so `kv_heads` equals `heads`.
  Index rope_size = 0;
  Linear down{};  ///< Its output has cq, ckv and k_end side by side.
  Normalization q_norm{};
  /// Without it, `down` gives the queries themselves in place of cq, and `q_norm` is absent.
  std::optional<Linear> q_up{};
  Normalization kv_norm{};
  Linear kv_up{};  ///< Its output has the first head's k_front and v, and then those of the next.
  Rope rope{};
  Linear out{};
  QueryGrowth query_growth{};
  /// If it is not 0, the model has an indexer that lets each query see only so many keys. This part has none,
  /// so it refuses longer sequences, in which an indexer would leave keys out.
  Index index_top_k = 0;

  /// What `start` leaves for `finish` and `backward`.
  template <class T>
  struct State {
    detail::Heads<T> heads;
    Matrix<T> latent;  ///< The output of `down`, in which RoPE has turned k_end.
    RopeAngles angles;
  };

  [[nodiscard]] std::vector<Param> params() const {
    check_sizes();
    if (!q_up) return params_of(down, kv_norm, kv_up, out);
    return params_of(down, q_norm, *q_up, kv_norm, kv_up, out);
  }

  /// The cache has only each token's kv_norm(ckv) and RoPE(k_end), to which a decoding step attends directly.
  /// That needs keys with a front, and a `kv_up` with one output, which has no bias and is not transposed.
  [[nodiscard]] bool decodes() const {
    return shape.mask != AttentionMask::none && rope_size < shape.head_size && detail::can_absorb(kv_up);
  }

  /// Computes the heads' outputs, as far as they and their inputs were not saved.
  template <class Stream, class T>
  State<T> start(Pass<Stream, T>& pass, MixerInput<T>& input) const {
    detail::require(index_top_k == 0 || pass.longest_sequence() <= index_top_k, "sequences of ",
                    pass.longest_sequence(), " tokens are longer than index_topk, which is ", index_top_k,
                    "; sparse attention is not implemented, so use shorter ones");
    const RopeAngles angles =
        rope_angles(pass.stream, pass.scratch, rope, pass.sequences.positions, rope_size,
                    pass.cache.samples(pass.sequences), pass.sequences.grid_positions);
    const Kept<T> latent = pass.keep(1, down.width());
    detail::Heads<T> heads(pass, input, shape, detail::HeadSteps<T>(query_growth), std::nullopt,
                           {.output = 2, .qkv = 4});

    // 1. The input goes down to the latent.
    if (latent.missing) {
      input.forward(pass, [&, this](const Pass<Stream, T>& run_pass, const TokenRun& run) {
        down.forward(run_pass, run(latent.value), run_pass.input);
      });
      megatrain::rope(pass.stream, key_end(latent.value), angles);
    }

    // 2. While the model generates, the latent goes into the cache. A decoding step attends to it there.
    if (pass.cache.active()) {
      const CachedRows<T> cached = pass.cache.template rows<T>(kv_up.inputs + rope_size, shape.window);
      fill_cache(pass, cached, latent.value);
      if (pass.cache.decoding()) {
        decode(pass, heads.output(), latent.value, cached, angles);
        return {std::move(heads), latent.value, angles};
      }
    }

    // 3. The latent goes up to the heads.
    if (heads.qkv().missing) {
      for (const TokenRun& run : input.runs()) expand(pass, run(heads.qkv().value), run(latent.value));
      megatrain::rope(pass.stream, split_qkv(heads.qkv().value, shape).q, for_queries(angles));
    }

    // 4. The heads attend.
    heads.attend(pass);
    return {std::move(heads), latent.value, angles};
  }

  template <class Stream, class T>
  void finish(Pass<Stream, T> pass, const State<T>& state, const TokenRun& run, Matrix<T> y,
              ConstMatrix<T> residual) const {
    out.forward(pass, y, run(state.heads.output()), residual);
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T> pass, const State<T>& state, const MixerInput<T>& input) const {
    // 1. The gradient goes back through `out`. The heads ask for it, a group of them at a time.
    const auto set_output_grad = [&, this](const BackwardPass<Stream, T>& heads_pass, Index first_col,
                                           Matrix<T> grad) {
      for (const TokenRun& run : input.runs()) {
        BackwardPass<Stream, T> run_pass = heads_pass;
        const auto through_out = out.backward(run_pass, run(pass.output_grad));
        // The gradient of the weights covers all heads, so only the first group adds it.
        if (first_col == 0) through_out.to_weights(run(state.heads.output()));
        through_out.to_input(run(grad), first_col);
      }
    };

    // 2. It goes back through attention, and from the heads to the latent.
    const Matrix<T> qkv_grad = state.heads.backward(pass, set_output_grad);
    rope_backward(pass.stream, split_qkv(qkv_grad, shape).q, for_queries(state.angles));
    const Matrix<T> latent_grad = pass.temporary(down.width());
    for (const TokenRun& run : input.runs())
      expand_backward(pass, run(latent_grad), run(qkv_grad), run(state.latent));

    // 3. It goes back through `down`.
    rope_backward(pass.stream, key_end(latent_grad), state.angles);
    input.backward(pass, [&, this](const BackwardPass<Stream, T>& run_pass, const TokenRun& run) {
      down.backward(run_pass, run_pass.input_grad, run(latent_grad), run_pass.input);
    });
  }

 private:
  void check_sizes() const {
    detail::check_attention(shape);
    detail::require(shape.kv_heads == shape.heads, "latent attention: kv_heads must equal the ", shape.heads,
                    " heads, and not be ", shape.kv_heads);
    detail::require(rope_size > 0 && rope_size <= shape.head_size, "latent attention: RoPE cannot turn ",
                    rope_size, " elements of a head of ", shape.head_size);
    const auto check_width = [](const char* member, Index width, Index expected) {
      detail::require(width == expected, "latent attention: ", member, " must be ", expected, " wide, not ",
                      width);
    };
    check_width("the output of down", down.width(), query_latent_width() + kv_up.inputs + rope_size);
    check_width("q_norm", q_norm.width, q_up ? q_up->inputs : 0);
    if (q_up) check_width("the output of q_up", q_up->width(), shape.query_width());
    check_width("kv_norm", kv_norm.width, kv_up.inputs);
    check_width("the output of kv_up", kv_up.width(),
                shape.kv_width() - shape.heads * rope_size + shape.value_width());
    check_width("the input of out", out.inputs, shape.output_width());
    detail::require(query_growth.period >= 1, "latent attention: queries cannot grow every ",
                    query_growth.period, " tokens");
  }

  [[nodiscard]] Index query_latent_width() const { return q_up ? q_up->inputs : shape.query_width(); }

  // These three return cq, ckv and k_end, as columns of the latent or of its gradient.
  template <class T>
  [[nodiscard]] Matrix<T> query_latent(Matrix<T> latent) const {
    return latent.slice_cols(0, query_latent_width());
  }
  template <class T>
  [[nodiscard]] Matrix<T> kv_latent(Matrix<T> latent) const {
    return latent.slice_cols(query_latent_width(), kv_up.inputs);
  }
  template <class T>
  [[nodiscard]] Matrix<T> key_end(Matrix<T> latent) const {
    return latent.slice_cols(latent.cols - rope_size, rope_size);
  }

  /// Returns the same angles, for the end of each query head.
  [[nodiscard]] RopeAngles for_queries(RopeAngles angles) const {
    angles.head_size = shape.head_size;
    angles.first = shape.head_size - rope_size;
    return angles;
  }

  /// Returns norm(x), which lies in the pass's scratch.
  template <class Stream, class T>
  static Matrix<T> normalized(Pass<Stream, T>& pass, const Normalization& norm, Matrix<T> x) {
    const auto result = pass.scratch.template matrix<T>(x.rows, x.cols);
    norm.forward(pass, result, x);
    return result;
  }

  /// Sets the queries, which RoPE has yet to turn.
  template <class Stream, class T>
  void expand_queries(Pass<Stream, T>& pass, Matrix<T> queries, Matrix<T> latent) const {
    if (q_up) {
      const Matrix<T> cq = normalized(pass, q_norm, query_latent(latent));
      q_up->forward(pass, queries, cq);
    } else {
      cast(pass.stream, queries, query_latent(latent));
    }
  }

  template <class Stream, class T>
  void fill_cache(Pass<Stream, T> pass, const CachedRows<T>& cached, Matrix<T> latent) const {
    const CachedSamples samples = pass.cache.samples(pass.sequences);
    write_to_cache(pass.stream, samples, cached.slice_cols(0, kv_up.inputs),
                   normalized(pass, kv_norm, kv_latent(latent)));
    write_to_cache(pass.stream, samples, cached.slice_cols(kv_up.inputs, rope_size), key_end(latent));
  }

  /// Sets the heads' `output` in a decoding step. All heads share one key, which is a token's cached row, and
  /// one value, which is the front of that row.
  template <class Stream, class T>
  void decode(Pass<Stream, T> pass, Matrix<T> output, Matrix<T> latent, const CachedRows<T>& cached,
              const RopeAngles& angles) const {
    const Index latent_size = kv_up.inputs;
    const Index front_size = shape.head_size - rope_size;
    const detail::AbsorbedProjection<Stream, T> projection(pass, kv_up, shape.heads, front_size);
    const auto row_for_each_head = [&](Matrix<T> all) {
      return Matrix<T>(all.data, all.rows * shape.heads, all.cols / shape.heads);
    };

    // 1. The queries are prepared as ever.
    const Matrix<T> queries = pass.temporary(shape.query_width());
    expand_queries(pass, queries, latent);
    megatrain::rope(pass.stream, queries, for_queries(angles));
    detail::grow_queries(pass.stream, queries, query_growth, pass.sequences.positions,
                         pass.longest_sequence());

    // 2. Their fronts absorb the keys' projection, and their ends stay as they are.
    const Matrix<T> absorbed = pass.temporary(shape.heads * cached.cols);
    projection.absorb_keys(pass.scratch, row_for_each_head(absorbed).slice_cols(0, latent_size),
                           row_for_each_head(queries).slice_cols(0, front_size));
    cast(pass.stream, row_for_each_head(absorbed).slice_cols(latent_size, rope_size),
         row_for_each_head(queries).slice_cols(front_size, rope_size));

    // 3. Each head gets a weighted sum of latents, which the values' projection then expands.
    const AttentionShape on_latents{.heads = shape.heads,
                                    .kv_heads = 1,
                                    .head_size = cached.cols,
                                    .window = shape.window,
                                    .score_scale = shape.scale(),
                                    .value_size = latent_size};
    const Matrix<T> sums = pass.temporary(on_latents.output_width());
    attend_to_cache(pass.stream, pass.scratch, on_latents, pass.cache.samples(pass.sequences), sums, absorbed,
                    {.keys = cached, .values = cached.slice_cols(0, latent_size)});
    projection.expand_values(pass.scratch, row_for_each_head(output), row_for_each_head(sums));
  }

  /// Sets the queries, keys and values of one run of tokens. RoPE has yet to turn the queries.
  template <class Stream, class T>
  void expand(Pass<Stream, T> pass, Matrix<T> qkv, Matrix<T> latent) const {
    const Qkv<T> heads = split_qkv(qkv, shape);
    expand_queries(pass, heads.q, latent);
    const Matrix<T> ckv = normalized(pass, kv_norm, kv_latent(latent));
    const auto expanded = pass.scratch.template matrix<T>(latent.rows, kv_up.width());
    kv_up.forward(pass, expanded, ckv);
    detail::build_latent_heads(pass.stream, shape,
                               detail::LatentHeads<T>{expanded, key_end(latent), heads.k, heads.v});
  }

  template <class Stream, class T>
  void expand_backward(BackwardPass<Stream, T> pass, Matrix<T> latent_grad, Matrix<T> qkv_grad,
                       Matrix<T> latent) const {
    const Qkv<T> grads = split_qkv(qkv_grad, shape);
    if (q_up) {
      up_backward(pass, q_norm, *q_up, query_latent(latent_grad), grads.q, query_latent(latent));
    } else {
      cast(pass.stream, query_latent(latent_grad), grads.q);
    }
    const auto expanded_grad = pass.scratch.template matrix<T>(latent.rows, kv_up.width());
    detail::build_latent_heads_backward(
        pass.stream, shape, detail::LatentHeads<T>{expanded_grad, key_end(latent_grad), grads.k, grads.v});
    up_backward(pass, kv_norm, kv_up, kv_latent(latent_grad), expanded_grad, kv_latent(latent));
  }

  /// Goes back through y = up(norm(x)).
  template <class Stream, class T>
  static void up_backward(BackwardPass<Stream, T> pass, const Normalization& norm, const Linear& up,
                          Matrix<T> x_grad, Matrix<T> y_grad, Matrix<T> x) {
    const Matrix<T> normed = normalized(pass, norm, x);
    up.backward(pass, normed, y_grad, normed);  // The gradient overwrites the values.
    norm.backward(pass, x_grad, normed, x);
  }
};

}  // namespace megatrain
