#include "app/folder/run_saver.hpp"

#include <exception>
#include <filesystem>

#include "app/folder/snapshots.hpp"
#include "app/reports/terminal.hpp"
#include "training/support/suggested_commands.hpp"
#include "training/tokens/token_cache.hpp"

namespace command {

RunSaver::RunSaver(TrainingRun& run, RunFolder& folder, CheckpointStore& checkpoints, MetricsFile& metrics,
                   std::optional<Index> found_step)
    : run_(&run),
      folder_(&folder),
      checkpoints_(&checkpoints),
      metrics_(&metrics),
      found_step_(found_step),
      clock_(run.spec().checkpoints.minutes, run.spec().checkpoints.bytes) {}

void RunSaver::start() {
  if (found_step_) saved_step_ = run_->steps_taken();  // That is an earlier step if the newest was damaged.
  clock_.restart();
}

std::string RunSaver::describe_rhythm() const {
  const Index every = run_->spec().checkpoints.every;
  Words times;
  if (every > 0) times.push_back("every " + counted(every, "step"));
  if (clock_.is_on()) times.push_back("after " + duration(clock_.interval()) + " of unsaved work");
  times.emplace_back("on a signal");
  return field("saving", join(times, ", "));
}

std::optional<SaveCause> RunSaver::cause_to_save() const {
  const RunSpec& spec = run_->spec();
  const Index step = run_->steps_taken();
  if (step == spec.steps && spec.checkpoints.at_last_step) return SaveCause::request;
  if (step >= spec.last_step) return std::nullopt;
  if (spec.checkpoints.every > 0 && step % spec.checkpoints.every == 0) return SaveCause::request;
  if (clock_.is_due()) return SaveCause::clock;
  return std::nullopt;
}

void RunSaver::save(SaveCause cause) {
  const Stopwatch saving;
  try {
    metrics_->sync();  // A checkpoint should not get ahead of the metrics.
  } catch (const megatrain::IoError& error) {
    warn(error.what());
  }
  run_->save(*checkpoints_, cause);
  saved_step_ = run_->steps_taken();
  save_failure_.clear();
  clock_.note_save(saving.seconds());
}

void RunSaver::try_to_save(SaveCause cause) {
  const RunSpec& spec = run_->spec();
  try {
    // A timed checkpoint takes the place of the one before it, so only the first one needs room of its own.
    if (cause == SaveCause::clock && !has_checkpoint())
      require_room_besides(folder_->checkpoints(), spec.checkpoints.bytes, spec.exports.bytes_at_end());
    save(cause);
  } catch (const megatrain::IoError& error) {
    clock_.note_failure();
    if (cause == SaveCause::request) save_failure_ = error.what();
    warn(text("step ", run_->steps_taken(), " was not saved: ", error.what()));
  }
}

void RunSaver::save_unless_saved() {
  if (saved_step_ != run_->steps_taken() || run_->has_unsaved_failure())
    patient_writer_.run([&] { save(SaveCause::request); });
}

void RunSaver::stop() {
  save_unless_saved();
  print(field("stopped", text("after step ", run_->steps_taken(), " of ", run_->spec().steps, "; go on with",
                              resume_command())));
}

void RunSaver::finish() {
  for (const Export& each : run_->spec().exports.at_end)
    patient_writer_.run([&] { export_safely(*run_, each, folder_->path() / each.name()); });
  patient_writer_.run([&] { folder_->write_record(run_->spec(), run_->provenance(), /*is_finished=*/true); });
  release_tokens(folder_->path());
}

void RunSaver::check_all_written() {
  if (!save_failure_.empty())
    throw megatrain::IoError("the run has ended, but its last checkpoint was not saved: " + save_failure_);
  try {
    metrics_->sync();
  } catch (const megatrain::IoError& error) {
    throw megatrain::IoError(text("the run has ended, but some of its metrics are lost: ", error.what()));
  }
}

std::string RunSaver::keep_after_divergence() {
  const RunSpec& spec = run_->spec();
  const Index step = run_->steps_taken();
  // Under clipping, the bad steps have changed nothing, so the weights may still be of use.
  const bool is_all_there_is = step < spec.steps && spec.workload.optimizer.clip > 0 && !has_checkpoint();
  if (step > 0 && (is_all_there_is || run_->gives_finite_logits())) try_to_save(SaveCause::request);
  return has_checkpoint() ? ". The newest checkpoint is " + run_->newest_checkpoint().string() : "";
}

std::string RunSaver::rescue() {
  std::string unsaved;
  try {
    return rescue_as_checkpoint();
  } catch (const std::exception& error) {
    unsaved = text("No checkpoint of step ", run_->steps_taken(), " could be saved: ", error.what(), ".\n");
  }
  try {
    return unsaved + rescue_as_export();  // The weights alone are several times smaller.
  } catch (const std::exception& error) {
    return unsaved + "Nor could its weights: " + error.what();
  }
}

std::string RunSaver::rescue_as_checkpoint() {
  save_unless_saved();
  const RunSpec& spec = run_->spec();
  const std::filesystem::path& checkpoint = run_->newest_checkpoint();
  const std::string saved = text("Step ", run_->steps_taken(), " is saved in ", checkpoint.string());
  const bool lacks_only_export = run_->steps_taken() == spec.steps && !spec.exports.at_end.empty();
  if (lacks_only_export)
    return saved + "; export it with" + suggested_export(checkpoint, dtype_name(spec.exports.choices.type));
  return saved + "; go on with" + resume_command();
}

std::string RunSaver::rescue_as_export() {
  const RunSpec& spec = run_->spec();
  // A final export has read the tokenizer's files at the start, which helps if those have gone since.
  const Export weights = spec.exports.at_end.empty() ? export_of(spec.workload, spec.exports.choices,
                                                                 trained_kind(*spec.workload.model))
                                                     : spec.exports.at_end.front();
  const std::filesystem::path folder =
      unused_name(folder_->path() / text(weights.name(), "-step-", run_->steps_taken()));
  export_safely(*run_, weights, folder);
  return "Its weights are in " + folder.string();
}

std::string RunSaver::resume_command() {
  folder_->refresh_options(run_->spec().recorded_options);
  Words arguments{"train", "--config", folder_->options(), "--resume"};
  // The changes count as accepted only once a checkpoint has them.
  if (run_->spec().resume.allows_changes && saved_step_ == found_step_)
    arguments.emplace_back("--allow-changes");
  return suggested_command(arguments);
}

}  // namespace command
