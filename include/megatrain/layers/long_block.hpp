// One pass of a GPT or Llama block over long sequences: the block's own mathematics, in little memory.
//
// Only queries, keys, values and attention's output exist for all tokens at once. Attention takes them a
// group of heads at a time. All else treats each token alone, and goes a tile of tokens at a time.
#pragma once

#include <algorithm>
#include <vector>

#include "megatrain/layers/long_context.hpp"
#include "megatrain/layers/pass.hpp"
#include "megatrain/ops/gelu.hpp"
#include "megatrain/ops/head_groups.hpp"
#include "megatrain/ops/linear.hpp"
#include "megatrain/ops/swiglu.hpp"

namespace megatrain::detail {

template <BlockKind Kind, class Stream, class T>
class LongBlock {
 public:
  /// Queues what both passes start with: attention's inputs and output, unless they were saved.
  LongBlock(Pass<Stream, T>& pass, const LongContext& options, const BlockShape& shape,
            const BlockParts<const T>& weights)
      : pass_(pass),
        stream_(pass.stream),
        shape_(shape),
        w_(weights),
        tile_tokens_(options.tile_tokens),
        groups_(head_groups(shape.attention, options.head_groups)),
        qkv_(pass.keep(2, shape.attention.query_width() + 2 * shape.attention.kv_width())),
        attended_(pass.keep(1, shape.attention.query_width())),
        log_sums_(pass.template keep<float>(1, groups_.back().sums_end()).value),
        middle_(pass.offer(3, pass.input.cols)),
        expanded_(pass.offer(4, expanded_width())) {
    if constexpr (is_llama) {
      angles_ =
          rope_angles(stream_, pass.scratch, shape.rope, pass.sequences.positions, shape.attention.head_size);
    }
    if (qkv_.missing) {
      for (Rows rows : tiles(pass.scratch))
        project(rows(qkv_.value), normalized(rows, rows(pass.input), w_.norm1), w_.qkv);
    }
    if (attended_.missing) {
      for (const HeadGroup& group : groups_) attend(group);
    }
  }

  void forward(Matrix<T> output) const {
    for (Rows rows : tiles(pass_.scratch)) {
      const Mlp mlp = expand(rows);
      const auto activated = rows.temporary(shape_.mlp_width);
      if constexpr (is_llama) {
        swiglu(stream_, activated, mlp.expanded);
      } else {
        gelu(stream_, activated, mlp.expanded);
      }
      project(rows(output), activated, w_.down, mlp.middle);
    }
  }

  /// `input_grad` first holds the gradient of `middle`. Queries, keys and values become their gradients.
  void backward(const BlockParts<float>& grads, Matrix<const T> output_grad, Matrix<T> input_grad) const {
    for (const Rows& rows : tiles(pass_.scratch))
      mlp_backward(rows, grads, rows(output_grad), rows(input_grad));
    for (const HeadGroup& group : groups_) attend_backward(group, grads, input_grad);
    for (Rows rows : tiles(pass_.scratch)) {
      const auto branch = normalized(rows, rows(pass_.input), w_.norm1);
      add_gradients(rows, grads.qkv, rows(qkv_.value), branch);
      linear_input_grad(stream_, branch, rows(qkv_.value), oriented(w_.qkv.weight));
      normalize_backward(stream_, rows.scratch, shape_.norm,
                         NormGrads<T>{rows(input_grad), grads.norm1.weight, grads.norm1.bias}, branch,
                         rows(pass_.input), w_.norm1.weight, rows(input_grad));
    }
  }

 private:
  static constexpr bool is_llama = Kind == BlockKind::llama;
  using Weights = typename BlockParts<const T>::Affine;
  using Gradients = typename BlockParts<float>::Affine;

  /// A tile of tokens, and the scratch that is its own while it lasts.
  struct Rows {
    Index first, count;
    Scratch scratch;

    template <class U>
    Matrix<U> operator()(Matrix<U> all) const {
      return all.slice_rows(first, count);
    }
    Matrix<T> temporary(Index cols) { return scratch.matrix<T>(count, cols); }
    Matrix<T> place(const Kept<T>& offered, Index cols) {
      return offered.value.empty() ? temporary(cols) : (*this)(offered.value);
    }
  };

  struct Mlp {
    Matrix<T> middle, input, expanded;
  };

  [[nodiscard]] std::vector<Rows> tiles(const Scratch& scratch) const {
    std::vector<Rows> all;
    for (Index first = 0; first < tokens(); first += tile_tokens_)
      all.push_back({first, std::min(tile_tokens_, tokens() - first), scratch});
    return all;
  }

  [[nodiscard]] Index tokens() const { return pass_.input.rows; }
  [[nodiscard]] Index expanded_width() const { return (is_llama ? 2 : 1) * shape_.mlp_width; }
  [[nodiscard]] Qkv<T> projected(const HeadGroup& group) const {
    return group.inputs(split_qkv(qkv_.value, shape_.attention));
  }
  static Operand oriented(Operand matrix) { return is_llama ? matrix : transposed(matrix); }

  void project(Matrix<T> y, Operand x, const Weights& w, Operand residual = {}) const {
    linear(stream_, y, x, oriented(w.weight), w.bias, residual);
  }

  void add_gradients(const Rows& rows, const Gradients& grads, Matrix<const T> y_grad, Operand x) const {
    linear_weight_grad(stream_, rows.scratch, oriented(grads.weight), grads.bias, y_grad, x);
  }

  Matrix<T> normalized(Rows& rows, Matrix<const T> x, const Weights& w) const {
    const auto y = rows.temporary(x.cols);
    normalize(stream_, shape_.norm, y, x, w.weight, w.bias);
    return y;
  }

  /// From attention's output to the activation's input, computed or taken from what was saved.
  Mlp expand(Rows& rows) const {
    const auto middle = rows.place(middle_, pass_.input.cols);
    if (middle_.missing) project(middle, rows(attended_.value), w_.out, rows(pass_.input));
    const auto input = normalized(rows, middle, w_.norm2);
    const auto expanded = rows.place(expanded_, expanded_width());
    if (expanded_.missing) project(expanded, input, w_.up);
    return {middle, input, expanded};
  }

  void mlp_backward(Rows rows, const BlockParts<float>& grads, Matrix<const T> output_grad,
                    Matrix<T> middle_grad) const {
    const Mlp mlp = expand(rows);
    const auto activated = rows.temporary(shape_.mlp_width);
    linear_input_grad(stream_, activated, output_grad, oriented(w_.down.weight));
    if constexpr (is_llama) {
      swiglu_backward(stream_, mlp.expanded, activated);
    } else {
      gelu_backward(stream_, mlp.expanded, activated);
    }
    add_gradients(rows, grads.down, output_grad, activated);
    add_gradients(rows, grads.up, mlp.expanded, mlp.input);
    const auto branch_grad = mlp.input;
    linear_input_grad(stream_, branch_grad, mlp.expanded, oriented(w_.up.weight));
    normalize_backward(stream_, rows.scratch, shape_.norm,
                       NormGrads<T>{middle_grad, grads.norm2.weight, grads.norm2.bias}, branch_grad,
                       mlp.middle, w_.norm2.weight, output_grad);
    add_gradients(rows, grads.out, middle_grad, rows(attended_.value));
  }

  /// A copy of the group's heads, normalised and turned. A gradient has the stride of its tensor, so only a
  /// narrow copy can have a narrow gradient.
  Qkv<T> gather(Scratch& scratch, const HeadGroup& group) const {
    const Qkv<T> from = projected(group);
    const Qkv<T> in = group.allocate<T>(scratch, tokens());
    copy_qkv(stream_, in, from);
    if constexpr (is_llama) {
      if (!w_.q_gain.empty()) {
        normalize(stream_, shape_.norm, in.q, from.q, w_.q_gain);
        normalize(stream_, shape_.norm, in.k, from.k, w_.k_gain);
      }
      rope(stream_, in.q, angles_);
      rope(stream_, in.k, angles_);
    }
    return in;
  }

  void attend(const HeadGroup& group) const {
    Scratch scratch = pass_.scratch;
    const Qkv<T> in = gather(scratch, group);
    const Attended<T> result{scratch.matrix<T>(tokens(), in.q.cols), group.log_sums(log_sums_)};
    attention(stream_, scratch, group.shape, pass_.sequences, result, in);
    cast(stream_, group.outputs(attended_.value), result.out);
  }

  void attend_backward(const HeadGroup& group, const BlockParts<float>& grads, Matrix<T> middle_grad) const {
    Scratch scratch = pass_.scratch;
    const Qkv<T> in = gather(scratch, group);
    const Attended<T> result{scratch.matrix<T>(tokens(), in.q.cols), group.log_sums(log_sums_)};
    cast(stream_, result.out, group.outputs(attended_.value));
    const auto out_grad = scratch.matrix<T>(tokens(), in.q.cols);
    const auto out_weight =
        is_llama ? group.outputs(w_.out.weight) : w_.out.weight.slice_rows(group.query_col, in.q.cols);
    for (const Rows& rows : tiles(scratch))
      linear_input_grad(stream_, rows(out_grad), rows(middle_grad), oriented(out_weight));

    Qkv<T> in_grad = group.allocate<T>(scratch, tokens());
    attention_backward(stream_, scratch, group.shape, pass_.sequences, in_grad, out_grad, result, in);
    const Qkv<T> home = projected(group);
    if constexpr (is_llama) {
      rope_backward(stream_, in_grad.q, angles_);
      rope_backward(stream_, in_grad.k, angles_);
      if (!w_.q_gain.empty()) {
        normalize_backward(stream_, scratch, shape_.norm, NormGrads<T>{in.q, grads.q_gain}, in_grad.q, home.q,
                           w_.q_gain);
        normalize_backward(stream_, scratch, shape_.norm, NormGrads<T>{in.k, grads.k_gain}, in_grad.k, home.k,
                           w_.k_gain);
        in_grad = {in.q, in.k, in_grad.v};
      }
    }
    copy_qkv(stream_, home, in_grad);
  }

  const Pass<Stream, T>& pass_;
  Stream& stream_;
  BlockShape shape_;
  BlockParts<const T> w_;
  Index tile_tokens_;
  std::vector<HeadGroup> groups_;
  Kept<T> qkv_;  // Before the heads' norm and RoPE.
  Kept<T> attended_;
  Matrix<float> log_sums_;
  Kept<T> middle_, expanded_;  // Empty unless they are saved.
  RopeAngles angles_{};
};

}  // namespace megatrain::detail
