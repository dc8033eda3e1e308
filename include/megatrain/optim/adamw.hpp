// AdamW, as PyTorch has it:
//
//   m = b1 m + (1 - b1) g        v = b2 v + (1 - b2) g^2
//   w = w (1 - lr decay) - lr (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + epsilon)
#pragma once

#include <cmath>

#include "megatrain/core/error.hpp"
#include "megatrain/optim/optimizer.hpp"

namespace megatrain {

/// The weights have an fp32 master and two fp32 moments, which makes 12 bytes a parameter.
struct AdamW {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;

  static constexpr int moments = 2;  ///< The gradient's running mean m, and its running mean square v.

  /// The formula for one element, with all that is the same for a whole tensor worked out beforehand.
  struct Rule {
    float mean_rate;        // 1 - b1
    float square_rate;      // 1 - b2
    float root_correction;  // 1 / sqrt(1 - b2^t)
    float epsilon;
    float step_size;  // lr / (1 - b1^t)
    float shrink;     // 1 - lr decay

    MEGATRAIN_HOST_DEVICE void operator()(float& weight, float gradient, float* state) const {
      float& mean = state[0];
      float& mean_square = state[1];
      mean += mean_rate * (gradient - mean);
      mean_square += square_rate * (gradient * gradient - mean_square);
      weight = weight * shrink - step_size * mean / (square_root(mean_square) * root_correction + epsilon);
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

/// The same optimizer in half the memory. It keeps no fp32 master: bf16 weights have bf16 moments, and all
/// are rounded stochastically.
struct AdamWBf16 : AdamW {
  static constexpr Rounding rounding = Rounding::stochastic;
};

static_assert(ElementOptimizer<AdamW> && ElementOptimizer<AdamWBf16>);

}  // namespace megatrain
