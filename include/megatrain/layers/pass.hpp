// What a layer is given for one micro-batch. All matrices have a row per token.
#pragma once

#include <algorithm>
#include <cstddef>

#include "megatrain/core/attention.hpp"
#include "megatrain/core/bf16.hpp"
#include "megatrain/core/scratch.hpp"
#include "megatrain/memory/layout.hpp"

namespace megatrain {

/// An intermediate result, and whether it still has to be computed.
template <class T>
struct Kept {
  Matrix<T> value;
  bool missing;
};

/// Memory that lasts from a layer's forward pass to its backward pass.
struct Saved {
  Scratch memory{};
  int level = 0;  ///< Results offered at this level or below are saved. 0 saves none.
  bool filled = false;
  int* highest_level = nullptr;  ///< If given, follows the highest level offered.
};

/// The part that the forward and the backward pass have in common.
template <class Stream, Scalar T>
struct Pass {
  Stream& stream;
  Scratch scratch;
  Saved saved;
  Sequences sequences;
  Tile<const T> weights;
  Matrix<const T> input;

  /// A temporary with a row per token.
  template <class U = T>
  Matrix<U> temporary(Index cols) {
    return scratch.template matrix<U>(input.rows, cols);
  }

  /// A temporary that the layer offers to save for its backward pass, instead of computing it again. Levels
  /// count from 1, the best bargain first; the planner measures their cost and chooses. Both passes must
  /// make the same offers in the same order. The backward pass may overwrite the value.
  template <class U = T>
  Kept<U> keep(int level, Index cols) {
    const Kept<U> offered = offer<U>(level, cols);
    return level > saved.level ? Kept<U>{temporary<U>(cols), true} : offered;
  }

  /// As `keep`, but a result that is not saved gets no memory: the layer can then make it piece by piece.
  template <class U = T>
  Kept<U> offer(int level, Index cols) {
    detail::require(level >= 1, "keep: levels count from 1, not ", level);
    if (saved.highest_level != nullptr) *saved.highest_level = std::max(*saved.highest_level, level);
    if (level > saved.level) return {{}, true};
    return {saved.memory.template matrix<U>(input.rows, cols), !saved.filled};
  }
};

template <class Stream, Scalar T>
struct ForwardPass : Pass<Stream, T> {
  Matrix<T> output;  ///< To be set.
  /// To be added to: the `auxiliary_size()` sums that the layer reports of a step, such as a loss of its own.
  /// Empty where nobody collects them.
  DeviceView<float> auxiliary{};
};

template <class Stream, Scalar T>
struct BackwardPass : Pass<Stream, T> {
  Tile<float> grads;  ///< To be added to. A frozen parameter's is empty, and the library's ops then skip it.
  Matrix<const T> output_grad;
  Matrix<T> input_grad;  ///< To be set.
  /// The step's loss is this times a sum over tokens. A loss of the layer's own scales its gradient alike.
  float grad_scale = 1;
  DeviceView<const float> auxiliary{};  ///< As the step's forward passes have left it so far.
};

/// Calls a layer from a loop of your own. It saves nothing, so `run_backward` computes again what it needs.
/// Only attention and positions need `sequences`.
template <class L, class Stream, class T>
void run_forward(const L& layer, Stream& stream, Scratch scratch, Tile<const T> weights, ConstMatrix<T> input,
                 Matrix<T> output, const Sequences& sequences = {}) {
  ForwardPass<Stream, T> pass{{stream, scratch, {}, sequences, weights, input}, output};
  layer.forward(pass);
}

template <class L, class Stream, class T>
void run_backward(const L& layer, Stream& stream, Scratch scratch, Tile<const T> weights, Tile<float> grads,
                  ConstMatrix<T> input, ConstMatrix<T> output_grad, Matrix<T> input_grad,
                  const Sequences& sequences = {}) {
  BackwardPass<Stream, T> pass{
      {stream, scratch, {}, sequences, weights, input}, grads, output_grad, input_grad};
  layer.backward(pass);
}

/// For the first layer. The table may hold just the rows in use: `rows` says which each token has.
template <class Stream, Scalar T>
struct EmbedPass {
  Stream& stream;
  Scratch scratch;
  DeviceView<const Token> rows;
  Matrix<const T> table;
  Matrix<T> output;
};

template <class Stream, Scalar T>
struct EmbedBackwardPass {
  Stream& stream;
  Scratch scratch;
  DeviceView<const Token> rows;
  Matrix<float> table_grad;  ///< To be added to.
  Matrix<const T> output_grad;
  DeviceView<const Token> tokens{};  ///< The ids behind `rows`.
};

/// For the last layer, to give its logits.
template <class Stream, Scalar T>
struct PredictPass {
  Stream& stream;
  Scratch scratch;
  Tile<const T> weights;
  Matrix<const T> table;  ///< The first layer's whole table, if the head is tied to it.
  Matrix<const T> input;
};

/// For the last layer, whose two passes are one, so that logits need not be kept.
template <class Stream, Scalar T>
struct LossPass : PredictPass<Stream, T> {
  DeviceView<const Token> targets;
  DeviceView<float> losses;  ///< To be set: one per token, 0 where there is no target.
  /// The gradients wanted are those of `grad_scale` times the summed losses. If it is 0, none are.
  float grad_scale = 0;
  Tile<float> grads{};
  Matrix<float> table_grad{};  ///< Empty if the table is frozen.
  Matrix<T> input_grad{};
  DeviceView<const float> loss_weights{};  ///< Each token's factor in those gradients. Empty means 1.
  Sequences sequences{};
};

}  // namespace megatrain
