// The work of `Attention` and `LatentAttention` between their projections: `HeadSteps` prepares the heads,
// and they attend.
//
// Usually all heads are processed at once, in place. On long sequences they are processed a group at a time,
// so that gradients and temporaries exist for only one group. Each group is first copied into narrow
// matrices, because the attention kernels need a gradient to have the same stride as its tensor.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "megatrain/layers/parts/head_steps.hpp"
#include "megatrain/layers/parts/mixer_input.hpp"
#include "megatrain/ops/decoding/write_rows.hpp"
#include "megatrain/ops/head_groups.hpp"

namespace megatrain::detail {

/// The save levels from which attention's activations are saved.
struct HeadSaveLevels {
  int output = 1;
  int qkv = 2;
};

/// Refers to attention's activations for one pass. They lie in the pass's scratch or in its saved memory.
template <Scalar T>
class Heads {
 public:
  /// Offers the activations for saving. `sinks` is the number of that parameter in the tile, if there is one.
  template <class Stream>
  Heads(Pass<Stream, T>& pass, const MixerInput<T>& input, const AttentionShape& shape,
        const HeadSteps<T>& steps, std::optional<std::size_t> sinks, HeadSaveLevels levels = {})
      : shape_(shape),
        steps_(steps),
        sinks_(sinks),
        in_groups_(input.in_pieces()),
        // A norm over all heads needs them in one group.
        groups_(head_groups(shape, steps.widest_norm() > shape.head_size ? 1 : input.head_groups())),
        qkv_(pass.keep(levels.qkv, shape.qkv_width())),
        output_(pass.keep(levels.output, shape.output_width())),
        log_sums_(
            pass.template keep<float>(levels.output, in_groups_ ? groups_.back().sums_end() : shape.heads)
                .value) {
    require(pass.sequences.tokens() == pass.input.rows, "a block has ", pass.input.rows,
            " rows of input, but its sequences have ", pass.sequences.tokens(), " tokens");
  }

  /// The queries, keys and values side by side. If they are missing, the caller sets them before `attend`.
  [[nodiscard]] const Kept<T>& qkv() const { return qkv_; }
  [[nodiscard]] Matrix<T> output() const { return output_.value; }

  /// Computes `output()`, unless it was saved. A prefill may ask for the keys and values to be `cached`.
  template <class Stream>
  void attend(Pass<Stream, T>& pass, const std::optional<CachedHeads<T>>& cached = {}) {
    if (in_groups_) {
      for (const HeadGroup& group : groups_) {
        if (output_.missing) attend_group(pass, group, cached);
      }
      return;
    }
    // Without a norm the heads are prepared in place, so saved ones have been prepared already.
    prepared_ = steps_.prepared_memory(projected(), pass.scratch);
    if (qkv_.missing || steps_.has_norm()) steps_.forward(pass, prepared_, projected());
    if (cached) fill_cache(pass, *cached, prepared_, 0);
    if (output_.missing) {
      attention(pass.stream, pass.scratch, shape_, pass.sequences, {output(), log_sums_}, prepared_,
                sinks_of(pass.weights));
    }
  }

  /// Computes `output()` in a decoding step, after adding the new tokens' keys and values to the cache.
  template <class Stream>
  void decode(const Pass<Stream, T>& pass, const std::optional<Rope>& rope,
              const CachedHeads<T>& cached) const {
    steps_.decode(pass, shape_, rope, qkv_.value, cached);
    attend_to_cache(pass.stream, pass.scratch, shape_, pass.cache.samples(pass.sequences), output(),
                    projected().q, cached, sinks_of(pass.weights).scores);
  }

  /// Returns the gradient of `qkv()`, which lies in the pass's scratch or has overwritten `qkv()`.
  /// `set_output_grad(pass, first_col, grad)` must set `grad` to the gradient of as many columns of
  /// `output()`, from `first_col` on.
  template <class Stream, class SetOutputGrad>
  Matrix<T> backward(BackwardPass<Stream, T>& pass, SetOutputGrad set_output_grad) const {
    if (in_groups_) {
      for (const HeadGroup& group : groups_) group_backward(pass, group, set_output_grad);
      return qkv_.value;
    }
    const Matrix<T> qkv_grad = pass.temporary(qkv_.value.cols);
    BackwardPass<Stream, T> inner = pass;  // The scratch that this copy takes is free again on return.
    const Matrix<T> output_grad = inner.temporary(output().cols);
    set_output_grad(inner, 0, output_grad);

    const Qkv<T> projected_grad = split_qkv(qkv_grad, shape_);
    const Qkv<T> prepared_grad = steps_.prepared_memory(projected_grad, inner.scratch);
    attention_backward(pass.stream, inner.scratch, shape_, pass.sequences, prepared_grad, output_grad,
                       {output(), log_sums_}, prepared_, sinks_of(pass.weights, &pass.grads));
    steps_.backward(inner, projected_grad, prepared_grad, projected());
    return qkv_grad;
  }

 private:
  [[nodiscard]] Qkv<T> projected() const { return split_qkv(qkv_.value, shape_); }

  [[nodiscard]] Sinks<T> sinks_of(const Tile<const T>& weights, const Tile<float>* grads = nullptr) const {
    if (!sinks_) return {};
    return {weights[*sinks_], grads != nullptr ? (*grads)[*sinks_] : Matrix<float>{}};
  }

  static Sinks<T> sinks_of_group(const Sinks<T>& all, const HeadGroup& group) {
    return all.of_heads(group.first_head, group.shape.heads);
  }

  /// Writes some prepared key/value heads into the cache, where they are those from `first_head` on.
  template <class Stream>
  void fill_cache(const Pass<Stream, T>& pass, const CachedHeads<T>& cached, const Qkv<T>& prepared,
                  Index first_head) const {
    const CachedSamples samples = pass.cache.samples(pass.sequences);
    write_to_cache(pass.stream, samples,
                   cached.keys.slice_cols(first_head * shape_.head_size, prepared.k.cols), prepared.k);
    write_to_cache(pass.stream, samples,
                   cached.values.slice_cols(first_head * shape_.value_head_size(), prepared.v.cols),
                   prepared.v);
  }

  /// Returns a narrow, prepared copy of the group's heads.
  template <class Stream>
  Qkv<T> prepare_group(Pass<Stream, T>& pass, const HeadGroup& group) const {
    const Qkv<T> prepared = group.allocate<T>(pass.scratch, pass.input.rows);
    copy_qkv(pass.stream, prepared, group.inputs(projected()));
    steps_.forward(pass, prepared, group.inputs(projected()));
    return prepared;
  }

  template <class Stream>
  void attend_group(Pass<Stream, T> pass, const HeadGroup& group,
                    const std::optional<CachedHeads<T>>& cached) const {
    const Qkv<T> prepared = prepare_group(pass, group);
    if (cached) fill_cache(pass, *cached, prepared, group.first_kv_head);
    const Attended<T> result{pass.temporary(group.shape.output_width()), group.log_sums(log_sums_)};
    attention(pass.stream, pass.scratch, group.shape, pass.sequences, result, prepared,
              sinks_of_group(sinks_of(pass.weights), group));
    cast(pass.stream, group.outputs(output()), result.out);
  }

  /// Overwrites the group's queries, keys and values with their gradients.
  template <class Stream, class SetOutputGrad>
  void group_backward(BackwardPass<Stream, T> pass, const HeadGroup& group,
                      SetOutputGrad set_output_grad) const {
    // 1. The group's inputs, its output and that output's gradient become narrow matrices.
    const Qkv<T> prepared = prepare_group(pass, group);
    const Attended<T> result{pass.temporary(group.shape.output_width()), group.log_sums(log_sums_)};
    cast(pass.stream, result.out, group.outputs(output()));
    const Matrix<T> output_grad = pass.temporary(group.shape.output_width());
    set_output_grad(pass, group.output_col(), output_grad);

    // 2. The gradient goes back through attention.
    const Qkv<T> prepared_grad = group.allocate<T>(pass.scratch, pass.input.rows);
    attention_backward(pass.stream, pass.scratch, group.shape, pass.sequences, prepared_grad, output_grad,
                       result, prepared, sinks_of_group(sinks_of(pass.weights, &pass.grads), group));

    // 3. It goes back through the steps. Norms write into `prepared`, whose values are no longer needed.
    const Qkv<T> projected_heads = group.inputs(projected());
    const Qkv<T> projected_grad = steps_.pick(prepared, prepared_grad);
    steps_.backward(pass, projected_grad, prepared_grad, projected_heads);
    copy_qkv(pass.stream, projected_heads, projected_grad);
  }

  AttentionShape shape_;
  HeadSteps<T> steps_;
  std::optional<std::size_t> sinks_;
  bool in_groups_;
  std::vector<HeadGroup> groups_;
  // The constructor makes its offers in the order of these three members.
  Kept<T> qkv_;
  Kept<T> output_;
  Matrix<float> log_sums_;  // The log of each softmax's denominator, which the backward pass needs.
  Qkv<T> prepared_{};       // It stays empty if the heads go in groups.
};

}  // namespace megatrain::detail
