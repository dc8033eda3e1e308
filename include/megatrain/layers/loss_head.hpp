// The final norm, the projection onto the vocabulary, and cross-entropy. It works through the tokens in
// chunks, each forward and at once backward, so the full logits never exist. Tokens without a target get
// none.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "megatrain/layers/layer.hpp"
#include "megatrain/layers/parts/linear.hpp"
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
  bool tied = false;  ///< Projects with the token embedding's table instead of a matrix of its own.
  std::string norm_name = "model.norm";
  std::string name = "lm_head.weight";
  float init_deviation = 0.02F;
  Index chunk_tokens = 4096;  ///< Fewer save memory; more spend less time adding to the weight's gradient.
  Index span_tokens = 32768;  ///< The most that are normalised at once. A span is cut into chunks.
  LogitShape logit_shape{};

  [[nodiscard]] std::vector<Param> params() const {
    detail::require(vocabulary > 0 && width > 0 && chunk_tokens > 0 && span_tokens > 0,
                    "loss head: vocabulary ", vocabulary, ", width ", width, ", chunk ", chunk_tokens,
                    " and span ", span_tokens, " must be positive");
    return {
        {norm_name + ".weight", {width}, {.mean = 1 - norm.gain_offset}},
        {norm_name + ".bias", {norm.kind == NormKind::layer ? width : 0}},
        {.name = name,
         .shape = {tied ? 0 : vocabulary, width},
         .init = Init::normal(init_deviation),
         .projection = Projection{.by_default = false},
         .is_token_table = true},
    };
  }

  template <class Stream, class T>
  void predict(PredictPass<Stream, T>& pass, Matrix<float> logits) const {
    const auto hidden = normalized(pass);
    project(pass, logits, hidden);
    shape_logits(pass.stream, logits, logit_shape);
  }

  template <class Stream, class T>
  void loss(LossPass<Stream, T>& pass) const {
    if (!pass.target_rows.empty()) return loss_of_targets(pass);
    for (Index first = 0; first < pass.input.rows; first += span_tokens) {
      const Index n = std::min(span_tokens, pass.input.rows - first);
      LossPass<Stream, T> span = pass;
      span.input = pass.input.slice_rows(first, n);
      span.targets = pass.targets.slice(first, n);
      span.losses = pass.losses.slice(first, n);
      if (!pass.loss_weights.empty()) span.loss_weights = pass.loss_weights.slice(first, n);
      if (!pass.input_grad.empty()) span.input_grad = pass.input_grad.slice_rows(first, n);
      if (!pass.correct.empty()) span.correct = pass.correct.slice(first, n);
      span_loss(span);
    }
  }

 private:
  enum : std::uint8_t { gain, bias, matrix };

  template <class Stream, class T>
  void loss_of_targets(const LossPass<Stream, T>& pass) const {
    Stream& stream = pass.stream;
    const bool training = pass.grad_scale != 0;
    zero(stream, pass.losses);
    if (training) combine(stream, pass.input_grad, 0, Matrix<T>{});
    for (Index first = 0; first < pass.target_rows.size; first += span_tokens) {
      const auto rows = pass.target_rows.slice(first, std::min(span_tokens, pass.target_rows.size - first));
      LossPass<Stream, T> span = pass;
      const auto gathered = [&]<class U>(DeviceView<const U> all, U padding) {
        const auto own = span.scratch.template vector<U>(all.empty() ? 0 : rows.size);
        stream.for_each(own.size, detail::GatherNumbers<U>{own, all, rows, padding});
        return own;
      };
      const auto input = span.scratch.template matrix<T>(rows.size, width);
      detail::gather_rows(stream, input, pass.input, rows);
      span.input = input;
      span.input_grad = span.scratch.template matrix<T>(training ? rows.size : 0, width);
      span.targets = gathered(pass.targets, Token{-1});
      span.loss_weights = gathered(pass.loss_weights, 0.0F);
      span.losses = span.scratch.template vector<float>(rows.size);
      span_loss(span, rows);
      detail::scatter_rows(stream, Matrix<float>(pass.losses.data, pass.losses.size, 1),
                           {span.losses.data, rows.size, 1}, rows);
      if (training) detail::scatter_rows(stream, pass.input_grad, span.input_grad, rows);
    }
  }

  /// If the span's tokens were gathered, `places` says where each lies in `pass.correct`.
  template <class Stream, class T>
  void span_loss(LossPass<Stream, T>& pass, DeviceView<const Token> places = {}) const {
    Stream& stream = pass.stream;
    const Index tokens = pass.input.rows;
    const bool training = pass.grad_scale != 0;
    const auto hidden = normalized(pass);
    const auto hidden_grad = pass.scratch.template matrix<T>(tokens, width);
    const auto buffer = pass.scratch.template aligned_matrix<T>(std::min(tokens, chunk_tokens), vocabulary);
    for (Index first = 0; first < tokens; first += chunk_tokens) {
      const Index n = std::min(chunk_tokens, tokens - first);
      const auto logits = buffer.slice_rows(0, n);
      project(pass, logits, hidden.slice_rows(first, n));
      cross_entropy(
          stream, pass.losses.slice(first, n), logits, pass.targets.slice(first, n), pass.grad_scale,
          pass.loss_weights.empty() ? pass.loss_weights : pass.loss_weights.slice(first, n), logit_shape);
      if (training) {
        project_backward(pass, hidden_grad.slice_rows(first, n), logits, hidden.slice_rows(first, n));
      } else if (!pass.correct.empty() && places.empty()) {
        mark_correct(stream, pass.correct.slice(first, n), logits, pass.targets.slice(first, n));
      } else if (!pass.correct.empty()) {
        mark_correct(stream, pass.correct, logits, pass.targets.slice(first, n), places.slice(first, n));
      }
    }
    if (!training) return;
    normalize_backward(stream, pass.scratch, norm,
                       NormGrads<T>{pass.input_grad, pass.grads[gain], pass.grads[bias]}, hidden_grad,
                       pass.input, pass.weights[gain]);
  }

  template <class Stream, class T>
  static detail::BoundLinear<Stream, T> own_projection(const PredictPass<Stream, T>& pass) {
    return {pass.stream, pass.weights, matrix, 1, false};
  }

  template <class Stream, class T>
  [[nodiscard]] TrainedRows<const T> trained_rows(const PredictPass<Stream, T>& pass) const {
    return tied ? pass.tied_rows : pass.weights.trained_rows();
  }

  template <class Stream, class T, class Logit>
  void project(const PredictPass<Stream, T>& pass, Matrix<Logit> logits, ConstMatrix<T> hidden) const {
    if (tied) {
      linear(pass.stream, logits, hidden, pass.table);
    } else {
      own_projection(pass).forward(pass.scratch, logits, hidden);
    }
    detail::project_on_trained_rows(pass.stream, pass.scratch, logits, hidden, trained_rows(pass));
  }

  /// It may overwrite `logits_grad`. The hidden states' gradient is first summed in fp32 in two cases:
  /// trained rows add a second product to it, and a backend can divide a sum over a vocabulary of odd size,
  /// for its fast kernels, only if the result is fp32.
  template <class Stream, class T>
  void project_backward(LossPass<Stream, T> pass, Matrix<T> hidden_grad, Matrix<T> logits_grad,
                        ConstMatrix<T> hidden) const {
    const TrainedRows<const T> rows = trained_rows(pass);
    if (rows.empty() && vocabulary % pack_size == 0)
      return multiply_backward(pass, hidden_grad, logits_grad, hidden);
    const auto sums = pass.scratch.template matrix<float>(hidden.rows, width);
    if (rows.empty()) {
      multiply_backward(pass, sums, logits_grad, hidden);
    } else {
      const auto columns = detail::take_trained_columns(pass.stream, pass.scratch, logits_grad, rows);
      multiply_backward(pass, sums, logits_grad, hidden);
      linear_input_grad(pass.stream, sums, columns, rows.values, sums);
      const TrainedRows<float> rows_grad = tied ? pass.tied_rows_grad : pass.grads.trained_rows();
      linear_weight_grad(pass.stream, pass.scratch, rows_grad.values, {}, columns, hidden);
    }
    combine(pass.stream, hidden_grad, 1, sums);
  }

  template <class Stream, class T, class Grad>
  void multiply_backward(LossPass<Stream, T> pass, Matrix<Grad> hidden_grad, ConstMatrix<T> logits_grad,
                         ConstMatrix<T> hidden) const {
    if (tied) {
      linear_input_grad(pass.stream, hidden_grad, logits_grad, pass.table);
      return linear_weight_grad(pass.stream, pass.scratch, pass.table_grad, {}, logits_grad, hidden);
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
