// What a layer is given for one micro-batch. All matrices have a row per token.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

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

/// A trainer calls a layer that `has_stages()` for each in turn, as if they were two layers.
enum class Stage : std::uint8_t {
  whole,
  first,  ///< On each micro-batch.
  /// On all tokens of a wave at once, so that each segment is needed once. Its `sequences` do not say where
  /// samples start, and its `input_grad` lies where its `output_grad` does.
  second,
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
  Stage stage = Stage::whole;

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
    detail::require(level >= 1, "keep: levels count from 1, not ", level);
    return keep_matrix<U>(level, input.rows, cols);
  }

  /// As `keep`, with any number of rows. Level 0 is for what backward must not compute again, if anything is
  /// saved.
  template <class U = T>
  Kept<U> keep_matrix(int level, Index rows, Index cols) {
    const Kept<U> offered = offer_matrix<U>(level, rows, cols);
    // At level 0 the temporary is always taken, so that a pass which saves nothing needs no more scratch.
    const Matrix<U> spare =
        level == 0 || !is_saved(level) ? scratch.template matrix<U>(rows, cols) : Matrix<U>{};
    return is_saved(level) ? offered : Kept<U>{spare, true};
  }

  /// As `keep`, but a result that is not saved gets no memory: the layer can then make it piece by piece.
  template <class U = T>
  Kept<U> offer(int level, Index cols) {
    detail::require(level >= 1, "keep: levels count from 1, not ", level);
    return offer_matrix<U>(level, input.rows, cols);
  }

  template <class U = T>
  Kept<U> offer_matrix(int level, Index rows, Index cols) {
    if (saved.highest_level != nullptr) *saved.highest_level = std::max(*saved.highest_level, level);
    if (!is_saved(level)) return {{}, true};
    return {saved.memory.template matrix<U>(rows, cols), !saved.filled};
  }

 private:
  [[nodiscard]] bool is_saved(int level) const {
    return level <= saved.level && (level > 0 || !saved.memory.empty());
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
  /// Those of all layers, one after another. They are the whole step's if some layer `needs_whole_step()`.
  DeviceView<const float> step_auxiliary{};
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
  DeviceView<const Token> tokens{};     ///< The ids behind `rows`.
  TrainedRows<const T> trained_rows{};  ///< These replace rows of the table: see `Param::is_token_table`.
};

template <class Stream, Scalar T>
struct EmbedBackwardPass {
  Stream& stream;
  Scratch scratch;
  DeviceView<const Token> rows;
  Matrix<float> table_grad;  ///< To be added to.
  Matrix<const T> output_grad;
  DeviceView<const Token> tokens{};        ///< The ids behind `rows`.
  TrainedRows<float> trained_rows_grad{};  ///< To be added to.
};

/// For the last layer, to give its logits.
template <class Stream, Scalar T>
struct PredictPass {
  Stream& stream;
  Scratch scratch;
  Tile<const T> weights;
  Matrix<const T> table;  ///< The first layer's whole table, if the head is tied to it.
  Matrix<const T> input;
  TrainedRows<const T> tied_rows{};  ///< The trained rows that replace some of that table's.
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
  /// If not empty, the tokens that have targets, and perhaps some -1 behind them. The others need no logits.
  DeviceView<const Token> target_rows{};
  TrainedRows<float> tied_rows_grad{};  ///< To be added to.
  /// In an evaluation it may have a zero for each token. That is to be set to 1 if the token's target has the
  /// largest logit.
  DeviceView<Token> correct{};
};

}  // namespace megatrain
