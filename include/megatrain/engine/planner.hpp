// The planner. It is a pure function from a model, a batch, budgets and a machine to a `Forecast`: the
// fastest plan that fits, the bytes that the plan takes in each tier, and the predicted time of a step.
//
// Only the first step depends on the model's type: a dry run of its layers turns the model into a `Workload`,
// which holds sizes and costs alone. The folder planning/ does the rest, and is best read in this order:
//
//   machine.hpp        what the planner knows of a machine; measure.hpp, cards.hpp and cluster.hpp fill it in
//   step_time.hpp      how long a given plan takes
//   forecast.hpp       how much memory a given plan takes
//   plan_search.hpp    which plans are tried
//   remedies.hpp       what a run is told if no plan fits
//   two_models.hpp     how a frozen model, such as a teacher, shares the budgets
//   agreement.hpp      how several ranks come to one plan
#pragma once

#include <optional>
#include <vector>

#include "megatrain/engine/generation/decoder_profiler.hpp"
#include "megatrain/engine/planning/two_models.hpp"

namespace megatrain {
namespace detail {

/// Makes the workload for a scalar type that is known only at run time. The optimizers come as their formats,
/// so the dry run of a model is compiled once for all of them.
template <class Model>
Workload workload_on(const Machine& machine, const Model& model, const std::vector<StateFormat>& formats,
                     DType type, const TrainerOptions& options) {
  return with_dtype(type, [&]<class T>(T) {
    return make_generating_workload<T>(model, formats, options, machine.kernels, machine.gpus);
  });
}

template <class Model>
TwoModelSearch search_with_frozen_model(const Machine& machine, const Model& model,
                                        const std::vector<StateFormat>& formats, const Model& frozen,
                                        const FrozenRole& role, DType type, const TrainerOptions& options) {
  return {workload_on(machine, model, formats, type, options),
          workload_on(machine, frozen, {StateFormat::frozen(type)}, type, options_for_frozen_model(options)),
          role, machine};
}

}  // namespace detail

/// Plans a run as a `Trainer` with these arguments would on `machine`. It needs no device and allocates no
/// model, and takes up to a few seconds. Budgets may exceed the machine's memory, to plan for a larger one.
/// It throws InvalidArgument for impossible options, but not for a run that does not fit.
///
///   const Machine machine = machine_with(card_named("rtx4090"), /*threads=*/8);
///   const Forecast forecast =
///       plan_training(model, AdamW{}, DType::bf16, {.batch_size = 8, .seq_len = 2048}, machine);
///   if (!forecast.fits) std::cerr << forecast.problem << '\n';
template <detail::CheckedModel M, detail::CheckedOptimizer O>
Forecast plan_training(const M& model, const O& optimizer, DType type, const TrainerOptions& options,
                       const Machine& machine) {
  const auto formats = detail::StateFormat::of(optimizer, type);
  return detail::plan_workload(detail::workload_on(machine, model, formats, type, options), machine);
}

/// Returns the tokens a second that `plan_training` would predict, or nothing if the run does not fit. A
/// run that only generates gives its new tokens. It looks for no remedies, so it is the quick way to try one.
template <detail::CheckedModel M, detail::CheckedOptimizer O>
std::optional<double> predicted_speed(const M& model, const O& optimizer, DType type,
                                      const TrainerOptions& options, const Machine& machine) {
  const auto formats = detail::StateFormat::of(optimizer, type);
  const detail::Workload workload = detail::workload_on(machine, model, formats, type, options);
  return options.generation ? detail::generation_speed_if_it_fits(workload, machine)
                            : detail::speed_if_it_fits(workload, machine);
}

/// Plans a run in which a `frozen` model, such as a teacher, takes turns with the trained one. The bytes and
/// the seconds are those of both together. `trained_model_options` and `frozen_model_options` turn the result
/// into the options of the two trainers.
template <detail::CheckedModel M, detail::CheckedOptimizer O>
Forecast plan_with_frozen_model(const M& model, const O& optimizer, const M& frozen, const FrozenRole& role,
                                DType type, const TrainerOptions& options, const Machine& machine) {
  const auto formats = detail::StateFormat::of(optimizer, type);
  return detail::search_with_frozen_model(machine, model, formats, frozen, role, type, options).explained();
}

}  // namespace megatrain
