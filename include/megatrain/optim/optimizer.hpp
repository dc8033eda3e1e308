// The Optimizer concept. An optimizer is a formula and its settings: the library owns the weights and the
// state, and decides where the formula runs. There are two forms. An `ElementOptimizer`, such as AdamW, is
// written for one element. A `TensorOptimizer`, such as Adafactor or Muon, is written for a whole tensor.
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

/// What an update may depend on, besides the numbers that it changes.
struct UpdateContext {
  double learning_rate = 0;
  Index step = 1;      ///< Counts this tensor's updates, from 1.
  bool decay = false;  ///< Whether weight decay applies to this tensor.
};

/// Tensors of one group that have the same shape and decay, and lie at equal distances. The same matrix of
/// each expert in a segment makes such a run.
struct TensorRun {
  Index tensors = 1;
  Index first_number = 0;   ///< The number of the first tensor among those of its group.
  Index number_stride = 0;  ///< The numbers grow by so much from one tensor to the next.
  Index stride = 0;         ///< The weights, gradients, remainders and moments lie so many elements apart.
  Index state_stride = 0;   ///< The states lie so many floats apart.
  /// A tensor's own random numbers are a fork of these, by its number.
  Random random{0};

  [[nodiscard]] MEGATRAIN_HOST_DEVICE Index number(Index i) const { return first_number + i * number_stride; }
};

/// What a `TensorOptimizer` is given to update one tensor. All its views are of device memory.
struct TensorUpdate {
  const Param* param = nullptr;
  /// The weights, which have `type`. If they are bf16 and there are no `remainders`, the optimizer should
  /// round its results stochastically, with `random`.
  View<std::byte> weights{};
  DType type = DType::bf16;
  View<const std::byte> gradient{};
  DType gradient_type = DType::bf16;
  float gradient_scale = 1;   ///< The factor by which clipping wants the gradient multiplied.
  DeviceView<float> state{};  ///< The tensor's `state_size` floats, which are zero before its first update.
  UpdateContext context{};
  Random random{0};               ///< It differs for each seed, step and tensor.
  const double* guard = nullptr;  ///< If it points to a number that is not finite, nothing may be written.
  /// If the optimizer declares `fp32_moments`, these are the lower halves of the fp32 masters of bf16
  /// weights.
  View<std::int16_t> remainders{};
  /// If the optimizer declares `fp32_moments`, these are so many arrays, with a value for each weight.
  std::vector<DeviceView<float>> moments{};
  /// If the optimizer declares `updates_runs`, the members above describe the first tensor of this run, and
  /// the optimizer must update all of its tensors.
  TensorRun run{};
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

// Each piece of the two concepts has a name, so that `ExplainOptimizer` can say which one a type lacks.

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

/// An optimizer that is written for one element, and does not know where it runs. adamw.hpp is an example.
///
/// - `moments` is the number of values that are stored for each parameter. They start at zero.
/// - `rule(context)` returns a functor `(float& weight, float gradient, float* moments)`. If that is marked
///   MEGATRAIN_HOST_DEVICE and is free of branches, it runs as vector code on the host and as a GPU kernel
///   alike.
/// - The weights have an fp32 master, unless the optimizer declares another `rounding`.
template <class O>
concept ElementOptimizer = std::copyable<O> && detail::HasMoments<O> && detail::HasRule<O> &&
                           detail::RuleUpdatesWeight<O> && detail::RuleIsTriviallyCopyable<O>;

/// An optimizer that needs sums over a whole tensor, and so runs where the whole tensor is: on the device.
/// adafactor.hpp and muon.hpp are examples.
///
/// - `update(stream, scratch, const TensorUpdate&)` queues one tensor's update on any `KernelStream`.
/// - `scratch_bytes(param)` is the scratch memory that this takes.
/// - `state_size(param)` is the number of floats that are stored for the tensor. They are always resident, so
///   they should be few.
/// - `check()` throws if a setting is bad.
/// - `static constexpr int fp32_moments` is optional. It asks for so many more values for each parameter,
///   and for an fp32 master. These are stored beside the weights, and come to the device for the update.
/// - `flops(param)` is optional. It tells the planner the FLOPs of the update's matrix multiplications.
/// - `static constexpr bool updates_runs = true` is optional. `update` then gets a whole `TensorRun` at once,
///   with the scratch memory of all its tensors. That spares a mixture of experts most of its launches.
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

/// What a trainer accepts as its optimizer:
///
/// - either of the two forms;
/// - a std::variant of them, with which a program chooses at run time and compiles only one trainer;
/// - a std::vector of any of those, from which each parameter takes the one that its `ParamGroup::rule`
///   numbers.
template <class O>
concept Optimizer = ElementOptimizer<O> || TensorOptimizer<O> || detail::is_optimizer_variant<O> ||
                    detail::is_optimizer_list<O>;

namespace detail {

/// Asserts each piece of the form that a type seems to aim at, with a message that names the piece.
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

/// This stands in for `Optimizer` where users hand in a type. It stops the compiler with the missing piece in
/// words.
template <class O>
concept CheckedOptimizer = ExplainOptimizer<O>::value;

}  // namespace detail
}  // namespace megatrain
