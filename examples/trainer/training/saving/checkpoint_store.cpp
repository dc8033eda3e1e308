#include "training/saving/checkpoint_store.hpp"

#include <limits>
#include <utility>

#include "cli/folder/disk_room.hpp"
#include "cli/folder/ownership.hpp"
#include "cli/reports/progress.hpp"
#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "megatrain/io/models/architecture.hpp"
#include "training/saving/exports.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

constexpr const char* timed_note = "remembered as saved by the clock";

}  // namespace

void load_checkpoint(const megatrain::Checkpoint& checkpoint, megatrain::ParameterStore& store, int threads) {
  checkpoint.load(store, threads);
}

RunCheckpoints::RunCheckpoints(Job& job, const RunFolder& folder, Notes identity, bool byte_level)
    : job_(&job), run_(&folder), identity_(std::move(identity)) {
  try {
    files_ = Export(job.model, {.type = job.options.dtype, .byte_level = byte_level}).files();
    files_[ModelOrigin::file_name] = job.model.origin().to_json();
  } catch (const megatrain::Error& error) {  // Only with --export none. The run can still be resumed.
    warn(text("this run's checkpoints cannot be exported: ", error.what()));
  }
}

megatrain::CheckpointFolder& RunCheckpoints::folder() {
  if (const std::filesystem::path now = run_->checkpoints(); now != path_) {
    // This class decides which stay, since not all of them count towards --keep.
    const megatrain::CheckpointOptions options{.keep = std::numeric_limits<Index>::max(),
                                               .threads = job_->threads()};
    folder_ = std::make_shared<megatrain::CheckpointFolder>(now, options);
    path_ = now;
  }
  return *folder_;
}

void RunCheckpoints::accept(const megatrain::Checkpoint& checkpoint) {
  if (checkpoint.path() == newest_) return;
  const megatrain::RunState& state = checkpoint.state();
  const auto config = state.files.find("config.json");
  const Notes before =
      comparable_notes(state.notes, config != state.files.end() ? config->second : "", *job_);
  const bool changed = check_changes(*job_, checkpoint.path().string(), before, identity_);
  if (job_->options.deterministic) adopt_plan(*job_, state.notes);
  newest_ = checkpoint.path();
  provenance_ = provenance_in(state.notes);
  if (provenance_ && changed) provenance_->setup = hash_identity(identity_);
}

std::optional<Index> RunCheckpoints::find() {
  std::optional<Index> step;
  folder().use_newest([&](const megatrain::Checkpoint& checkpoint) {
    accept(checkpoint);
    step = checkpoint.state().step;
  });
  return step;
}

Index RunCheckpoints::resume(std::unique_ptr<Engine>& engine) {
  std::optional<Index> step;
  folder().use_newest([&](const megatrain::Checkpoint& checkpoint) {
    if (job_->options.deterministic) engine.reset();  // A damaged one may have had another plan.
    accept(checkpoint);
    if (!engine) engine = job_->model.has_frozen_weights() ? job_->start() : job_->allocate();
    StatusLine status(Output::errors);
    status.show("loading " + checkpoint.path().string());
    engine->load(checkpoint);
    step = checkpoint.state().step;
  });
  if (!step) throw megatrain::IoError(newest_.string() + " was removed while the run started");
  return *step;
}

void RunCheckpoints::start_afresh() {
  folder().clear(files_);
  timed_steps_.emplace();
  refuse_foreign_checkpoints(path_, false);  // What the user kept in them has stayed.
  if (count() > 0)
    throw megatrain::IoError("the earlier run's checkpoints cannot be removed; choose another --out");
}

std::string RunCheckpoints::save(Engine& engine, const Provenance& weights, Cause cause) {
  StatusLine status(Output::errors);
  status.show(text("saving step ", weights.step));
  engine.finish_updates();
  const Stopwatch clock;
  megatrain::RunState state{.step = weights.step, .notes = identity_, .files = files_};
  state.notes.merge(note_plan(*job_, engine.forecast().plan));
  state.notes[provenance_note] = weights.to_json();
  if (cause == Cause::clock) state.notes[timed_note] = "yes";
  std::set<Index> timed = timed_steps();
  engine.read([&](const megatrain::ParameterStore& store) { newest_ = folder().save(store, state); });

  timed.erase(weights.step);
  if (cause == Cause::clock) timed.insert(weights.step);
  timed_steps_ = timed;
  remove_timed(weights.step);
  remove_beyond_keep();
  return field("saved", text(newest_.string(), ", ", format_bytes(bytes_in(newest_)), " in ",
                             duration(clock.seconds())));
}

std::set<Index> RunCheckpoints::timed_steps() {
  if (timed_steps_) return *timed_steps_;
  std::set<Index> timed;
  for (const std::filesystem::path& path : folder().newest_first()) {
    try {
      const megatrain::Checkpoint checkpoint(path);
      if (checkpoint.state().notes.contains(timed_note)) timed.insert(checkpoint.state().step);
    } catch (const megatrain::Error&) {
      continue;  // It then counts as one that was asked for, which stay longer.
    }
  }
  return timed_steps_.emplace(timed);
}

void RunCheckpoints::remove_timed(Index spared) {
  for (const Index step : timed_steps()) {
    if (step == spared) continue;
    folder().remove(step);
    timed_steps_->erase(step);
  }
}

void RunCheckpoints::remove_beyond_keep() {
  std::vector<Index> steps = folder().steps();
  // The clock never costs the user a checkpoint of --save-every. It does supersede those of earlier stops.
  if (const std::set<Index> timed = timed_steps(); job_->options.save_every)
    std::erase_if(steps, [&](Index step) { return timed.contains(step); });
  const Index surplus = std::ssize(steps) - job_->options.keep.value_or(1);
  for (Index i = 0; i < surplus; ++i) folder().remove(megatrain::view_of(steps)[i]);
}

Index RunCheckpoints::count() { return std::ssize(folder().steps()); }

Index RunCheckpoints::bytes() const {
  Index total = job_->checkpoint_bytes();
  for (const auto& file : files_) total += std::ssize(file.second);
  return total;
}

}  // namespace command
