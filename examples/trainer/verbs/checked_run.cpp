#include "verbs/checked_run.hpp"

#include <algorithm>
#include <string>

#include "options/defaults.hpp"
#include "options/objectives.hpp"
#include "reports/records.hpp"
#include "reports/reports.hpp"
#include "reports/text.hpp"
#include "run/disk_room.hpp"
#include "run/ownership.hpp"

namespace command {

CheckedRun::CheckedRun(const Options& given) : job(given), folder(job.options) {
  Options& options = job.options;
  if (!options.trace.empty()) TraceFile::check_target(options.trace);
  print(describe_job(job));
  // The data settles a batch that was not typed, and how many sequences a batch of pairs fills.
  if (given.seq_len && given.batch_size && !chosen_objective(options).takes_pairs) job.require_fit();
  lessons = Lessons(job);
  print(describe_batch(job) + lessons.describe());
  const Index tier_bytes = job.require_fit();

  steps = lessons.steps;
  if (options.export_type.empty()) options.export_type = options.dtype;
  if (lessons.data && job.trains()) {
    schedule = choose_schedule(options, job.model, steps);
    print(describe_training(job, schedule, *lessons.data));
  }
  last_step = std::min(steps, options.stop_after.value_or(steps));
  identity = identify(job, lessons.data.get(), steps);
  if (options.export_type != "none" && last_step == steps) {
    if (job.model.has_adapters()) exports.push_back(prepare_export(true));
    if (!options.no_merge) exports.push_back(prepare_export(false));
  }
  if (options.export_every || options.keep_best) snapshot = prepare_export(job.model.has_adapters());
  checkpoints.emplace(job, folder.checkpoints(), identity, byte_level());
  if (options.resume) look_back();
  if (!finished) check_room(tier_bytes);
}

Export CheckedRun::prepare_export(bool adapter) const {
  return {job.model, {export_type(), adapter, byte_level(), job.threads()}};
}

/// Finds what --resume goes on from.
void CheckedRun::look_back() {
  const Options& options = job.options;
  const std::optional<RunRecord> record = read_run_record(folder.path());
  const std::string changes = record ? describe_changes(record->identity, identity) : "";
  const bool same = record && changes.empty();
  finished = same && record->finished && std::ranges::all_of(exports, [&](const Export& each) {
               return record->exported == options.export_type && has_export(folder.path() / each.name());
             });
  if (finished) return;

  checkpoint_step = checkpoints->find();
  if (checkpoint_step > steps) {
    throw UsageError(text("the checkpoint is of step ", *checkpoint_step, ", beyond this run's ",
                          counted(steps, "step"), "; raise --steps"));
  }
  if (checkpoint_step) return;
  if (!same && !options.overwrite && (folder.has_model() || (record && record->finished)))
    folder.refuse_earlier_run(changes);
  print(field("resume",
              "there is no checkpoint in " + folder.path().string() + " yet, so the run starts afresh"));
}

void CheckedRun::check_room(Index tier_bytes) const {
  Index export_bytes = 0;
  for (const Export& each : exports) {
    refuse_foreign_model(folder.path() / each.name(), each.files());
    each.check(folder.path() / each.name());
    export_bytes += each.bytes();
  }
  if (steps == 0) return;
  const Index from = checkpoint_step.value_or(0);
  if (snapshot) {
    const Index every = job.options.export_every.value_or(last_step + 1);
    export_bytes += (last_step / every - from / every + (job.options.keep_best ? 2 : 0)) * snapshot->bytes();
    if (job.options.keep_best) refuse_foreign_model(folder.best(), snapshot->files());
  }
  Writes writes{.checkpoint_bytes = checkpoints->bytes(),
                .existing = checkpoint_step ? checkpoints->count() : 0,
                .export_bytes = export_bytes,
                .tier_bytes = tier_bytes};
  if (from < last_step && asks_for_checkpoints()) {
    const Index every = job.options.save_every.value_or(steps);
    writes.saves = (last_step - 1) / every - from / every + 1;
    require_writable(folder.checkpoints(), "--out");
  }
  check_disk_room(job.options, folder.checkpoints(), writes);
}

}  // namespace command
