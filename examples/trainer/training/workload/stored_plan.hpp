// Keeps a plan in a checkpoint's notes. Plans differ in how they round, so a deterministic run repeats bit
// for bit only if it resumes with the plan that it had.
#pragma once

#include <string>

#include "megatrain/engine/planning/machine.hpp"
#include "training/engine/engine_options.hpp"
#include "training/support/notes.hpp"

namespace command {

/// Returns the notes on what a plan was made for. The plan is of use only while these stay the same.
/// `overrides` are the user's overrides of the planner, as they were typed.
Notes note_plan_circumstances(const megatrain::Machine& machine, const std::string& overrides);

/// Returns the circumstances among a checkpoint's notes, with those that version 0.1 left out.
Notes stored_plan_circumstances(Notes notes);

/// Returns whether the stored run computed on the CPU, or does not say where.
bool was_planned_for_cpu(const Notes& notes);

Notes note_plan(const megatrain::Plan& plan);
/// Throws if the notes have no plan, or one that this version cannot read.
megatrain::Plan read_plan(const Notes& notes);

}  // namespace command
