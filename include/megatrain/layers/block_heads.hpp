// The part of a block in which tokens see each other: the heads' norm and RoPE, if it has them, and
// attention.
//
// All heads go at once, where they lie. On long sequences they go a group at a time instead, each as a narrow
// copy: a gradient has the stride of its tensor, so only a narrow copy can have a narrow gradient.
#pragma once

#include <vector>

#include "megatrain/layers/block_parts.hpp"
#include "megatrain/layers/pass.hpp"
#include "megatrain/ops/head_groups.hpp"

namespace megatrain::detail {

template <BlockKind Kind, class Stream, class T>
class BlockHeads {
 public:
  BlockHeads(Pass<Stream, T>& pass, const BlockShape& shape, const BlockParts<const T>& weights)
      : pass_(pass),
        stream_(pass.stream),
        shape_(shape),
        w_(weights),
        in_groups_(shape.in_pieces(pass.sequences)),
        groups_(head_groups(shape.attention, in_groups_ ? shape.long_context.head_groups : 1)),
        qkv_(pass.keep(2, shape.attention.query_width() + 2 * shape.attention.kv_width())),
        output_(pass.keep(1, shape.attention.query_width())),
        log_sums_(pass.template keep<float>(1, in_groups_ ? groups_.back().sums_end() : shape.attention.heads)
                      .value) {
    require(pass.sequences.tokens() == pass.input.rows, "a block has ", pass.input.rows,
            " rows of input, but its sequences have ", pass.sequences.tokens(), " tokens");
    if constexpr (has_rope) {
      angles_ =
          rope_angles(stream_, pass.scratch, shape.rope, pass.sequences.positions, shape.attention.head_size);
    }
  }

  /// Queries, keys and values side by side. If they are missing, the block projects them before `attend`.
  [[nodiscard]] const Kept<T>& qkv() const { return qkv_; }
  [[nodiscard]] Matrix<T> output() const { return output_.value; }

  /// Makes `output`, unless it was saved.
  void attend() {
    if (in_groups_) {
      for (const HeadGroup& group : groups_) {
        if (output_.missing) attend_group(group);
      }
      return;
    }
    // Without a norm they are turned where they lie, and saved so.
    turned_ = has_norm() ? beside(projected(), pass_.scratch) : projected();
    if (qkv_.missing || has_norm()) turn(turned_, projected());
    if (output_.missing)
      attention(stream_, pass_.scratch, shape_.attention, pass_.sequences, {output(), log_sums_}, turned_);
  }

  /// Returns the gradient of `qkv`, which lies in `scratch` or in its place. `output_grad(group, matrix)`
  /// must set the gradient of a group's output.
  template <class OutputGrad>
  Matrix<T> backward(Scratch& scratch, const BlockParts<float>& grads, OutputGrad output_grad) const {
    if (in_groups_) {
      for (const HeadGroup& group : groups_) group_backward(scratch, group, grads, output_grad);
      return qkv_.value;
    }
    const auto qkv_grad = scratch.matrix<T>(tokens(), qkv_.value.cols);
    Scratch rest = scratch;
    const auto out_grad = rest.matrix<T>(tokens(), output().cols);
    output_grad(groups_.front(), out_grad);
    const Qkv<T> projected_grad = split_qkv(qkv_grad, shape_.attention);
    const Qkv<T> turned_grad = has_norm() ? beside(projected_grad, rest) : projected_grad;
    attention_backward(stream_, rest, shape_.attention, pass_.sequences, turned_grad, out_grad,
                       {output(), log_sums_}, turned_);
    turn_backward(rest, grads, projected_grad, turned_grad, projected());
    return qkv_grad;
  }

 private:
  static constexpr bool has_rope = Kind == BlockKind::llama;

  [[nodiscard]] bool has_norm() const { return !w_.q_gain.empty(); }
  [[nodiscard]] Index tokens() const { return pass_.input.rows; }
  [[nodiscard]] Qkv<T> projected() const { return split_qkv(qkv_.value, shape_.attention); }

  /// The keys lie directly behind the queries in every row, so RoPE turns both at once.
  static Matrix<T> queries_and_keys(const Qkv<T>& in) { return in.q.slice_cols(0, in.q.cols + in.k.cols); }

  /// The same values, with new room for queries and keys.
  Qkv<T> beside(const Qkv<T>& in, Scratch& scratch) const {
    const auto qk = scratch.matrix<T>(tokens(), in.q.cols + in.k.cols);
    return {qk.slice_cols(0, in.q.cols), qk.slice_cols(in.q.cols, in.k.cols), in.v};
  }

  /// Without a norm, `to` holds the numbers of `from` already.
  void turn([[maybe_unused]] const Qkv<T>& to, [[maybe_unused]] const Qkv<T>& from) const {
    if constexpr (has_rope) {
      if (has_norm()) {
        normalize(stream_, shape_.norm, to.q, from.q, w_.q_gain);
        normalize(stream_, shape_.norm, to.k, from.k, w_.k_gain);
      }
      rope(stream_, queries_and_keys(to), angles_);
    }
  }

  /// Without a norm, the result stays in `to_grad`.
  void turn_backward([[maybe_unused]] Scratch scratch, [[maybe_unused]] const BlockParts<float>& grads,
                     [[maybe_unused]] const Qkv<T>& from_grad, [[maybe_unused]] const Qkv<T>& to_grad,
                     [[maybe_unused]] const Qkv<T>& from) const {
    if constexpr (has_rope) {
      rope_backward(stream_, queries_and_keys(to_grad), angles_);
      if (!has_norm()) return;
      normalize_backward(stream_, scratch, shape_.norm, NormGrads<T>{from_grad.q, grads.q_gain}, to_grad.q,
                         from.q, w_.q_gain);
      normalize_backward(stream_, scratch, shape_.norm, NormGrads<T>{from_grad.k, grads.k_gain}, to_grad.k,
                         from.k, w_.k_gain);
    }
  }

  /// A turned copy of the group's heads.
  Qkv<T> gather(Scratch& scratch, const HeadGroup& group) const {
    const Qkv<T> in = group.allocate<T>(scratch, tokens());
    copy_qkv(stream_, in, group.inputs(projected()));
    turn(in, group.inputs(projected()));
    return in;
  }

  void attend_group(const HeadGroup& group) const {
    Scratch scratch = pass_.scratch;
    const Qkv<T> in = gather(scratch, group);
    const Attended<T> result{scratch.matrix<T>(tokens(), in.q.cols), group.log_sums(log_sums_)};
    attention(stream_, scratch, group.shape, pass_.sequences, result, in);
    cast(stream_, group.outputs(output()), result.out);
  }

  /// The group's queries, keys and values become their gradients.
  template <class OutputGrad>
  void group_backward(Scratch scratch, const HeadGroup& group, const BlockParts<float>& grads,
                      OutputGrad output_grad) const {
    const Qkv<T> in = gather(scratch, group);
    const Attended<T> result{scratch.matrix<T>(tokens(), in.q.cols), group.log_sums(log_sums_)};
    cast(stream_, result.out, group.outputs(output()));
    const auto out_grad = scratch.matrix<T>(tokens(), in.q.cols);
    output_grad(group, out_grad);
    const Qkv<T> in_grad = group.allocate<T>(scratch, tokens());
    attention_backward(stream_, scratch, group.shape, pass_.sequences, in_grad, out_grad, result, in);
    const Qkv<T> home = group.inputs(projected());
    const Qkv<T> home_grad = has_norm() ? Qkv<T>{in.q, in.k, in_grad.v} : in_grad;
    turn_backward(scratch, grads, home_grad, in_grad, home);
    copy_qkv(stream_, home, home_grad);
  }

  Pass<Stream, T>& pass_;
  Stream& stream_;
  BlockShape shape_;
  BlockParts<const T> w_;
  bool in_groups_;
  std::vector<HeadGroup> groups_;
  Kept<T> qkv_, output_;
  Matrix<float> log_sums_;
  RopeAngles angles_{};
  Qkv<T> turned_{};
};

}  // namespace megatrain::detail
