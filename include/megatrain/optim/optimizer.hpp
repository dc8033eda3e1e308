// The Optimizer concept: an update rule that owns no state. It is written for one element, or for one tensor.
#pragma once

#include <concepts>
#include <cstddef>
#include <type_traits>
#include <variant>

#include "megatrain/core/backend.hpp"
#include "megatrain/core/math.hpp"
#include "megatrain/core/random.hpp"
#include "megatrain/core/scratch.hpp"
#include "megatrain/memory/layout.hpp"
#include "megatrain/memory/tile_storage.hpp"

namespace megatrain {

/// What a rule may depend on, besides the numbers that it updates.
struct UpdateContext {
  double learning_rate = 0;
  Index step = 1;      ///< Counts this tensor's updates, from 1.
  bool decay = false;  ///< Whether weight decay applies to this tensor.
};

/// `moments` is the number of values kept for each parameter; they start at zero.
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

/// It does not know where it runs. It keeps an fp32 master unless it declares another `rounding`.
template <class O>
concept ElementOptimizer = std::copyable<O> && HasMoments<O> && HasRule<O>;

/// One tensor's update. All its views are of device memory.
struct TensorUpdate {
  const Param* param = nullptr;
  View<std::byte> weights{};  ///< They have no master: bf16 ones are to be rounded with `random`.
  DType type = DType::bf16;
  View<const std::byte> gradient{};
  DType gradient_type = DType::bf16;
  float gradient_scale = 1;   ///< Clipping's factor.
  DeviceView<float> state{};  ///< Starts at zero.
  UpdateContext context{};
  Random random{0};               ///< Another for each seed, step and tensor.
  const double* guard = nullptr;  ///< If it points to a number that is not finite, nothing may be written.
};

/// A rule that needs sums over a whole tensor, and so runs where the whole tensor is: on the device.
/// `update(stream, scratch, const TensorUpdate&)` queues it on any `KernelStream`; `check` throws if a
/// setting is bad. Its state always lies on the device, so it should be small.
template <class O>
concept TensorOptimizer = std::copyable<O> && requires(const O optimizer, const Param& param) {
  { O::state_size(param) } -> std::same_as<Index>;
  { O::scratch_bytes(param) } -> std::same_as<Index>;
  optimizer.check();
};

namespace detail {

template <class O>
inline constexpr bool is_optimizer = ElementOptimizer<O> || TensorOptimizer<O>;
template <class... O>
inline constexpr bool is_optimizer<std::variant<O...>> = (is_optimizer<O> && ...);

}  // namespace detail

/// Either form; or a std::variant of optimizers, to choose at run time and compile the trainer only once.
template <class O>
concept Optimizer = detail::is_optimizer<O>;

namespace detail {

/// Calls `f` with the optimizer, or with the one that a variant holds.
template <class O, class F>
auto with_optimizer(const O& optimizer, F f) {
  if constexpr (ElementOptimizer<O> || TensorOptimizer<O>) {
    return f(optimizer);
  } else {
    return std::visit(f, optimizer);
  }
}

template <class O>
inline constexpr Rounding rounding_of = Rounding::none;
template <class O>
  requires requires { O::rounding; }
inline constexpr Rounding rounding_of<O> = O::rounding;

/// False for an optimizer that declares `frozen`: a trainer then plans for forward passes alone.
template <class O>
inline constexpr bool trains = !requires { O::frozen; };

/// What the storage of a model depends on, besides its options.
struct StateFormat {
  DType type = DType::bf16;
  int moments = 0;
  bool training = true;
  Rounding rounding = Rounding::none;
  Index (*state_size)(const Param&) = nullptr;  // These two are a tensor optimizer's.
  Index (*scratch_bytes)(const Param&) = nullptr;

  template <class O>
  static StateFormat of(DType type) {
    if constexpr (TensorOptimizer<O>) {
      return {type, 0, true, Rounding::stochastic, &O::state_size, &O::scratch_bytes};
    } else {
      return {type, O::moments, trains<O>, rounding_of<O>};
    }
  }

  template <class O>
  static StateFormat of(const O& optimizer, DType type) {
    return with_optimizer(optimizer, [type]<class Chosen>(const Chosen&) { return of<Chosen>(type); });
  }

  [[nodiscard]] bool per_tensor() const { return state_size != nullptr; }
  /// Of a tile, with its weights.
  [[nodiscard]] Index bytes_per_parameter() const {
    return (1 + moments) * size_of(rounding == Rounding::none ? DType::fp32 : type);
  }
};

}  // namespace detail
}  // namespace megatrain
