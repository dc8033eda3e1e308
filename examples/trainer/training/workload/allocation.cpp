#include "training/workload/allocation.hpp"

#include <utility>

#include "megatrain/distillation.hpp"

namespace command {
namespace {

/// Plans both models of a workload, allocates them, and gives the frozen one its weights.
std::unique_ptr<Engine> allocate_both_models(const Workload& workload, const EngineOptions& options,
                                             Listener& listener) {
  std::unique_ptr<Engine> engine;
  {
    const ScopedTask task(listener, "allocating memory");
    const megatrain::Machine machine = workload.hardware.measured_machine(options);
    EngineOptions limited = options;
    megatrain::limit_budgets(limited.trainer, machine);
    megatrain::Forecast both = forecast(limited, machine);
    if (!both.fits) throw megatrain::OutOfMemory(both.problem);
    engine = std::make_unique<Engine>(*workload.hardware.device(), std::move(limited), std::move(both));
  }
  const ModelSource& frozen = *workload.frozen_model;
  const ScopedTask task(listener, "loading the " + options.frozen->role.name);
  frozen.require_starting_weights();
  engine->run_frozen(calls::FillWeights{.weights = {.values = frozen.weights(),
                                                    .encoded = frozen.encoded_weights(),
                                                    .progress = task.progress()}});
  if (workload.has_teacher()) engine->run(calls::FillTeacherHead{teacher_head_of(workload)});
  return engine;
}

}  // namespace

std::unique_ptr<Engine> allocate_engine(const Workload& workload,
                                        const std::optional<megatrain::Plan>& fixed_plan,
                                        Listener& listener) {
  EngineOptions options = engine_options(workload);
  options.trainer.plan = fixed_plan;
  options.trainer.progress = [&listener](double share) { listener.on_pass_progress(share); };
  if (options.frozen) return allocate_both_models(workload, options, listener);
  const ScopedTask task(listener, "allocating memory");
  return std::make_unique<Engine>(*workload.hardware.device(), std::move(options));
}

TeacherHeadSource teacher_head_of(const Workload& workload) {
  const ModelSource& teacher = *workload.frozen_model;
  return {megatrain::teacher_head_weights(teacher.language_model(), teacher.held_weights())};
}

void load_starting_weights(Engine& engine, const ModelSource& model, Listener& listener) {
  const ScopedTask task(listener, model.pretrained() ? "loading the weights" : "drawing the weights");
  engine.run(calls::FillWeights{.weights = {.values = model.weights(),
                                            .encoded = model.encoded_weights(),
                                            .progress = task.progress()}});
}

void load_base_weights(Engine& engine, const ModelSource& model, Listener& listener) {
  const ScopedTask task(listener, "loading the base's weights");
  engine.run(calls::FillWeights{.weights = {.values = model.base_weights(),
                                            .encoded = model.encoded_weights(),
                                            .progress = task.progress()}});
}

}  // namespace command
