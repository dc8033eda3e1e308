// What a layer is given for one call: a stream to queue work on, memory, its weights and its matrices. Every
// matrix has a row for each token of the micro-batch. A pass owns nothing, and lasts only for the call.
//
//   the layer            is given
//   a Layer              ForwardPass and BackwardPass
//   the InputLayer       EmbedPass and EmbedBackwardPass
//   the HeadLayer        LossPass and PredictPass
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "megatrain/core/attention.hpp"
#include "megatrain/core/bf16.hpp"
#include "megatrain/core/fp8_memory.hpp"
#include "megatrain/core/pass_cache.hpp"
#include "megatrain/core/pass_columns.hpp"
#include "megatrain/core/pass_images.hpp"
#include "megatrain/core/scratch.hpp"
#include "megatrain/memory/layout.hpp"

namespace megatrain {

/// The memory for an intermediate result, as `Pass::keep` gives it.
template <class T>
struct Kept {
  Matrix<T> value;
  bool missing;  ///< The layer must compute the value. Otherwise the forward pass has saved it.
};

/// The saved activations of one call: memory that lasts from a layer's forward pass to its backward pass.
struct Saved {
  Scratch memory{};
  int level = 0;                 ///< Results that are offered at this level or below are saved.
  bool filled = false;           ///< The memory holds the forward pass's results.
  int* highest_level = nullptr;  ///< If given, it is raised to the highest level that the layer offers.
};

/// Which piece of a layer a call is for. A trainer calls a layer that `has_stages()` for its first stage and
/// then for its second, as if they were two layers. It calls every other layer whole.
enum class Stage : std::uint8_t {
  whole,
  first,  ///< The first stage is called for each micro-batch.
  /// The second stage is called for all tokens of a wave at once, so that each segment of its weights is
  /// needed only once. Its `sequences` do not say where samples start, and its `input_grad` is the same
  /// memory as its `output_grad`.
  second,
};

/// What a layer's forward pass and its backward pass have in common. A copy of a pass takes its temporaries
/// from a copy of the scratch, so they are free again when the copy ends.
template <class Stream, Scalar T>
struct Pass {
  Stream& stream;
  Scratch scratch;
  Saved saved;
  Sequences sequences;
  Tile<const T> weights;
  Matrix<const T> input;
  Stage stage = Stage::whole;
  PassColumns columns{};    ///< The columns that the layer declares.
  detail::Fp8Memory fp8{};  ///< It lets a `Linear` round less often to fp8.
  PassCache cache{};        ///< It is active only while a model generates text, and never in a second stage.
  PassImages<T> images{};   ///< Only the layers of a `Tower` are given any.
  /// The layer should take more scratch where that saves time. The planner tries a model with stages both
  /// ways, and a forward pass and its backward pass always agree.
  bool ample_scratch = false;

  /// No sequence has more tokens than this, counting those that are in the cache or are yet to come there.
  [[nodiscard]] Index longest_sequence() const {
    return cache.active() ? cache.sequences().max_length : sequences.length;
  }

  /// Takes a matrix with a row for each token from the scratch.
  template <class U = T>
  Matrix<U> temporary(Index cols) {
    return scratch.template matrix<U>(input.rows, cols);
  }

  /// Takes a temporary that the layer offers to save for its backward pass, instead of computing it again.
  ///
  ///   const auto [z, missing] = pass.keep(1, width);
  ///   if (missing) linear(pass.stream, z, pass.input, pass.weights[0]);
  ///
  /// Levels count from 1, which should spare the most work for its bytes. The planner measures what each
  /// level costs, and chooses. Both passes must make the same offers in the same order. The backward pass may
  /// overwrite the value.
  template <class U = T>
  Kept<U> keep(int level, Index cols) {
    detail::require(level >= 1, "keep: levels count from 1, not ", level);
    return keep_matrix<U>(level, input.rows, cols);
  }

  /// Works as `keep` does, with any number of rows. It also takes level 0, which is saved whenever anything
  /// is. That is for a result which the backward pass must not compute again.
  template <class U = T>
  Kept<U> keep_matrix(int level, Index rows, Index cols) {
    const Kept<U> offered = offer_matrix<U>(level, rows, cols);
    // At level 0 the temporary is always taken, so that a pass which saves nothing needs no more scratch.
    const bool takes_scratch = level == 0 || !is_saved(level);
    const Matrix<U> spare = takes_scratch ? scratch.template matrix<U>(rows, cols) : Matrix<U>{};
    return is_saved(level) ? offered : Kept<U>{spare, true};
  }

  /// Works as `keep` does, but a result that is not saved gets no memory. The layer can then compute it piece
  /// by piece.
  template <class U = T>
  Kept<U> offer(int level, Index cols) {
    detail::require(level >= 1, "keep: levels count from 1, not ", level);
    return offer_matrix<U>(level, input.rows, cols);
  }

  /// Works as `offer` does, with any number of rows, and level 0 too.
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
  Matrix<T> output;  ///< The layer sets it.
  /// The `auxiliary_size()` sums that the layer reports of a step, such as a loss of its own. The layer adds
  /// to them. The view is empty where nobody collects them.
  DeviceView<float> auxiliary{};
};

template <class Stream, Scalar T>
struct BackwardPass : Pass<Stream, T> {
  /// The layer adds to these. A frozen parameter's gradient is empty, and the library's ops then skip it.
  Tile<float> grads;
  Matrix<const T> output_grad;
  Matrix<T> input_grad;  ///< The layer sets it.
  /// The step's loss is this factor times a sum over tokens. `output_grad` includes it already; the gradient
  /// of a loss of the layer's own must be scaled alike.
  float grad_scale = 1;
  /// The layer's auxiliary sums, as the step's forward passes have left them so far.
  DeviceView<const float> auxiliary{};
  /// The sums of all layers, one after another. They cover the whole step if some layer `needs_whole_step()`.
  DeviceView<const float> step_auxiliary{};
};

/// Calls a layer from a loop of your own. It saves nothing, so `run_backward` computes again what it needs.
/// Only attention and positions need `sequences`.
template <class L, class Stream, class T>
void run_forward(const L& layer, Stream& stream, Scratch scratch, Tile<const T> weights, ConstMatrix<T> input,
                 Matrix<T> output, const Sequences& sequences = {}, const PassColumns& columns = {}) {
  ForwardPass<Stream, T> pass{{stream, scratch, {}, sequences, weights, input, Stage::whole, columns},
                              output};
  layer.forward(pass);
}

template <class L, class Stream, class T>
void run_backward(const L& layer, Stream& stream, Scratch scratch, Tile<const T> weights, Tile<float> grads,
                  ConstMatrix<T> input, ConstMatrix<T> output_grad, Matrix<T> input_grad,
                  const Sequences& sequences = {}, const PassColumns& columns = {}) {
  BackwardPass<Stream, T> pass{{stream, scratch, {}, sequences, weights, input, Stage::whole, columns},
                               grads,
                               output_grad,
                               input_grad};
  layer.backward(pass);
}

/// What the first layer is given to look tokens up. A table that is streamed holds only the rows that the
/// batch uses, so a token's row need not be its id.
template <class Stream, Scalar T>
struct EmbedPass {
  Stream& stream;
  Scratch scratch;
  DeviceView<const Token> rows;  ///< Each token's row in `table`.
  Matrix<const T> table;
  Matrix<T> output;                     ///< The layer sets it.
  DeviceView<const Token> tokens{};     ///< Each token's id.
  TrainedRows<const T> trained_rows{};  ///< These replace rows of the table: see `Param::is_token_table`.
  PassColumns columns{};                ///< The columns that the layer declares.
};

template <class Stream, Scalar T>
struct EmbedBackwardPass {
  Stream& stream;
  Scratch scratch;
  DeviceView<const Token> rows;  ///< Each token's row in `table_grad`.
  Matrix<float> table_grad;      ///< The layer adds to it.
  Matrix<const T> output_grad;
  DeviceView<const Token> tokens{};        ///< Each token's id.
  TrainedRows<float> trained_rows_grad{};  ///< The layer adds to it.
  PassColumns columns{};                   ///< The columns that the layer declares.
};

/// What the last layer is given to compute logits.
template <class Stream, Scalar T>
struct PredictPass {
  Stream& stream;
  Scratch scratch;
  Tile<const T> weights;
  Matrix<const T> table;  ///< The first layer's whole table, if the head is tied to it.
  Matrix<const T> input;
  TrainedRows<const T> tied_rows{};  ///< The trained rows that replace some rows of that table.
  /// The columns that the head declares. A prediction can do without those that only the loss reads.
  PassColumns columns{};
};

/// What the last layer is given to compute the loss. Its forward and backward passes are one call, so that
/// the logits need not be saved.
template <class Stream, Scalar T>
struct LossPass : PredictPass<Stream, T> {
  DeviceView<const Token> targets;
  DeviceView<float> losses;  ///< The head sets each token's loss, and 0 where there is no target.
  /// The head computes the gradients of `grad_scale` times the summed losses. If it is 0, it computes none.
  float grad_scale = 0;
  Tile<float> grads{};         ///< The head adds to these.
  Matrix<float> table_grad{};  ///< A tied head adds to it. It is empty if the table is frozen.
  Matrix<T> input_grad{};      ///< The head sets it, unless `grad_scale` is 0.
  /// Each token's factor in those gradients, but not in `losses`. An empty view means 1 for every token.
  DeviceView<const float> loss_weights{};
  Sequences sequences{};
  /// If not empty, it lists the tokens that have targets, perhaps followed by some -1. The other tokens need
  /// no logits.
  DeviceView<const Token> target_rows{};
  TrainedRows<float> tied_rows_grad{};  ///< A tied head adds to it.
  /// An evaluation may give a zero for each token here. The head sets it to 1 if the token's target has the
  /// largest logit.
  DeviceView<Token> correct{};
};

}  // namespace megatrain
