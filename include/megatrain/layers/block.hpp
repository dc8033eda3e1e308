// One pass of the transformer block that GPT and Llama share:
//
//   middle = x + out(attention(qkv(norm1(x))))        y = middle + down(activation(up(norm2(middle))))
//
// All but attention treats each token alone. On long sequences it goes a tile of tokens at a time, so that
// only queries, keys, values and attention's output exist for all tokens at once. Otherwise there is one
// tile.
#pragma once

#include <algorithm>
#include <vector>

#include "megatrain/layers/block_heads.hpp"
#include "megatrain/ops/gelu.hpp"
#include "megatrain/ops/linear.hpp"
#include "megatrain/ops/swiglu.hpp"

namespace megatrain::detail {

template <BlockKind Kind, class Stream, class T>
class Block {
 public:
  /// Queues what both passes start with: attention's inputs and output, unless they were saved.
  Block(Pass<Stream, T>& pass, const BlockShape& shape, const BlockParts<const T>& weights)
      : pass_(pass),
        stream_(pass.stream),
        shape_(shape),
        w_(weights),
        heads_(pass, shape, weights),
        middle_(pass.offer(3, pass.input.cols)),
        expanded_(pass.offer(4, expanded_width())) {
    if (heads_.qkv().missing) {
      const bool whole = !shape.in_pieces(pass.sequences);
      if (whole) normed_input_.value = pass.temporary(pass.input.cols);
      for (Rows rows : tiles(pass.scratch)) project(rows(heads_.qkv().value), normed_input(rows), w_.qkv);
      normed_input_.missing = !whole;
    }
    heads_.attend();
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

  /// `input_grad` first holds the gradient of `middle`.
  void backward(const BlockParts<float>& grads, Matrix<const T> output_grad, Matrix<T> input_grad) const {
    Scratch scratch = pass_.scratch;
    for (const Rows& rows : tiles(scratch)) mlp_backward(rows, grads, rows(output_grad), rows(input_grad));

    const Matrix<T> qkv_grad = heads_.backward(scratch, grads, [&](const HeadGroup& group, Matrix<T> grad) {
      const auto weight =
          is_llama ? group.outputs(w_.out.weight) : w_.out.weight.slice_rows(group.query_col, grad.cols);
      for (const Rows& rows : tiles(scratch))
        linear_input_grad(stream_, rows(grad), rows(input_grad), oriented(weight));
    });

    for (Rows rows : tiles(scratch)) {
      const auto branch = normed_input(rows);  // And then its gradient.
      add_gradients(rows, grads.qkv, rows(qkv_grad), branch);
      linear_input_grad(stream_, branch, rows(qkv_grad), oriented(w_.qkv.weight));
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
    Matrix<T> place(const Kept<T>& kept, Index cols) {
      return kept.value.empty() ? temporary(cols) : (*this)(kept.value);
    }
  };

  struct Mlp {
    Matrix<T> middle, input, expanded;
  };

  [[nodiscard]] std::vector<Rows> tiles(const Scratch& scratch) const {
    const Index tokens = pass_.input.rows;
    const Index size = shape_.in_pieces(pass_.sequences) ? shape_.long_context.tile_tokens : tokens;
    std::vector<Rows> all;
    for (Index first = 0; first < tokens; first += size)
      all.push_back({first, std::min(size, tokens - first), scratch});
    return all;
  }

  [[nodiscard]] Index expanded_width() const { return (is_llama ? 2 : 1) * shape_.mlp_width; }
  static Operand oriented(Operand matrix) { return is_llama ? matrix : transposed(matrix); }

  void project(Matrix<T> y, Operand x, const Weights& w, Operand residual = {}) const {
    linear(stream_, y, x, oriented(w.weight), w.bias, residual);
  }

  void add_gradients(const Rows& rows, const Gradients& grads, Matrix<const T> y_grad, Operand x) const {
    linear_weight_grad(stream_, rows.scratch, oriented(grads.weight), grads.bias, y_grad, x);
  }

  Matrix<T> normed_input(Rows& rows) const {
    const auto y = rows.place(normed_input_, pass_.input.cols);
    if (normed_input_.missing)
      normalize(stream_, shape_.norm, y, rows(pass_.input), w_.norm1.weight, w_.norm1.bias);
    return y;
  }

  /// From attention's output to the activation's input, computed or taken from what was saved.
  Mlp expand(Rows& rows) const {
    const auto middle = rows.place(middle_, pass_.input.cols);
    if (middle_.missing) project(middle, rows(heads_.output()), w_.out, rows(pass_.input));
    const auto input = rows.temporary(middle.cols);
    normalize(stream_, shape_.norm, input, middle, w_.norm2.weight, w_.norm2.bias);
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
    add_gradients(rows, grads.out, middle_grad, rows(heads_.output()));
  }

  const Pass<Stream, T>& pass_;
  Stream& stream_;
  BlockShape shape_;
  BlockParts<const T> w_;
  BlockHeads<Kind, Stream, T> heads_;
  Kept<T> middle_, expanded_;       // Empty unless they are saved.
  Kept<T> normed_input_{{}, true};  // With one tile, it lasts from the first projection to its gradient.
};

}  // namespace megatrain::detail
