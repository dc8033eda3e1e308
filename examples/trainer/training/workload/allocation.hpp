// Makes the engine of a workload. This is where a run first takes much memory and time.
#pragma once

#include <memory>
#include <optional>

#include "training/engine/engine.hpp"
#include "training/events/listener.hpp"
#include "training/workload/workload.hpp"

namespace command {

/// Plans for the memory that is free now, unless there is a `fixed_plan`, and allocates. The trained model
/// has no weights yet, but a frozen one has. It reports the progress of its passes to `listener`, which must
/// outlive it, as must the workload's device.
std::unique_ptr<Engine> allocate_engine(const Workload& workload,
                                        const std::optional<megatrain::Plan>& fixed_plan, Listener& listener);

/// Returns the values of the head of the workload's teacher.
TeacherHeadSource teacher_head_of(const Workload& workload);

/// Gives the engine the weights that `model` has before any step.
void load_starting_weights(Engine& engine, const ModelSource& model, Listener& listener);

/// Gives the engine the weights of the model's base, with adapters that change nothing.
void load_base_weights(Engine& engine, const ModelSource& model, Listener& listener);

}  // namespace command
