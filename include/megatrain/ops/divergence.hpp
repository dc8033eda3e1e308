// The divergence between a teacher's distribution t and a student's s, with its gradient in the same kernel.
// Both are softmaxes of whole rows of logits, and z stands for the student's.
//
//   beta       loss                                       dloss / dz
//   0          KL(t, s)                                   s - t
//   1          KL(s, t)                                   s (log(s / t) - KL(s, t))
//   between    beta KL(t, m) + (1 - beta) KL(s, m)        (1 - beta) s (log(s / m) - KL(s, m))
//
// KL(p, q) is the sum of p log(p / q), and m is the mixture beta t + (1 - beta) s.
#pragma once

#include <cmath>

#include "megatrain/core/error.hpp"
#include "megatrain/ops/cross_entropy.hpp"

namespace megatrain {

/// Says how a student's distribution is compared with its teacher's. Both members mean what they do in TRL.
struct Divergence {
  /// 0 is the forward KL divergence, which makes the student cover all that the teacher finds likely. 1 is
  /// the reverse one, which makes it avoid all that the teacher finds unlikely. Between them lies the
  /// generalised Jensen-Shannon divergence.
  float beta = 0;
  /// Both models' logits are divided by it, after their scales and caps. The loss is not scaled by its
  /// square.
  float temperature = 1;

  void check() const {
    detail::require(beta >= 0 && beta <= 1, "a divergence needs a beta from 0 to 1, not ", beta);
    detail::require(temperature > 0 && std::isfinite(temperature),
                    "a divergence needs a temperature above 0, not ", temperature);
  }
};

/// One model's logits, as its projection gives them, and what the model does to them before its softmax.
struct Logits {
  Matrix<const float> values;
  LogitShape shape{};
};

/// The arguments of `divergence`. Every matrix and every list has a row for each token.
template <class T>
struct DivergenceRows {
  DeviceView<float> losses;  ///< They are set.
  /// It is set unless `grad_scale` is 0. It may be wider than the logits, and its further columns get zeros.
  Matrix<T> student_grad;
  Logits student;
  Logits teacher;                   ///< It has as many columns as the student's.
  DeviceView<const Token> targets;  ///< A row whose target is negative has zero loss and zero gradient.
  Divergence kind{};
  /// The gradient is that of this factor times the summed loss, in which each row counts by its weight.
  float grad_scale = 0;
  DeviceView<const float> weights{};  ///< An empty list means 1 for every row.
};

namespace detail {

/// One row of logits, which it gives as the softmax takes them.
struct TemperedRow {
  Matrix<const float> row;
  LogitShape shape;
  float temperature;

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Pack<> at(Index col) const {
    Pack<> values = load(row, 0, col);
    if (shape.cap == 0) return scaled(values, shape.scale / temperature);
    for (float& value : values.lanes) value = shape(value);
    return scaled(values, 1 / temperature);
  }

  /// Returns the derivative of a value from `at` by the logit that it came from. That of tanh is 1 - tanh^2.
  [[nodiscard]] MEGATRAIN_HOST_DEVICE float slope(float value) const {
    const float squashed = shape.cap == 0 ? 0 : value * (temperature / shape.cap);
    return shape.scale / temperature * (1 - squashed * squashed);
  }
};

/// A softmax's normaliser. Its two terms stay apart, because their sum would lose bits if logits are large.
struct Normaliser {
  float largest = 0;
  float log_sum = 0;

  [[nodiscard]] MEGATRAIN_HOST_DEVICE float log_probability(float value) const {
    return (value - largest) - log_sum;
  }
};

/// What one read of two rows tells about their softmaxes p and q.
struct TwoSoftmaxes {
  Normaliser p;
  Normaliser q;
  float kl = 0;  ///< This is KL(p, q).
};

/// The running sums of one member of a team. With a and b for the two logits less the largest of their rows
/// so far, they are the sums of exp(a), of exp(b) and of exp(a) (a - b).
struct SoftmaxSums {
  float p_largest = lowest_float;
  float q_largest = lowest_float;
  float p_sum = 0;
  float q_sum = 0;
  float gap_sum = 0;

  /// Restates the sums for largest logits that are no smaller than those so far.
  MEGATRAIN_HOST_DEVICE void raise_to(float p_new, float q_new) {
    const float p_drop = p_largest - p_new;
    const float q_drop = q_largest - q_new;
    const float p_factor = quick_exp(p_drop);
    gap_sum = p_factor * (gap_sum + p_sum * (p_drop - q_drop));
    p_sum *= p_factor;
    q_sum *= quick_exp(q_drop);
    p_largest = p_new;
    q_largest = q_new;
  }

  /// Adds the first `valid` lanes of both packs.
  MEGATRAIN_HOST_DEVICE void add(const Pack<>& p, const Pack<>& q, int valid) {
    float p_new = p_largest;
    float q_new = q_largest;
    for (int i = 0; i < pack_size; ++i) {
      if (i >= valid) continue;
      p_new = fmaxf(p_new, p[i]);
      q_new = fmaxf(q_new, q[i]);
    }
    raise_to(p_new, q_new);

    Pack<> p_terms{};
    Pack<> q_terms{};
    Pack<> gap_terms{};
    for (int i = 0; i < pack_size; ++i) {
      if (i >= valid) continue;
      const float a = p[i] - p_largest;
      const float b = q[i] - q_largest;
      p_terms[i] = quick_exp(a);
      q_terms[i] = quick_exp(b);
      gap_terms[i] = p_terms[i] * (a - b);
    }
    p_sum += total(p_terms);
    q_sum += total(q_terms);
    gap_sum += total(gap_terms);
  }
};

/// The logarithms of s / m and of t / m for one token of the vocabulary.
struct MixtureRatios {
  float student;
  float teacher;

  /// `gap` is log(s / t). The ratio of the likelier side comes first, since its exponential cannot overflow.
  MEGATRAIN_HOST_DEVICE static MixtureRatios of(float gap, float beta) {
    const float own_share = gap >= 0 ? 1 - beta : beta;
    const float other_share = gap >= 0 ? beta : 1 - beta;
    const float of_likelier = -logf(own_share + other_share * quick_exp(-fabsf(gap)));
    if (gap >= 0) return {of_likelier, of_likelier - gap};
    return {of_likelier + gap, of_likelier};
  }
};

/// This kernel reads both rows once for the loss and once more for the gradient. A mixture depends on both
/// normalisers, so its loss takes a read of its own.
template <class T>
struct RowDivergence {
  static constexpr Index bytes_per_element = 4 * sizeof(float) + sizeof(T);
  static constexpr int team_size = 512;  // A vocabulary is long, so no smaller team need be compiled.

  DivergenceRows<T> rows;

  template <class Team>
  MEGATRAIN_HOST_DEVICE void operator()(Team& team, Index row) const {
    if (rows.targets[row] < 0) {
      if (team.rank() == 0) rows.losses[row] = 0;
      if (rows.grad_scale != 0) clear_gradient(team, row, 0);
      return;
    }
    const float beta = rows.kind.beta;
    const TemperedRow student = tempered(rows.student, row);
    const TemperedRow teacher = tempered(rows.teacher, row);

    // 1. Find both normalisers, and with them the forward or the reverse divergence.
    const bool is_forward = beta == 0;
    const TwoSoftmaxes both = compare(team, is_forward ? teacher : student, is_forward ? student : teacher);
    const Normaliser of_student = is_forward ? both.q : both.p;
    const Normaliser of_teacher = is_forward ? both.p : both.q;
    float loss = both.kl;
    float student_kl = both.kl;  // This is the KL divergence in the gradient's formula.

    // 2. Sum the divergences of both from their mixture, if the loss has one.
    const bool is_mixed = beta > 0 && beta < 1;
    if (is_mixed) {
      float student_sum = 0;
      float teacher_sum = 0;
      for (Index col = first_col(team); col < cols(); col += stride(team)) {
        Pack<> student_terms = student.at(col);
        Pack<> teacher_terms = teacher.at(col);
        for (int i = 0; i < pack_size; ++i) {
          const float log_s = of_student.log_probability(student_terms[i]);
          const float log_t = of_teacher.log_probability(teacher_terms[i]);
          const MixtureRatios ratios = MixtureRatios::of(log_s - log_t, beta);
          student_terms[i] = i < valid_lanes(col) ? quick_exp(log_s) * ratios.student : 0;
          teacher_terms[i] = i < valid_lanes(col) ? quick_exp(log_t) * ratios.teacher : 0;
        }
        student_sum += total(student_terms);
        teacher_sum += total(teacher_terms);
      }
      student_kl = team.sum(student_sum);
      loss = beta * team.sum(teacher_sum) + (1 - beta) * student_kl;
    }
    if (team.rank() == 0) rows.losses[row] = loss;
    if (rows.grad_scale == 0) return;

    // 3. Write the gradient.
    const float scale = rows.weights.empty() ? rows.grad_scale : rows.grad_scale * rows.weights[row];
    for (Index col = first_col(team); col < cols(); col += stride(team)) {
      const Pack<> student_values = student.at(col);
      const Pack<> teacher_values = teacher.at(col);
      Pack<> grads;
      for (int i = 0; i < pack_size; ++i) {
        const float log_s = of_student.log_probability(student_values[i]);
        const float log_t = of_teacher.log_probability(teacher_values[i]);
        float grad = quick_exp(log_s);
        if (is_forward) {
          grad -= quick_exp(log_t);
        } else if (is_mixed) {
          grad *= (1 - beta) * (MixtureRatios::of(log_s - log_t, beta).student - student_kl);
        } else {
          grad *= log_s - log_t - student_kl;
        }
        grads[i] = i < valid_lanes(col) ? scale * student.slope(student_values[i]) * grad : 0;
      }
      store(rows.student_grad, row, col, grads);
    }
    clear_gradient(team, row, ceil_div(cols(), pack_size) * pack_size);
  }

 private:
  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index cols() const { return rows.student.values.cols; }
  [[nodiscard]] MEGATRAIN_HOST_DEVICE int valid_lanes(Index col) const {
    return static_cast<int>(lesser<Index>(cols() - col, pack_size));
  }

  template <class Team>
  MEGATRAIN_HOST_DEVICE static Index first_col(Team& team) {
    return team.rank() * pack_size;
  }
  template <class Team>
  MEGATRAIN_HOST_DEVICE static Index stride(Team& team) {
    return team.size() * pack_size;
  }

  [[nodiscard]] MEGATRAIN_HOST_DEVICE TemperedRow tempered(const Logits& logits, Index row) const {
    return {logits.values.slice_rows(row, 1), logits.shape, rows.kind.temperature};
  }

  template <class Team>
  MEGATRAIN_HOST_DEVICE TwoSoftmaxes compare(Team& team, const TemperedRow& p, const TemperedRow& q) const {
    SoftmaxSums sums;
    for (Index col = first_col(team); col < cols(); col += stride(team))
      sums.add(p.at(col), q.at(col), valid_lanes(col));
    const float p_largest = team.max(sums.p_largest);
    const float q_largest = team.max(sums.q_largest);
    sums.raise_to(p_largest, q_largest);
    const float p_sum = team.sum(sums.p_sum);
    const float p_log_sum = logf(p_sum);
    const float q_log_sum = logf(team.sum(sums.q_sum));
    return {.p = {p_largest, p_log_sum},
            .q = {q_largest, q_log_sum},
            .kl = team.sum(sums.gap_sum) / p_sum + (q_log_sum - p_log_sum)};
  }

  template <class Team>
  MEGATRAIN_HOST_DEVICE void clear_gradient(Team& team, Index row, Index from_col) const {
    for (Index col = from_col + first_col(team); col < rows.student_grad.cols; col += stride(team))
      store(rows.student_grad, row, col, Pack<>{});
  }
};

}  // namespace detail

/// Writes each row's divergence and, unless `grad_scale` is 0, its gradient by the student's logits.
///
/// The logits are fp32 whatever the gradient's type is. Rounded to bf16, a logit near 20 would be off by up
/// to 0.06, which is more than a good student differs from its teacher.
template <class Stream, class T>
void divergence(Stream& stream, const DivergenceRows<T>& rows) {
  const Matrix<const float> student = rows.student.values;
  const Matrix<const float> teacher = rows.teacher.values;
  rows.kind.check();
  detail::require(student.rows == teacher.rows && student.cols == teacher.cols,
                  "divergence: the student has ", student.rows, " x ", student.cols,
                  " logits, but the teacher ", teacher.rows, " x ", teacher.cols);
  stream.for_each_row(student.rows, student.cols, detail::RowDivergence<T>{rows});
}

}  // namespace megatrain
