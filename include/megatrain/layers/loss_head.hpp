// The usual head of a language model: the final norm, the projection onto the vocabulary, and cross-entropy.
//
//   logits = project(normalize(input))
//   loss = log(sum(exp(logits))) - logits[target]
//
// The logits of a whole micro-batch would be the largest matrix of a step, so they never exist. The head
// normalises a span of tokens at a time, and takes each chunk of that span forward and at once backward.
// Tokens without a target get no logits at all.
//
// With a teacher, a token's loss is instead the divergence between the teacher's softmax and its own.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "megatrain/layers/layer.hpp"
#include "megatrain/layers/parts/linear.hpp"
#include "megatrain/layers/parts/teacher_head.hpp"
#include "megatrain/layers/parts/trained_rows.hpp"
#include "megatrain/ops/cross_entropy.hpp"
#include "megatrain/ops/norm.hpp"
#include "megatrain/ops/select_rows.hpp"

namespace megatrain {

struct LossHead {
  static constexpr bool weighs_tokens = true;

  Index vocabulary = 0;
  Index width = 0;
  Norm norm{};
  bool tied = false;  ///< The head projects with the token embedding's table, and has no matrix of its own.
  std::string norm_name = "model.norm";
  std::string name = "lm_head.weight";
  float init_deviation = 0.02F;
  /// The most tokens that have logits at once. Smaller chunks take less memory, and larger ones spend less
  /// time adding to the weight's gradient.
  Index chunk_tokens = 4096;
  Index span_tokens = 32768;  ///< The most tokens that are normalised at once.
  LogitShape logit_shape{};
  /// With a teacher, the loss of a batch that has its hidden states is their divergence. A batch without them
  /// can still be scored, by its cross-entropy, but it cannot be trained on.
  std::optional<TeacherHead> teacher{};
  /// The loss divides the logits by this, so that its log-probabilities are those of sampling at that
  /// temperature. `predict` does not.
  float temperature = 1;

  [[nodiscard]] std::vector<Param> params() const {
    detail::require(vocabulary > 0 && width > 0 && chunk_tokens > 0 && span_tokens > 0,
                    "loss head: vocabulary ", vocabulary, ", width ", width, ", chunk ", chunk_tokens,
                    " and span ", span_tokens, " must be positive");
    std::vector<Param> all{
        {norm_name + ".weight", {width}, {.mean = 1 - norm.gain_offset}},
        {norm_name + ".bias", {norm.kind == NormKind::layer ? width : 0}},
        {.name = name,
         .shape = {tied ? 0 : vocabulary, width},
         .init = Init::normal(init_deviation),
         .projection = Projection{.by_default = false},
         .is_token_table = true},
    };
    if (!teacher) return all;
    detail::require(teacher->vocabulary <= vocabulary, "loss head: the teacher's ", teacher->vocabulary,
                    " token ids must be among the student's ", vocabulary);
    for (const Param& param : teacher->params()) all.push_back(param);
    return all;
  }

  [[nodiscard]] std::vector<Column> columns() const {
    return teacher ? teacher->columns() : std::vector<Column>{};
  }

  template <class Stream, class T>
  void predict(PredictPass<Stream, T>& pass, Matrix<float> logits) const {
    const auto hidden = normalized(pass);
    project(pass, logits, hidden);
    shape_logits(pass.stream, logits, logit_shape);
  }

  template <class Stream, class T>
  void loss(LossPass<Stream, T>& pass) const {
    if (pass.target_rows.empty()) {
      loss_of_all_tokens(pass);
    } else {
      loss_of_listed_tokens(pass);
    }
  }

 private:
  /// The parameters' numbers, in the order of `params()`.
  enum : std::uint8_t { gain, bias, matrix };

  /// The tokens of a span that have logits at once.
  template <class T>
  struct Chunk {
    Index first;             ///< The place of its first token in the span.
    Matrix<const T> hidden;  ///< These are normalised.
    Matrix<T> logits_grad;
    DeviceView<const Token> targets;
    DeviceView<float> losses;
    DeviceView<const float> weights;
    DeviceView<const Token> gathered_from;
  };

  template <class Stream, class T>
  void loss_of_all_tokens(const LossPass<Stream, T>& pass) const {
    for (Index first = 0; first < pass.input.rows; first += span_tokens) {
      const Index tokens = std::min(span_tokens, pass.input.rows - first);
      LossPass<Stream, T> span = pass;
      span.input = pass.input.slice_rows(first, tokens);
      span.columns = pass.columns.slice_rows(first, tokens);
      span.targets = pass.targets.slice(first, tokens);
      span.losses = pass.losses.slice(first, tokens);
      if (!pass.loss_weights.empty()) span.loss_weights = pass.loss_weights.slice(first, tokens);
      if (!pass.input_grad.empty()) span.input_grad = pass.input_grad.slice_rows(first, tokens);
      if (!pass.correct.empty()) span.correct = pass.correct.slice(first, tokens);
      span_loss(span);
    }
  }

  /// Gathers the tokens of `pass.target_rows` into spans without gaps, and scatters their results back. All
  /// other tokens get a loss and a gradient of zero.
  template <class Stream, class T>
  void loss_of_listed_tokens(const LossPass<Stream, T>& pass) const {
    Stream& stream = pass.stream;
    const bool training = pass.grad_scale != 0;
    zero(stream, pass.losses);
    if (training) combine(stream, pass.input_grad, 0, Matrix<T>{});
    for (Index first = 0; first < pass.target_rows.size; first += span_tokens) {
      const auto rows = pass.target_rows.slice(first, std::min(span_tokens, pass.target_rows.size - first));
      LossPass<Stream, T> span = pass;
      // The list may end in some -1. Their entries get the value `padding`.
      const auto gather_numbers = [&]<class U>(DeviceView<const U> all, U padding) {
        const auto gathered = span.scratch.template vector<U>(all.empty() ? 0 : rows.size);
        stream.for_each(gathered.size, detail::GatherNumbers<U>{gathered, all, rows, padding});
        return gathered;
      };
      const auto input = span.scratch.template matrix<T>(rows.size, width);
      detail::gather_rows(stream, input, pass.input, rows);
      span.input = input;
      span.input_grad = span.scratch.template matrix<T>(training ? rows.size : 0, width);
      span.targets = gather_numbers(pass.targets, Token{-1});
      span.loss_weights = gather_numbers(pass.loss_weights, 0.0F);
      span.losses = span.scratch.template vector<float>(rows.size);

      span_loss(span, rows);

      detail::scatter_rows(stream, Matrix<float>(pass.losses.data, pass.losses.size, 1),
                           {span.losses.data, rows.size, 1}, rows);
      if (training) detail::scatter_rows(stream, pass.input_grad, span.input_grad, rows);
    }
  }

  /// If the span's tokens were gathered, `gathered_from` says where each lies in `pass.correct` and in
  /// `pass.columns`.
  template <class Stream, class T>
  void span_loss(LossPass<Stream, T>& pass, DeviceView<const Token> gathered_from = {}) const {
    Stream& stream = pass.stream;
    const Index tokens = pass.input.rows;
    const bool training = pass.grad_scale != 0;
    const bool distills = teacher && teacher->has_states(pass.columns);
    detail::require(distills || !teacher || !training,
                    "the model has a teacher, so a step needs the column '", TeacherHead::column,
                    "' with that teacher's hidden states");
    // With a teacher, a token has two rows of fp32 logits besides their gradient, so a chunk has fewer
    // tokens.
    const Index chunk_size = teacher ? detail::ceil_div(chunk_tokens, 4) : chunk_tokens;

    // 1. Normalise the whole span.
    const auto hidden = normalized(pass);
    const auto hidden_grad = pass.scratch.template matrix<T>(tokens, width);
    const auto buffer = pass.scratch.template aligned_matrix<T>(std::min(tokens, chunk_size), vocabulary);

    for (Index first = 0; first < tokens; first += chunk_size) {
      const Index size = std::min(chunk_size, tokens - first);
      const Chunk<T> chunk{
          .first = first,
          .hidden = hidden.slice_rows(first, size),
          .logits_grad = buffer.slice_rows(0, size),
          .targets = pass.targets.slice(first, size),
          .losses = pass.losses.slice(first, size),
          .weights = pass.loss_weights.empty() ? pass.loss_weights : pass.loss_weights.slice(first, size),
          .gathered_from = gathered_from.empty() ? gathered_from : gathered_from.slice(first, size)};

      // 2. Compute the chunk's logits and losses, and in training the logits' gradient.
      if (distills) {
        chunk_divergence(pass, chunk);
      } else {
        chunk_cross_entropy(pass, chunk);
      }

      // 3. Take that gradient back through the projection.
      if (training)
        project_backward(pass, hidden_grad.slice_rows(first, size), chunk.logits_grad, chunk.hidden);
    }

    // 4. Take the whole span's gradient back through the norm.
    if (!training) return;
    normalize_backward(stream, pass.scratch, norm,
                       NormGrads<T>{pass.input_grad, pass.grads[gain], pass.grads[bias]}, hidden_grad,
                       pass.input, pass.weights[gain]);
  }

  /// The logits lie where their gradient then replaces them.
  template <class Stream, class T>
  void chunk_cross_entropy(const LossPass<Stream, T>& pass, const Chunk<T>& chunk) const {
    const Matrix<T> logits = chunk.logits_grad;
    project(pass, logits, chunk.hidden);
    cross_entropy(pass.stream, chunk.losses, logits, chunk.targets, pass.grad_scale, chunk.weights,
                  {.scale = logit_shape.scale / temperature, .cap = logit_shape.cap / temperature});
    mark_correct_tokens(pass, chunk, logits);
  }

  /// The pass is a copy, so the memory of both models' logits is free again afterwards.
  template <class Stream, class T>
  void chunk_divergence(LossPass<Stream, T> pass, const Chunk<T>& chunk) const {
    const auto logits = pass.scratch.template aligned_matrix<float>(chunk.hidden.rows, vocabulary);
    const auto teacher_logits = pass.scratch.template aligned_matrix<float>(logits.rows, teacher->vocabulary);
    project(pass, logits, chunk.hidden);
    const PredictPass<Stream, T>& forward_only = pass;
    teacher->project(forward_only, teacher_logits, chunk.first, chunk.gathered_from);
    divergence(pass.stream,
               DivergenceRows<T>{.losses = chunk.losses,
                                 .student_grad = chunk.logits_grad,
                                 .student = {logits.slice_cols(0, teacher->vocabulary), logit_shape},
                                 .teacher = {teacher_logits, teacher->logit_shape},
                                 .targets = chunk.targets,
                                 .kind = teacher->divergence,
                                 .grad_scale = pass.grad_scale,
                                 .weights = chunk.weights});
    mark_correct_tokens(pass, chunk, logits);
  }

  /// Only an evaluation asks for these marks.
  template <class Stream, class T, class Logit>
  static void mark_correct_tokens(const LossPass<Stream, T>& pass, const Chunk<T>& chunk,
                                  Matrix<Logit> logits) {
    if (pass.grad_scale != 0 || pass.correct.empty()) return;
    const DeviceView<Token> marks =
        chunk.gathered_from.empty() ? pass.correct.slice(chunk.first, logits.rows) : pass.correct;
    mark_correct(pass.stream, marks, logits, chunk.targets, chunk.gathered_from);
  }

  /// The projection of a head that is not tied. Unlike the table, it can have an adapter.
  template <class Stream, class T>
  static detail::BoundLinear<Stream, T> own_projection(const PredictPass<Stream, T>& pass) {
    return {pass.stream, pass.weights, matrix, 1, false};
  }

  template <class Stream, class T>
  [[nodiscard]] TrainedRows<const T> trained_rows(const PredictPass<Stream, T>& pass) const {
    return tied ? pass.tied_rows : pass.weights.trained_rows();
  }

  /// Multiplies by the whole matrix, and then overwrites the few logits that belong to trained token rows.
  template <class Stream, class T, class Logit>
  void project(const PredictPass<Stream, T>& pass, Matrix<Logit> logits, ConstMatrix<T> hidden) const {
    if (tied) {
      linear(pass.stream, logits, hidden, pass.table);
    } else {
      own_projection(pass).forward(pass.scratch, logits, hidden);
    }
    detail::project_on_trained_rows(pass.stream, pass.scratch, logits, hidden, trained_rows(pass));
  }

  /// Sets `hidden_grad`, adds to the weights' gradients, and may overwrite `logits_grad`.
  ///
  /// In two cases `hidden_grad` is first summed in fp32. Trained rows add a second matrix multiplication to
  /// it. And a backend's fast kernels need a vocabulary of odd size cut in two, which it does only for fp32
  /// sums.
  template <class Stream, class T>
  void project_backward(LossPass<Stream, T> pass, Matrix<T> hidden_grad, Matrix<T> logits_grad,
                        ConstMatrix<T> hidden) const {
    const TrainedRows<const T> rows = trained_rows(pass);
    if (rows.empty() && vocabulary % pack_size == 0) {
      multiply_backward(pass, hidden_grad, logits_grad, hidden);
      return;
    }
    const auto sums = pass.scratch.template matrix<float>(hidden.rows, width);
    if (rows.empty()) {
      multiply_backward(pass, sums, logits_grad, hidden);
    } else {
      // The gradient of the trained rows' logits goes to those rows, and none of it through the matrix.
      const auto trained_logits_grad =
          detail::take_trained_columns(pass.stream, pass.scratch, logits_grad, rows);
      multiply_backward(pass, sums, logits_grad, hidden);
      linear_input_grad(pass.stream, sums, trained_logits_grad, rows.values, sums);
      const TrainedRows<float> rows_grad = tied ? pass.tied_rows_grad : pass.grads.trained_rows();
      linear_weight_grad(pass.stream, pass.scratch, rows_grad.values, {}, trained_logits_grad, hidden);
    }
    combine(pass.stream, hidden_grad, 1, sums);
  }

  template <class Stream, class T, class Grad>
  void multiply_backward(LossPass<Stream, T> pass, Matrix<Grad> hidden_grad, ConstMatrix<T> logits_grad,
                         ConstMatrix<T> hidden) const {
    if (tied) {
      linear_input_grad(pass.stream, hidden_grad, logits_grad, pass.table);
      linear_weight_grad(pass.stream, pass.scratch, pass.table_grad, {}, logits_grad, hidden);
      return;
    }
    const LinearBackward halves(own_projection(pass), pass.scratch, pass.grads, logits_grad);
    halves.to_input(hidden_grad);
    halves.to_weights(hidden);
  }

  template <class Stream, class T>
  Matrix<T> normalized(PredictPass<Stream, T>& pass) const {
    const auto hidden = pass.scratch.template matrix<T>(pass.input.rows, width);
    normalize(pass.stream, norm, hidden, pass.input, pass.weights[gain], pass.weights[bias]);
    return hidden;
  }
};

static_assert(HeadLayer<LossHead>);

}  // namespace megatrain
