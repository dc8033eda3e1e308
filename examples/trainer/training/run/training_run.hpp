// A training run while it lasts: its engine, its data, and the record of the weights that it has now.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

#include "training/engine/engine.hpp"
#include "training/events/stop_request.hpp"
#include "training/run/resolve.hpp"
#include "training/run/resume.hpp"
#include "training/run/step_record.hpp"

namespace command {

/// Trains the run that a `RunSpec` describes, one step for each call. The caller owns the loop, and decides
/// where checkpoints and exports go. Making a run costs nothing; `start` and `resume` allocate its memory.
///
///     const Workload workload =
///         open_workload(options, request_model(options, ModelUse::training), nullptr, listener, stop);
///     TrainingRun run(resolve(options, workload, listener), listener, stop);
///     run.start();
///     run.complete_reference([] { return "reference.json"; });
///     while (run.steps_taken() < run.spec().last_step && !stop.is_requested()) run.step();
///     run.export_to(run.spec().exports.at_end.back(), "tuned");
///
/// Among several ranks, only rank 0 has this object. Its engine passes each call on to the others.
class TrainingRun {
 public:
  /// `listener` and `stop` must outlive the run.
  TrainingRun(ResolvedRun resolved, RunListener& listener, StopRequest& stop);

  [[nodiscard]] const RunSpec& spec() const { return spec_; }
  [[nodiscard]] const Datasets& data() const { return data_; }
  /// Describes the weights that the engine has now.
  [[nodiscard]] const Provenance& provenance() const { return provenance_; }
  [[nodiscard]] Index steps_taken() const { return provenance_.step; }
  /// Returns the checkpoint that was last found, loaded or saved, or an empty path.
  [[nodiscard]] const std::filesystem::path& newest_checkpoint() const { return newest_checkpoint_; }
  /// Returns the plan that a deterministic run has taken over from its checkpoint, if any.
  [[nodiscard]] const std::optional<megatrain::Plan>& fixed_plan() const { return accepted_.plan; }

  // Beginning. A new run calls `start` and then `complete_reference`. A resumed run calls `find_checkpoint`,
  // `complete_reference` and then `resume`, so that its reference is still the starting model.

  /// Allocates the engine, and gives it the model's starting weights.
  void start();
  /// Returns the step of the newest checkpoint that looks sound, if there is one. Throws `UsageError` if the
  /// run cannot go on from it. This allocates nothing.
  std::optional<Index> find_checkpoint(CheckpointStore& store);
  /// Scores the data with the starting model, if the objective needs that; see reference_pass.hpp. Returns
  /// false if a stop was requested before all was scored.
  bool complete_reference(const std::function<std::filesystem::path()>& locate_file);
  /// Allocates the engine if need be, and loads the newest checkpoint that turns out to be sound.
  void resume(CheckpointStore& store);

  // All that follows needs the run to have begun.

  [[nodiscard]] Engine& engine() { return *engine_; }
  /// Returns the engine's plan, with the predicted time of a whole step.
  [[nodiscard]] megatrain::Forecast forecast() const;

  /// Takes the next step, and evaluates if that is due. Throws `NumericError` if the run has diverged.
  /// Returns nothing if a request to stop has come while the step was still generating its batch.
  std::optional<StepRecord> step();
  /// Returns false after a step that failed with any other error. Such a step may have updated some tiles and
  /// not others, so the weights must not be saved.
  [[nodiscard]] bool has_whole_steps() const { return !is_within_step_; }
  /// Whether the rewards have failed since the last checkpoint, which must then be saved again to say so.
  [[nodiscard]] bool has_unsaved_failure() const { return has_unsaved_failure_; }

  /// These two return nothing without held-out data, or if a request to stop cuts the evaluation short.
  std::optional<Scores> evaluate_starting_model();
  std::optional<Scores> evaluate_if_due();

  /// Runs the model on a few tokens. No step has yet tried the weights that the last update left.
  [[nodiscard]] bool gives_finite_logits();
  /// Throws `NumericError` if a run that has taken its last step has spoilt weights.
  void refuse_diverged_end();

  void save(CheckpointStore& store, SaveCause cause);
  void export_to(const Export& format, const std::filesystem::path& folder);

 private:
  void accept(const megatrain::Checkpoint& checkpoint);
  void begin_data(const std::string& state);
  void count_step();
  std::optional<Scores> evaluate();

  const RunSpec spec_;
  Datasets data_;
  RunListener* listener_;
  StopRequest* stop_;
  std::unique_ptr<Engine> engine_;  // It comes after `spec_`, whose device must outlive it.

  Provenance provenance_;
  AcceptedCheckpoint accepted_;
  std::filesystem::path newest_checkpoint_;
  std::optional<Scores> initial_scores_;  // They wait here for the record of the first step.
  bool is_within_step_ = false;
  bool has_unsaved_failure_ = false;
  Index skipped_in_a_row_ = 0;  // The latest steps whose gradient was not finite.
};

}  // namespace command
