// A tiny model in which every kind of layer reads a column, and the same mathematics stated plainly in double
// precision. With x the hidden state of one token, and all products taken element by element:
//
//   input layer   x = table[token] gain               "gain" is 1 x fp32
//   each stage    x = x (1 + w features + 0.1 marks)  "features" is width x bf16; "marks" is 3 x int32 and
//                                                     optional, and counts by the sum of its three
//   head          the usual head, on x teacher        "teacher" is width x fp32, and only the loss reads it
//
// The first of its two layers has one stage, and the second has two.
#pragma once

#include <cmath>
#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "megatrain/engine/trainer.hpp"
#include "megatrain/layers/embedding.hpp"
#include "megatrain/layers/loss_head.hpp"
#include "megatrain/optim/adamw.hpp"
#include "support/backend.hpp"
#include "support/numbers.hpp"
#include "support/trainer.hpp"

namespace megatrain::test::with_columns {

inline constexpr Index vocabulary = 7;
inline constexpr Index width = 6;
inline constexpr Index length = 3;
inline constexpr Index batch_size = 5;

/// out = in column. A column of width 1 multiplies the whole row.
template <class T>
struct TimesColumn {
  Matrix<T> out;
  Matrix<const T> in;
  Matrix<const float> column;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const {
    const Index row = i / out.cols;
    const Index col = i % out.cols;
    out(row, col) = T(static_cast<float>(in(row, col)) * column(row, col % column.cols));
  }
};

template <class Stream, class T>
void times_column(Stream& stream, Matrix<T> out, ConstMatrix<T> in, Matrix<const float> column) {
  detail::require(column.rows == in.rows, "a column of ", column.rows, " rows for ", in.rows, " tokens");
  stream.for_each(out.rows * out.cols, TimesColumn<T>{out, in, column});
}

struct GainEmbedding {
  std::string column = "gain";
  TokenEmbedding plain{.vocabulary = vocabulary, .width = width, .name = "table", .init_deviation = 1};

  [[nodiscard]] std::vector<Param> params() const { return plain.params(); }
  [[nodiscard]] std::vector<Column> columns() const { return {{.name = column}}; }

  template <class Stream, class T>
  void forward(EmbedPass<Stream, T>& pass) const {
    plain.forward(pass);
    times_column(pass.stream, pass.output, pass.output, pass.columns.template get<float>(column));
  }

  template <class Stream, class T>
  void backward(EmbedBackwardPass<Stream, T>& pass) const {
    const Matrix<T> grad = pass.scratch.template matrix<T>(pass.output_grad.rows, width);
    times_column(pass.stream, grad, pass.output_grad, pass.columns.template get<float>(column));
    pass.output_grad = grad;
    plain.backward(pass);
  }
};

/// One stage, for one element of the state. It sets out = in factor. If it is given the stage's input `x`,
/// `in` is the output's gradient, and it adds to the gradient of w too.
template <class T>
struct Modulate {
  Matrix<T> out;
  Matrix<const T> in;
  Matrix<const T> w;
  Matrix<const bf16> features;
  Matrix<const Token> marks;
  Matrix<const T> x{};
  Matrix<float> w_grad{};

  MEGATRAIN_HOST_DEVICE void operator()(Index col) const {
    for (Index row = 0; row < out.rows; ++row) {
      const auto value = static_cast<float>(in(row, col));
      const auto feature = static_cast<float>(features(row, col));
      const Token mark = marks.empty() ? 0 : marks(row, 0) + marks(row, 1) + marks(row, 2);
      if (!x.empty()) w_grad(0, col) += value * static_cast<float>(x(row, col)) * feature;
      out(row, col) =
          T(value * (1 + static_cast<float>(w(0, col)) * feature + 0.1F * static_cast<float>(mark)));
    }
  }
};

struct ModulatingLayer {
  bool staged = false;
  std::vector<Column> declared{{.name = "features", .type = ColumnType::bf16, .width = width},
                               {.name = "marks", .type = ColumnType::int32, .width = 3, .optional = true}};

  [[nodiscard]] std::vector<Param> params() const {
    return {{"first", {width}, Init::normal(0.3F)}, {"second", {staged ? width : 0}, Init::normal(0.3F)}};
  }
  [[nodiscard]] std::vector<Column> columns() const { return declared; }
  [[nodiscard]] bool has_stages() const { return staged; }

  template <class Stream, class T>
  void forward(ForwardPass<Stream, T>& pass) const {
    pass.stream.for_each(width, kernel(pass, pass.output, pass.input));
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T>& pass) const {
    Modulate<T> modulate = kernel(pass, pass.input_grad, pass.output_grad);
    modulate.x = pass.input;
    modulate.w_grad = pass.grads[pass.stage == Stage::second ? 1 : 0];
    pass.stream.for_each(width, modulate);
  }

  template <class Stream, class T>
  static Modulate<T> kernel(const Pass<Stream, T>& pass, Matrix<T> out, ConstMatrix<T> in) {
    const Matrix<const bf16> features = pass.columns.template get<bf16>("features");
    detail::require(features.rows == in.rows, "a column of ", features.rows, " rows for ", in.rows,
                    " tokens");
    return {.out = out,
            .in = in,
            .w = pass.weights[pass.stage == Stage::second ? 1 : 0],
            .features = features,
            .marks = pass.columns.template get<Token>("marks")};
  }
};

struct TaughtHead {
  static constexpr bool weighs_tokens = true;

  bool tied = false;
  LossHead plain{
      .vocabulary = vocabulary, .width = width, .norm_name = "norm", .name = "head", .init_deviation = 1};

  [[nodiscard]] std::vector<Param> params() const { return plain.params(); }
  static std::vector<Column> columns() { return {{.name = "teacher", .width = width}}; }

  template <class Stream, class T>
  void loss(LossPass<Stream, T>& pass) const {
    const Matrix<const float> teacher = pass.columns.template get<float>("teacher");
    const Matrix<T> input = pass.scratch.template matrix<T>(pass.input.rows, width);
    times_column(pass.stream, input, pass.input, teacher);
    pass.input = input;
    plain.loss(pass);
    if (pass.grad_scale != 0) times_column(pass.stream, pass.input_grad, pass.input_grad, teacher);
  }

  template <class Stream, class T>
  void predict(PredictPass<Stream, T>& pass, Matrix<float> logits) const {
    plain.predict(pass, logits);
  }
};

using ColumnModel = Model<GainEmbedding, TaughtHead, ModulatingLayer>;
using ColumnTrainer = Trainer<TestBackend, ColumnModel, Optimizers, float>;

inline ColumnModel column_model() {
  return {{}, {}, Stack<ModulatingLayer>{"{}.", {{.staged = false}, {.staged = true}}}};
}

/// With no memory and a vast epsilon, AdamW at this learning rate subtracts just the gradient.
inline constexpr double unit_rate = 1e7;
inline const Optimizers plain_descent{AdamW{.beta1 = 0, .beta2 = 0, .epsilon = unit_rate, .weight_decay = 0}};

inline TrainerOptions options_with(const PlanChoices& choices) {
  return {.batch_size = batch_size, .seq_len = length, .clip = 0, .threads = 1, .choices = choices};
}

/// Every way to cut five sequences, with last micro-batches and waves that are not full.
inline std::vector<PlanChoices> divisions() {
  return {{.micro_batch = 5, .waves = 1},
          {.micro_batch = 2, .waves = 1, .save_level = 0, .activations = Tier::host, .pure_streaming = true},
          {.micro_batch = 2, .waves = 2, .save_level = 1},
          {.micro_batch = 1, .waves = 2, .save_level = 0},
          {.micro_batch = 1, .waves = 5, .holds = true}};
}

/// Odd rows pack two samples, and every fourth token has no target.
inline Batch column_batch(Index sequences, std::uint64_t seed, bool with_marks = true) {
  const Index tokens = sequences * length;
  Batch batch{sequences, length, random_tokens(tokens, vocabulary, seed),
              random_tokens(tokens, vocabulary, seed + 1)};
  for (Index i = 0; i < tokens; ++i) {
    batch.positions.push_back(static_cast<Token>(i / length % 2 == 1 ? i % length % 2 : i % length));
    if (i % 4 == 3) view_of(batch.targets)[i] = no_target;
  }
  const std::vector<float> features = random_values(tokens * width, seed + 2);
  batch.columns["features"] = column_of(std::vector<bf16>(features.begin(), features.end()), width);
  batch.columns["gain"] = column_of(random_values(tokens, seed + 3));
  batch.columns["teacher"] = column_of(random_values(tokens * width, seed + 4), width);
  if (with_marks) batch.columns["marks"] = column_of(random_tokens(3 * tokens, 4, seed + 5), 3);
  return batch;
}

using Weights = std::map<std::string, std::vector<double>>;

/// With several ranks, only rank 0 gets them.
inline Weights read_weights(ColumnTrainer& trainer) {
  Weights weights;
  const ParameterStore& store = trainer.parameters();
  store.on_first_rank([&] {
    for (const Param& tensor : store.tensors()) {
      const std::vector<float> values = store.read(tensor.name);
      weights[tensor.name].assign(values.begin(), values.end());
    }
  });
  return weights;
}

/// The logits of token `t`. Without a teacher, they are those of a prediction.
inline std::vector<double> plain_logits(const Weights& weights, const Batch& batch, Index t) {
  const auto weight = [&](const char* name, Index i) { return view_of(weights.at(name))[i]; };
  double mark = 0;
  for (Index i = 0; i < 3 && batch.columns.contains("marks"); ++i)
    mark += batch.column<Token>("marks", 3)[3 * t + i];

  std::vector<double> state;
  double squares = 0;
  for (Index c = 0; c < width; ++c) {
    const auto feature = static_cast<float>(batch.column<bf16>("features", width)[t * width + c]);
    double x = weight("table", view_of(batch.tokens)[t] * width + c) * batch.column<float>("gain")[t];
    for (const char* stage : {"0.first", "1.first", "1.second"})
      x *= 1 + weight(stage, c) * feature + 0.1 * mark;
    if (batch.columns.contains("teacher")) x *= batch.column<float>("teacher", width)[t * width + c];
    state.push_back(x);
    squares += x * x;
  }
  const double root_mean_square = std::sqrt(squares / width + Norm{}.epsilon);
  std::vector<double> logits(vocabulary);
  for (Index v = 0; v < vocabulary; ++v) {
    for (Index c = 0; c < width; ++c)
      view_of(logits)[v] +=
          weight("head", v * width + c) * weight("norm.weight", c) * view_of(state)[c] / root_mean_square;
  }
  return logits;
}

inline std::vector<double> plain_log_probabilities(const Weights& weights, const Batch& batch) {
  std::vector<double> all(batch.tokens.size());
  for (Index t = 0; t < detail::count(all); ++t) {
    const Token target = view_of(batch.targets)[t];
    if (target == no_target) continue;
    const std::vector<double> logits = plain_logits(weights, batch, t);
    double sum = 0;
    for (const double logit : logits) sum += std::exp(logit);
    view_of(all)[t] = view_of(logits)[target] - std::log(sum);
  }
  return all;
}

/// A loss as a function of the tokens' log-probabilities, stated without any slopes.
using PlainLoss = std::function<double(const Batch&, const std::vector<double>&)>;

inline double plain_cross_entropy(const Batch& batch, const std::vector<double>& log_probabilities) {
  double sum = 0;
  for (const double value : log_probabilities) sum -= value;
  return sum / static_cast<double>(batch.supervised_tokens());
}

/// What a trainer did in one step at the `unit_rate`.
struct TakenStep {
  Weights before;
  StepResult result;
  Weights after;
};

inline TakenStep take_step(ColumnTrainer& trainer, const Batch& batch, const AnyObjective& objective = {}) {
  return {read_weights(trainer), trainer.step(batch, unit_rate, objective), read_weights(trainer)};
}

/// The step must have found the plain loss, and subtracted its gradient, which finite differences give here.
inline void check_step(const TakenStep& step, const Batch& batch, const PlainLoss& plain_loss) {
  Weights weights = step.before;
  const auto loss = [&] { return plain_loss(batch, plain_log_probabilities(weights, batch)); };
  CHECK(step.result.loss == doctest::Approx(loss()).epsilon(1e-5));
  REQUIRE(weights.size() == 6);
  for (auto& tensor : weights) {
    const std::string& name = tensor.first;
    std::vector<double> gradient;
    std::vector<double> decrease;
    for (std::size_t i = 0; i < tensor.second.size(); ++i) {
      double& weight = tensor.second[i];
      const double start = weight;
      weight = start + 1e-6;
      const double above = loss();
      weight = start - 1e-6;
      gradient.push_back((above - loss()) / 2e-6);
      weight = start;
      decrease.push_back(start - step.after.at(name)[i]);
    }
    CAPTURE(name);
    CHECK(relative_error(decrease, gradient) < 1e-4);
  }
}

}  // namespace megatrain::test::with_columns
