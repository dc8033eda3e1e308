// The Optimizer concept: an update rule that owns no state. It is written for one element, or for one tensor.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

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

/// One tensor's update. All its views are of device memory.
struct TensorUpdate {
  const Param* param = nullptr;
  View<std::byte> weights{};  ///< Without `remainders`, bf16 ones are to be rounded with `random`.
  DType type = DType::bf16;
  View<const std::byte> gradient{};
  DType gradient_type = DType::bf16;
  float gradient_scale = 1;   ///< Clipping's factor.
  DeviceView<float> state{};  ///< Starts at zero.
  UpdateContext context{};
  Random random{0};               ///< Another for each seed, step and tensor.
  const double* guard = nullptr;  ///< If it points to a number that is not finite, nothing may be written.
  /// For a rule with `fp32_moments`: the lower halves of bf16 weights' master, and a value of each moment for
  /// each weight.
  View<std::int16_t> remainders{};
  std::vector<DeviceView<float>> moments{};
};

namespace detail {

/// A stream that no optimizer can name, so that only a template accepts it.
struct AnyStream {
  void copy_bytes(void* to, const void* from, Index bytes);
  void zero_bytes(void* to, Index bytes);
  void for_each(Index n, const auto& f);
  void for_each_row(Index rows, Index cols, const auto& f);
  void gemm(const Gemm& gemm);
  void sort(DeviceView<const Token> keys, DeviceView<Token> sorted, DeviceView<Token> order);
};

template <class O>
using RuleOf = std::decay_t<decltype(std::declval<const O&>().rule(std::declval<UpdateContext>()))>;

template <class O>
concept HasMoments = requires { typename std::enable_if_t<O::moments >= 0>; };
template <class O>
concept HasRule = requires { typename RuleOf<O>; };
/// A functor that took the weight by value would train nothing.
template <class O>
concept RuleUpdatesWeight = std::invocable<const RuleOf<O>&, float&, float, float*> &&
                            !std::invocable<const RuleOf<O>&, float, float, float*>;
template <class O>
concept RuleIsTriviallyCopyable = std::is_trivially_copyable_v<RuleOf<O>>;

template <class O>
concept HasStateSize = std::same_as<decltype(O::state_size(std::declval<const Param&>())), Index>;
template <class O>
concept HasScratchBytes = std::same_as<decltype(O::scratch_bytes(std::declval<const Param&>())), Index>;
template <class O>
concept HasCheck = requires(const O optimizer) { optimizer.check(); };
template <class O>
concept HasUpdate = requires(const O o, AnyStream stream) { o.update(stream, Scratch{}, TensorUpdate{}); };

}  // namespace detail

/// A rule for one element, which does not know where it runs. It keeps an fp32 master unless it declares
/// another `rounding`.
///
/// - `moments` is the number of values kept for each parameter; they start at zero.
/// - `rule(context)` gives a functor `(float& weight, float gradient, float* moments)`. Marked
///   MEGATRAIN_HOST_DEVICE and free of branches, it runs as host vector code and as a GPU kernel alike.
template <class O>
concept ElementOptimizer = std::copyable<O> && detail::HasMoments<O> && detail::HasRule<O> &&
                           detail::RuleUpdatesWeight<O> && detail::RuleIsTriviallyCopyable<O>;

/// A rule that needs sums over a whole tensor, and so runs where the whole tensor is: on the device.
/// `update(stream, scratch, const TensorUpdate&)` queues it on any `KernelStream`; `check` throws if a
/// setting is bad. Its state, `state_size(param)` floats, always lies on the device, so it should be small.
///
/// One that declares `static constexpr int fp32_moments` also has so many values for each parameter, and an
/// fp32 master. They lie with the weights, and come to the device for the update. `flops(param)`, if it has
/// that, tells the planner of its products.
template <class O>
concept TensorOptimizer = std::copyable<O> && detail::HasStateSize<O> && detail::HasScratchBytes<O> &&
                          detail::HasCheck<O> && detail::HasUpdate<O>;

namespace detail {

template <class O>
inline constexpr bool is_optimizer_variant = false;
template <class... O>
inline constexpr bool is_optimizer_variant<std::variant<O...>> =
    ((ElementOptimizer<O> || TensorOptimizer<O>) && ...);

template <class O>
inline constexpr bool is_optimizer_list = false;
template <class O>
inline constexpr bool is_optimizer_list<std::vector<O>> =
    ElementOptimizer<O> || TensorOptimizer<O> || is_optimizer_variant<O>;

}  // namespace detail

/// Either form; or a std::variant of them, to choose at run time and compile the trainer only once; or a
/// std::vector of those, of which each parameter takes the one that its `ParamGroup::rule` numbers.
template <class O>
concept Optimizer = ElementOptimizer<O> || TensorOptimizer<O> || detail::is_optimizer_variant<O> ||
                    detail::is_optimizer_list<O>;

namespace detail {

template <class O>
struct ExplainOptimizer : std::bool_constant<Optimizer<O>> {
  static constexpr bool per_tensor =
      !ElementOptimizer<O> && (HasStateSize<O> || HasScratchBytes<O> || HasUpdate<O>);

  static_assert(bool{std::copyable<O>}, "an optimizer must be copyable and assignable");
  static_assert(per_tensor || HasMoments<O>, "an ElementOptimizer needs: static constexpr int moments");
  static_assert(per_tensor || HasRule<O>, "an ElementOptimizer needs: Rule rule(const UpdateContext&) const");
  static_assert(per_tensor || !HasRule<O> || RuleUpdatesWeight<O>,
                "a rule needs: void operator()(float& weight, float gradient, float* moments) const");
  static_assert(per_tensor || !HasRule<O> || RuleIsTriviallyCopyable<O>, "a rule must be trivially copyable");
  static_assert(!per_tensor || HasStateSize<O>,
                "a TensorOptimizer needs: static Index state_size(const Param&)");
  static_assert(!per_tensor || HasScratchBytes<O>,
                "a TensorOptimizer needs: static Index scratch_bytes(const Param&)");
  static_assert(!per_tensor || HasCheck<O>, "a TensorOptimizer needs: void check() const");
  static_assert(!per_tensor || HasUpdate<O>,
                "a TensorOptimizer needs: template <class Stream> "
                "void update(Stream&, Scratch, const TensorUpdate&) const");
};

template <class... O>
struct ExplainOptimizer<std::variant<O...>> : std::bool_constant<(ExplainOptimizer<O>::value && ...)> {};

template <class O>
struct ExplainOptimizer<std::vector<O>> : ExplainOptimizer<O> {};

/// For the places where users hand in a type. It stops the compiler with the missing piece in words.
template <class O>
concept CheckedOptimizer = ExplainOptimizer<O>::value;

/// Calls `f` with the optimizer, with the one that a variant holds, or with each of a list.
template <class O, class F>
void for_each_optimizer(const O& optimizer, F f) {
  if constexpr (is_optimizer_list<O>) {
    for (const auto& each : optimizer) for_each_optimizer(each, f);
  } else if constexpr (is_optimizer_variant<O>) {
    std::visit(f, optimizer);
  } else {
    f(optimizer);
  }
}

template <class O>
inline constexpr Rounding rounding_of = Rounding::none;
template <class O>
  requires requires { O::rounding; }
inline constexpr Rounding rounding_of<O> = O::rounding;

/// An optimizer whose `frozen` is true freezes its parameters.
template <class O>
bool is_frozen([[maybe_unused]] const O& optimizer) {
  if constexpr (requires { optimizer.frozen; }) {
    return optimizer.frozen;
  } else {
    return false;
  }
}

template <class O>
concept AlwaysFrozen = requires { typename std::enable_if_t<O::frozen>; };

/// What the storage of a group depends on, besides the options.
struct StateFormat {
  DType type = DType::bf16;
  int moments = 0;
  bool training = true;
  Rounding rounding = Rounding::none;
  Index (*state_size)(const Param&) = nullptr;  // These are a tensor optimizer's.
  Index (*scratch_bytes)(const Param&) = nullptr;
  double (*flops)(const Param&) = nullptr;

  /// Like a rule that rounds, it has no master.
  static StateFormat frozen(DType type) { return {type, 0, false, Rounding::stochastic}; }

  /// One for each rule.
  template <class O>
  static std::vector<StateFormat> of(const O& optimizer, DType type) {
    std::vector<StateFormat> formats;
    for_each_optimizer(optimizer, [&]<class Rule>(const Rule& rule) {
      if (is_frozen(rule)) {
        formats.push_back(frozen(type));
      } else if constexpr (TensorOptimizer<Rule>) {
        formats.push_back({type, 0, true, Rounding::stochastic, &Rule::state_size, &Rule::scratch_bytes});
        if constexpr (requires { Rule::fp32_moments; })
          formats.back().moments = Rule::fp32_moments, formats.back().rounding = Rounding::none;
        if constexpr (requires { formats.back().flops = &Rule::flops; }) formats.back().flops = &Rule::flops;
      } else {
        formats.push_back({type, Rule::moments, true, rounding_of<Rule>});
      }
    });
    return formats;
  }

  [[nodiscard]] bool per_tensor() const { return state_size != nullptr; }
  /// Of a group, with its weights.
  [[nodiscard]] Index bytes_per_parameter() const {
    return (1 + moments) * size_of(rounding == Rounding::none ? DType::fp32 : type);
  }
  [[nodiscard]] Index state_beside_weight() const { return bytes_per_parameter() - size_of(type); }
};

}  // namespace detail
}  // namespace megatrain
