#include "training/run/resume.hpp"

#include <exception>
#include <string>

#include "megatrain/io/checkpoints/checkpoint.hpp"
#include "training/data/data.hpp"
#include "training/options/option_notes.hpp"
#include "training/run/run_identity.hpp"
#include "training/support/suggested_commands.hpp"
#include "training/tokens/token_keys.hpp"
#include "training/workload/fit.hpp"
#include "training/workload/stored_plan.hpp"

namespace command {
namespace {

Notes plan_circumstances(const RunSpec& spec) {
  return note_plan_circumstances(spec.workload.hardware.machine(),
                                 spell_options(spec.recorded_options, OnResume::replans));
}

/// Throws if the run cannot go on from a checkpoint with the identity `before`. Otherwise it warns of the
/// changes, and returns whether there are any.
bool check_changes(const RunSpec& spec, const std::string& checkpoint, Notes before, Listener& listener) {
  if (!before.contains("--steps"))
    throw megatrain::InvalidArgument(checkpoint + " was not saved by megatrain train; choose another --out");
  const Notes& now = spec.identity;
  const std::string changes = describe_changes(before, now);
  if (changes.empty()) return false;
  const std::string difference = "this run differs from that of " + checkpoint + ": " + changes;

  for (const auto& note : note_options(spec.recorded_options, OnResume::refused)) {
    if (describe_changes(before, {note}).empty()) continue;
    throw UsageError(text(difference, ". Its state suits no other ",
                          note.first == "--optimizer" ? "optimizer" : note.first,
                          ". This gives its weights, for a new run:", suggested_export(checkpoint)));
  }

  // At a constant learning rate, the length of the run changes none of its steps.
  if (spec.recorded_options.schedule.kind == ScheduleKind::constant) before["--steps"] = now.at("--steps");
  if (before.contains(failed_rewards_note)) before.erase(rewards_note);
  if (!spec.resume.allows_changes && !describe_changes(before, now).empty()) {
    throw UsageError(
        difference +
        ". Give what it had, or add --allow-changes to go on with the new, or choose another --out" +
        corrected_tokenization(before, now));
  }
  listener.on_warning(difference);
  return true;
}

/// Returns the plan in a checkpoint's `notes`, or warns why the run cannot use it.
std::optional<megatrain::Plan> usable_plan(const RunSpec& spec, const Notes& notes, Listener& listener) {
  std::string obstacle = describe_changes(stored_plan_circumstances(notes), plan_circumstances(spec));
  if (obstacle.empty()) {
    try {
      megatrain::Plan plan = read_plan(notes);
      require_fit_with(spec.workload, plan);
      return plan;
    } catch (const std::exception& error) {
      obstacle = error.what();
    }
  }
  listener.on_warning("the checkpoint's plan cannot be used (" + obstacle +
                      "), so the run is planned anew and may round differently from an unbroken one");
  return std::nullopt;
}

/// The weights keep their run, their base and their evaluations, and get this run's data and type.
Provenance provenance_after_resume(const RunSpec& spec, const megatrain::RunState& state, bool has_changed) {
  const Provenance& own = spec.starting_provenance;
  Provenance provenance = provenance_in(state.notes).value_or(own);  // Version 0.1 saved none.
  provenance.step = state.step;
  provenance.data = own.data;
  provenance.dtype = own.dtype;
  if (has_changed) provenance.setup = own.setup;
  return provenance;
}

}  // namespace

Notes checkpoint_notes(const RunSpec& spec, const megatrain::Plan& plan, const Provenance& weights) {
  Notes notes = spec.identity;
  notes.merge(plan_circumstances(spec));
  notes.merge(note_plan(plan));
  notes[provenance_note] = weights.to_json();
  return notes;
}

AcceptedCheckpoint accept_checkpoint(const RunSpec& spec, const megatrain::Checkpoint& checkpoint,
                                     Listener& listener) {
  const megatrain::RunState& state = checkpoint.state();
  const std::string config = state.files.contains("config.json") ? state.files.at("config.json") : "";
  const Notes before = comparable_notes(state.notes, config, *spec.workload.model, listener);
  const bool has_changed = check_changes(spec, checkpoint.path().string(), before, listener);
  return {.folder = checkpoint.path(),
          .plan = spec.resume.keeps_plan ? usable_plan(spec, state.notes, listener) : std::nullopt,
          .provenance = provenance_after_resume(spec, state, has_changed)};
}

}  // namespace command
