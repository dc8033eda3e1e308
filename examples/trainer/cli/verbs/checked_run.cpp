#include "cli/verbs/checked_run.hpp"

#include <algorithm>
#include <string>

#include "cli/folder/disk_room.hpp"
#include "cli/folder/ownership.hpp"
#include "cli/folder/save_clock.hpp"
#include "cli/reports/records.hpp"
#include "cli/reports/reports.hpp"
#include "training/data/objectives.hpp"
#include "training/model/model_identity.hpp"
#include "training/run/defaults.hpp"
#include "training/support/text.hpp"

namespace command {

CheckedRun::CheckedRun(const Options& given)
    : job(given), folder(job.options), earlier(job.options, job.model, folder) {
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
  if (options.export_type != "none" && last_step == steps) {
    if (job.model.has_adapters()) exports.emplace_back(job.model, export_choices(true));
    if (!options.no_merge) exports.emplace_back(job.model, export_choices(false));
  }
  if (options.export_every || options.keep_best)
    snapshot.emplace(job.model, export_choices(job.model.has_adapters()));

  identity = identify(job, lessons.data.get(), steps);
  provenance = starting_provenance(job.model);
  provenance.run = provenance.setup = hash_identity(identity);
  provenance.dtype = options.dtype;
  if (lessons.data) provenance.data = text(std::hex, lessons.data->fingerprint());
  if (lessons.held_out) held_out_fingerprint = identify_evaluation(job, *lessons.held_out);
  checkpoints.emplace(job, folder, identity, byte_level());
  if (options.resume) look_back();
  if (found != Found::work_to_do) return;
  job.require_suitable_backend(steps - checkpoint_step.value_or(0));
  check_outputs();
  check_room(tier_bytes);
}

ExportChoices CheckedRun::export_choices(bool adapter) const {
  return {.type = export_type(), .adapter = adapter, .byte_level = byte_level(), .threads = job.threads()};
}

Index CheckedRun::export_bytes() const {
  Index bytes = 0;
  for (const Export& each : exports) bytes += each.bytes();
  return bytes;
}

RunRecord CheckedRun::record(bool is_finished) const {
  RunRecord result{.identity = identity,
                   .config = config_text(job.model),
                   .finished = is_finished,
                   .exported = is_finished ? job.options.export_type : ""};
  result.identity[provenance_note] = provenance.to_json();
  return result;
}

/// Finds what --resume goes on from.
void CheckedRun::look_back() {
  const Options& options = job.options;
  const std::optional<RunRecord> stored = read_run_record(folder.path());
  std::string changes;
  bool was_replaced = false;
  if (stored) {
    Notes before = comparable_notes(stored->identity, stored->config, job);
    // The run's last export may have replaced the model or the adapter that it started from.
    was_replaced = starts_from_own_export(*stored);
    if (was_replaced)
      std::erase_if(before,
                    [](const auto& note) { return note.first == "--model" || note.first == "--adapter"; });
    changes = describe_changes(before, identity);
  }
  const bool same = stored && changes.empty();
  if (same && (stored->finished || was_replaced)) found = look_at_end(*stored);
  // The exports say whose they are, so a finished run is known without its run.json too.
  if (!stored && !exports.empty()) found = look_at_end(record(true));
  if (found != Found::work_to_do) return;
  if (same && was_replaced) {
    throw UsageError(
        "this run's export has replaced the weights that it started from, so it cannot go on; "
        "choose another --out for a new run");
  }

  checkpoint_step = checkpoints->find();
  if (checkpoint_step > steps) {
    throw UsageError(text("the checkpoint is of step ", *checkpoint_step, ", beyond this run's ",
                          counted(steps, "step"), "; raise --steps"));
  }
  if (checkpoint_step) return;
  const bool holds_other_run =
      !same && ((stored && stored->finished) || earlier.has_other_than(provenance.run));
  if (holds_other_run && !options.overwrite) folder.refuse_earlier_run(changes);
  if (holds_other_run) {
    found = Found::other_run;
    return;
  }
  print(field("resume",
              "there is no checkpoint in " + folder.path().string() + " yet, so the run starts afresh"));
}

bool CheckedRun::starts_from_own_export(const RunRecord& record) const {
  const std::optional<Provenance> run = provenance_in(record.identity);
  const auto is_own = [&](const std::filesystem::path& input) {
    const std::optional<Provenance> weights = input.empty() ? std::nullopt : claimed_provenance(input);
    return run && weights && weights->run == run->run;
  };
  return is_own(job.model.origin().model) || is_own(job.model.origin().adapter);
}

/// For a run that has taken its last step: whether its exports are there, and are those of that step.
CheckedRun::Found CheckedRun::look_at_end(const RunRecord& record) {
  const std::optional<Provenance> run = provenance_in(record.identity);
  std::vector<std::string> missing;
  std::optional<Provenance> last = run;
  for (const Export& each : exports) {
    const std::filesystem::path place = folder.path() / each.name();
    const std::optional<Provenance> there = verified_provenance(place);
    // The exports of version 0.1 have no record, so its run.json is believed.
    const bool is_current = run ? there && there->run == run->run && there->setup == run->setup &&
                                      there->step == steps && there->kind == each.name() &&
                                      there->type == each.type()
                                : record.exported == job.options.export_type && has_whole_export(place);
    if (!is_current) missing.emplace_back(each.name());
    if (is_current && there) last = there;
  }
  const bool can_merge = run && exports.size() == 2 && missing == std::vector<std::string>{"model"};
  if (!missing.empty() && !can_merge) return Found::work_to_do;
  if (last) provenance = *last;
  return missing.empty() ? Found::finished : Found::finished_adapter;
}

void CheckedRun::check_outputs() const {
  const Options& options = job.options;
  // A run that stops early is checked for its end too, since the line that resumes it will not change.
  if (options.export_type != "none") {
    if (!options.no_merge) refuse_replacing_base(job.model, folder.model());
    if (job.model.has_adapters()) refuse_replacing_base(job.model, folder.adapter());
  }
  earlier.refuse_replacing_inputs(steps);
  for (const Export& each : exports) {
    refuse_foreign_model(folder.path() / each.name(), each.files());
    each.check(folder.path() / each.name());
  }
  if (snapshot && options.keep_best) refuse_foreign_model(folder.best(), snapshot->files());
}

void CheckedRun::check_room(Index tier_bytes) {
  if (steps == 0) return;
  const Options& options = job.options;
  const Index from = checkpoint_step.value_or(0);
  Writes writes{.checkpoint_bytes = checkpoints->bytes(),
                .existing = checkpoint_step ? checkpoints->count() : 0,
                .export_bytes = export_bytes(),
                .tier_bytes = tier_bytes};
  if (snapshot) {
    const Index every = options.export_every.value_or(last_step + 1);
    // The best weights go only when better ones are complete.
    writes.export_bytes +=
        (last_step / every - from / every + (options.keep_best ? 2 : 0)) * snapshot->bytes();
  }
  if (!checkpoint_step) {
    for (const std::filesystem::path& replaced : earlier.snapshots())
      writes.export_bytes -= bytes_in(replaced);
  }
  if (from < last_step && asks_for_checkpoints()) {
    const Index every = options.save_every.value_or(steps);
    writes.saves = (last_step - 1) / every - from / every + 1;
  }
  if (const SaveClock clock(options.save_minutes, writes.checkpoint_bytes); clock.is_on()) {
    // Any save restarts the clock, and the last step is followed by the export or by a save of its own.
    const Index unsaved_steps = std::min(last_step - from, options.save_every.value_or(last_step)) - 1;
    const double seconds =
        static_cast<double>(std::max<Index>(unsaved_steps, 0)) * job.forecast().step_seconds;
    writes.timed_saves =
        static_cast<Index>(std::min({seconds / clock.interval(), static_cast<double>(unsaved_steps), 2.0}));
  }
  if (writes.saves + writes.timed_saves > 0) require_writable(folder.checkpoints(), "--out");
  check_disk_room(options, folder.checkpoints(), writes);
}

}  // namespace command
