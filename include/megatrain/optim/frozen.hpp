// The optimizer for a model that is only evaluated.
#pragma once

#include "megatrain/optim/optimizer.hpp"

namespace megatrain {

/// A trainer that is given this optimizer stores the weights in the compute type alone. It has no master
/// weights, optimizer state, gradients or saved activations, and it refuses to `step`.
struct Frozen {
  static constexpr int moments = 0;
  static constexpr bool frozen = true;

  struct Rule {
    MEGATRAIN_HOST_DEVICE void operator()(float& /*weight*/, float /*gradient*/, float* /*state*/) const {}
  };

  [[nodiscard]] static Rule rule(const UpdateContext& /*context*/) { return {}; }
};

static_assert(Optimizer<Frozen>);

}  // namespace megatrain
