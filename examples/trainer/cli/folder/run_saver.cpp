#include "cli/folder/run_saver.hpp"

#include <filesystem>
#include <vector>

#include "cli/folder/export_lock.hpp"
#include "cli/folder/ownership.hpp"
#include "cli/folder/snapshots.hpp"
#include "cli/reports/records.hpp"
#include "training/support/suggested_commands.hpp"
#include "training/support/text.hpp"
#include "training/tokens/token_cache.hpp"

namespace command {

void RunSaver::start(std::optional<Index> saved_step) {
  saved_step_ = saved_step;
  clock_.restart();
}

std::string RunSaver::describe_clock() const {
  const Options& options = run_->job.options;
  std::vector<std::string> times;
  if (options.save_every) times.push_back("every " + counted(*options.save_every, "step"));
  if (clock_.is_on()) times.push_back("after " + duration(clock_.interval()) + " of unsaved work");
  times.emplace_back("on a signal");
  return field("saving", join(times, ", "));
}

std::optional<RunCheckpoints::Cause> RunSaver::cause_to_save() const {
  const Index step = run_->provenance.step;
  const bool goes_on = step < run_->last_step;
  if (step == run_->steps ? run_->asks_for_checkpoints()
                          : goes_on && step % run_->job.options.save_every.value_or(run_->steps) == 0)
    return RunCheckpoints::Cause::request;
  if (goes_on && clock_.is_due()) return RunCheckpoints::Cause::clock;
  return std::nullopt;
}

void RunSaver::save(Engine& engine, RunCheckpoints::Cause cause) {
  const Stopwatch watch;
  try {
    metrics_->sync();  // So that a checkpoint does not get ahead of the metrics.
  } catch (const megatrain::IoError& error) {
    warn(error.what());
  }
  print(run_->checkpoints->save(engine, run_->provenance, cause));
  saved_step_ = run_->provenance.step;
  save_failure_.clear();
  clock_.note_save(watch.seconds());
}

void RunSaver::try_to_save(Engine& engine, RunCheckpoints::Cause cause) {
  try {
    // A timed checkpoint takes the place of the one before it, so only the first one needs room of its own.
    if (cause == RunCheckpoints::Cause::clock && !has_checkpoint())
      require_room_besides(run_->folder.checkpoints(), run_->checkpoints->bytes(), run_->export_bytes());
    save(engine, cause);
  } catch (const megatrain::IoError& error) {
    clock_.note_failure();
    if (cause == RunCheckpoints::Cause::request) save_failure_ = error.what();
    warn(text("step ", run_->provenance.step, " was not saved: ", error.what()));
  }
}

void RunSaver::save_unless_saved(Engine& engine) {
  if (saved_step_ != run_->provenance.step)
    wait_for_room_([&] { save(engine, RunCheckpoints::Cause::request); });
}

void RunSaver::stop(Engine& engine) {
  save_unless_saved(engine);
  print(field("stopped", text("after step ", run_->provenance.step, " of ", run_->steps, "; go on with",
                              resume_line())));
}

void RunSaver::finish(Engine& engine) {
  for (const Export& each : run_->exports)
    wait_for_room_([&] { export_from(engine, each, run_->folder.path() / each.name(), run_->provenance); });
  wait_for_room_([&] { run_->folder.write_record(run_->record(true)); });
  release_tokens(run_->folder.path());
  remove_superseded(*run_);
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

std::string RunSaver::rescue(Engine& engine) {
  const Index step = run_->provenance.step;
  std::string unsaved;
  try {
    save_unless_saved(engine);
    const std::filesystem::path& checkpoint = run_->checkpoints->newest();
    return text("Step ", step, " is saved in ", checkpoint.string(),
                step == run_->steps && !run_->exports.empty()
                    ? "; export it with" + export_line(checkpoint, run_->export_type())
                    : "; go on with" + resume_line());
  } catch (const std::exception& error) {
    unsaved = text("No checkpoint of step ", step, " could be saved: ", error.what(), ".\n");
  }
  try {  // The weights alone are several times smaller.
    const Export weights = run_->exports.empty()
                               ? Export(run_->job.model, run_->export_choices(run_->job.model.has_adapters()))
                               : run_->exports.front();
    const std::filesystem::path folder =
        unused_name(run_->folder.path() / text(weights.name(), "-step-", step));
    export_from(engine, weights, folder, run_->provenance);
    return unsaved + "Its weights are in " + folder.string();
  } catch (const std::exception& error) {
    return unsaved + "Nor could its weights: " + error.what();
  }
}

std::string RunSaver::resume_line() {
  Options& options = run_->job.options;
  if (run_->folder.path() != options.out || !std::filesystem::exists(run_->folder.options())) {
    options.out = run_->folder.path();  // The folder has moved, and its old name may be another run's.
    replace_file(run_->folder.options(), to_toml(options));
  }
  std::vector<std::string> arguments{"train", "--config", run_->folder.options(), "--resume"};
  // The changes count as accepted once a checkpoint has them.
  if (options.allow_changes && saved_step_ == run_->checkpoint_step)
    arguments.emplace_back("--allow-changes");
  return command_line(arguments);
}

void merge_finished_adapter(const CheckedRun& run) {
  Options options = run.job.options;
  options.verb = Verb::export_checkpoint;
  options.adapter = run.folder.adapter();
  options.resumed = nullptr;
  options.yarn.reset();  // The adapter brings its positions, as it does the three settings below.
  options.lora.reset();
  options.freeze.clear();
  options.unfreeze.clear();
  const ModelSource model(options);
  const Export merged(model, run.export_choices(false));
  refuse_replacing_base(model, run.folder.model());
  const ExportLock lock(run.folder.model());
  refuse_foreign_model(run.folder.model(), merged.files());
  print(merged.write(run.folder.model(), run.provenance));
}

void remove_superseded(CheckedRun& run) {
  if (run.exports.empty()) return;
  run.checkpoints->remove_timed();
  run.earlier.remove_other_than(run.provenance.run);
}

}  // namespace command
