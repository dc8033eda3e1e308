// The Optimizer concept: an update rule that owns no state, and does not know where it runs.
#pragma once

#include <concepts>
#include <type_traits>

#include "megatrain/core/math.hpp"
#include "megatrain/core/types.hpp"

namespace megatrain {

/// What a rule may depend on, besides one element's own numbers.
struct UpdateContext {
  double learning_rate = 0;
  Index step = 1;      ///< Counts this tensor's updates, from 1.
  bool decay = false;  ///< Whether weight decay applies to this tensor.
};

/// `moments` is the number of fp32 values kept for each parameter; they start at zero.
template <class O>
concept HasMoments = std::convertible_to<decltype(O::moments), int>;

/// `rule(context)` gives a functor `(float& weight, float gradient, float* moments)` that updates one
/// element. Marked MEGATRAIN_HOST_DEVICE and free of branches, it runs as host vector code and as a GPU
/// kernel alike.
template <class O>
concept HasRule = requires(const O optimizer, UpdateContext context, float& weight, float* moments) {
  optimizer.rule(context)(weight, 0.0F, moments);
  requires std::is_trivially_copyable_v<decltype(optimizer.rule(context))>;
};

template <class O>
concept Optimizer = std::copyable<O> && HasMoments<O> && HasRule<O>;

namespace detail {

/// False for an optimizer that declares `frozen`: a trainer then plans for forward passes alone.
template <class O>
inline constexpr bool trains = !requires { O::frozen; };

}  // namespace detail
}  // namespace megatrain
