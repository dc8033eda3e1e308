// AdamW, as PyTorch has it:
//
//   m = b1 m + (1 - b1) g        v = b2 v + (1 - b2) g^2
//   w = w (1 - lr decay) - lr (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + epsilon)
#pragma once

#include <cmath>

#include "megatrain/core/error.hpp"
#include "megatrain/optim/optimizer.hpp"

namespace megatrain {

struct AdamW {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;

  static constexpr int moments = 2;

  struct Rule {
    float mean_rate, square_rate, root_correction, epsilon, step_size, shrink;

    MEGATRAIN_HOST_DEVICE void operator()(float& weight, float gradient, float* state) const {
      state[0] += mean_rate * (gradient - state[0]);
      state[1] += square_rate * (gradient * gradient - state[1]);
      weight = weight * shrink - step_size * state[0] / (square_root(state[1]) * root_correction + epsilon);
    }
  };

  [[nodiscard]] Rule rule(const UpdateContext& context) const {
    detail::require(beta1 >= 0 && beta1 < 1 && beta2 >= 0 && beta2 < 1, "AdamW: the betas ", beta1, " and ",
                    beta2, " must be at least 0 and below 1");
    detail::require(static_cast<float>(epsilon) > 0 && weight_decay >= 0, "AdamW: epsilon ", epsilon,
                    " must be positive, and the weight decay ", weight_decay, " not negative");
    const auto t = static_cast<double>(context.step);
    return {.mean_rate = static_cast<float>(1 - beta1),
            .square_rate = static_cast<float>(1 - beta2),
            .root_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, t))),
            .epsilon = static_cast<float>(epsilon),
            .step_size = static_cast<float>(context.learning_rate / (1 - std::pow(beta1, t))),
            .shrink = static_cast<float>(1 - (context.decay ? context.learning_rate * weight_decay : 0))};
  }
};

/// The same rule in half the memory. It keeps no fp32 master: bf16 weights have bf16 moments, and all are
/// rounded stochastically.
struct AdamWBf16 : AdamW {
  static constexpr Rounding rounding = Rounding::stochastic;
};

static_assert(ElementOptimizer<AdamW> && ElementOptimizer<AdamWBf16>);

}  // namespace megatrain
