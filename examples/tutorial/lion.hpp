// Lion: each weight moves by the learning rate, against the sign of a blend of its momentum and its gradient.
#pragma once

#include <megatrain/optim/optimizer.hpp>

namespace mt = megatrain;

struct Lion {
  float beta1 = 0.9F, beta2 = 0.99F, weight_decay = 0;

  static constexpr int moments = 1;

  struct Rule {
    float beta1, beta2, rate, decay;

    MEGATRAIN_HOST_DEVICE void operator()(float& weight, float gradient, float* momentum) const {
      const float blend = beta1 * momentum[0] + (1 - beta1) * gradient;
      weight -= rate * (float((blend > 0) - (blend < 0)) + decay * weight);
      momentum[0] = beta2 * momentum[0] + (1 - beta2) * gradient;
    }
  };

  Rule rule(const mt::UpdateContext& context) const {
    return {beta1, beta2, float(context.learning_rate), context.decay ? weight_decay : 0};
  }
};

static_assert(mt::ElementOptimizer<Lion>);
