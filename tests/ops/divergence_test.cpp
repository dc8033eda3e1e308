#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

#include "megatrain/ops/divergence.hpp"
#include "support/backend.hpp"
#include "support/device.hpp"

namespace megatrain::test {
namespace {

std::vector<double> plain_softmax(std::vector<double> logits, LogitShape shape, double temperature) {
  for (double& logit : logits) {
    logit *= shape.scale;
    if (shape.cap > 0) logit = shape.cap * std::tanh(logit / shape.cap);
    logit /= temperature;
  }
  const double largest = std::ranges::max(logits);
  double sum = 0;
  for (double& logit : logits) {
    logit = std::exp(logit - largest);
    sum += logit;
  }
  for (double& logit : logits) logit /= sum;
  return logits;
}

/// States the loss of one row by its definition, and says nothing of a gradient.
double plain_divergence(const std::vector<double>& student, const std::vector<double>& teacher, double beta) {
  double loss = 0;
  for (std::size_t i = 0; i < student.size(); ++i) {
    const double s = student[i];
    const double t = teacher[i];
    const double mixture = beta * t + (1 - beta) * s;
    if (beta == 0) {
      loss += t * std::log(t / s);
    } else if (beta == 1) {
      loss += s * std::log(s / t);
    } else {
      loss += beta * t * std::log(t / mixture) + (1 - beta) * s * std::log(s / mixture);
    }
  }
  return loss;
}

struct DivergenceCase {
  Index cols = 0;
  Divergence kind{};
  LogitShape student_shape{};
  LogitShape teacher_shape{};
};

/// The second of three rows has no target. The gradient has 11 columns more than the logits.
template <class T>
void check_divergence(const DivergenceCase& each) {
  const Index cols = each.cols;
  const Index grad_cols = cols + 11;
  CAPTURE(cols);
  CAPTURE(each.kind.beta);
  Device d;
  const std::vector<float> student = random_values(3 * cols, 1, 2);
  const std::vector<float> teacher = random_values(3 * cols, 2, 3, -4);
  const std::vector<float> weights{0.5F, 7, -3};
  const auto losses = d.unset(1, 3);
  DivergenceRows<T> rows{.losses = losses.flat(),
                         .student_grad = d.unset<T>(3, grad_cols),
                         .student = {d.matrix(3, cols, student), each.student_shape},
                         .teacher = {d.matrix(3, cols, teacher), each.teacher_shape},
                         .targets = d.vector<Token>({0, -1, 1}),
                         .kind = each.kind,
                         .weights = d.vector(weights)};
  divergence(d.stream, rows);
  const std::vector<float> evaluated = d.download(losses);
  CHECK(std::isnan(d.download(rows.student_grad).front()));
  rows.grad_scale = 0.25F;
  divergence(d.stream, rows);
  CHECK(d.download(losses) == evaluated);
  const std::vector<float> grads = d.download(rows.student_grad);

  // The gradient is compared with finite differences: of every column in a short row, and of the likeliest
  // token and both ends in a long one.
  std::vector<double> expected_losses(3);
  std::vector<double> slopes;
  std::vector<float> chosen_grads;
  for (const Index row : {0, 2}) {
    const auto row_of = [&](const std::vector<float>& all) {
      return std::vector<double>(all.begin() + row * cols, all.begin() + (row + 1) * cols);
    };
    const std::vector<double> logits = row_of(student);
    const auto of_teacher = plain_softmax(row_of(teacher), each.teacher_shape, each.kind.temperature);
    const auto loss_with = [&](Index col, double change) {
      std::vector<double> changed = logits;
      view_of(changed)[col] += change;
      return plain_divergence(plain_softmax(changed, each.student_shape, each.kind.temperature), of_teacher,
                              each.kind.beta);
    };
    view_of(expected_losses)[row] = loss_with(0, 0);
    const Index likeliest = std::ranges::max_element(logits) - logits.begin();
    for (Index col = 0; col < cols; ++col) {
      if (cols > 100 && col != 0 && col != likeliest && col != cols - 1) continue;
      constexpr double step = 1e-4;
      slopes.push_back(0.25 * view_of(weights)[row] * (loss_with(col, step) - loss_with(col, -step)) /
                       (2 * step));
      chosen_grads.push_back(view_of(grads)[row * grad_cols + col]);
    }
    CHECK(std::count(grads.begin() + row * grad_cols + cols, grads.begin() + (row + 1) * grad_cols, 0.0F) ==
          11);
  }
  // A divergence is a difference of sums over the row, so it has a few more roundings than one kernel does.
  CHECK(relative_error(evaluated, expected_losses) < 5 * rounding_error<float>);
  CHECK(relative_error(chosen_grads, slopes) < std::max(rounding_error<T>, 5 * rounding_error<float>));
  CHECK(std::count(grads.begin() + grad_cols, grads.begin() + 2 * grad_cols, 0.0F) == grad_cols);
}

TEST_CASE_TEMPLATE("a divergence has its value and its slopes, forward, reverse and mixed", T, float, bf16) {
  for (const float beta : {0.0F, 0.3F, 1.0F}) {
    for (const Index cols : {2, 64, 5003}) check_divergence<T>({.cols = cols, .kind = {.beta = beta}});
    check_divergence<T>({.cols = 29,
                         .kind = {.beta = beta, .temperature = 1.7F},
                         .student_shape = {.scale = 1.5F, .cap = 4},
                         .teacher_shape = {.scale = 0.6F}});
    check_divergence<T>({.cols = 29,
                         .kind = {.beta = beta, .temperature = 0.8F},
                         .student_shape = {.scale = 0.5F},
                         .teacher_shape = {.cap = 5}});
  }
}

/// Returns the loss of one row, followed by its gradient.
std::vector<float> divergence_of_row(const std::vector<float>& student, const std::vector<float>& teacher,
                                     float beta) {
  Device d(MiB);
  const Index cols = detail::count(student);
  const auto results = d.unset(1, 1 + cols);
  divergence(d.stream, DivergenceRows<float>{.losses = results.flat().first(1),
                                             .student_grad = results.slice_cols(1, cols),
                                             .student = {d.matrix(1, cols, student)},
                                             .teacher = {d.matrix(1, cols, teacher)},
                                             .targets = d.vector<Token>({0}),
                                             .kind = {.beta = beta},
                                             .grad_scale = 1});
  return d.download(results);
}

TEST_CASE("a divergence neither overflows nor loses a small value to large logits") {
  const std::vector<float> first{1000, 0, -1000};
  const std::vector<float> last{-3000, -2000, -1000};
  CHECK(divergence_of_row(first, last, 0) == std::vector<float>{2000, 1, 0, -1});
  CHECK(divergence_of_row(first, last, 1) == std::vector<float>{2000, 0, 0, 0});
  CHECK(divergence_of_row(first, last, 0.5F).front() == doctest::Approx(std::log(2.0)));

  // Adding a number to all logits changes no softmax. These sums are exact in fp32.
  const std::vector<float> logits{0.5F, -1.25F, 3, 2.75F};
  const std::vector<float> shifted{-99.5F, -101.25F, -97, -97.25F};
  for (const float beta : {0.0F, 0.5F, 1.0F}) {
    CHECK(divergence_of_row(logits, shifted, beta) == std::vector<float>(5, 0));
    CHECK(std::isnan(divergence_of_row(logits, {0, std::nanf(""), 1, 2}, beta).front()));
  }
}

TEST_CASE("a divergence refuses a beta or a temperature that means nothing") {
  CHECK_THROWS_AS(Divergence{.beta = 1.5F}.check(), InvalidArgument);
  CHECK_THROWS_AS(Divergence{.temperature = 0}.check(), InvalidArgument);
}

}  // namespace
}  // namespace megatrain::test
