#include "training/run/resolve.hpp"

#include <algorithm>
#include <utility>

#include "training/data/objectives.hpp"
#include "training/model/model_identity.hpp"
#include "training/run/batch_defaults.hpp"
#include "training/run/run_identity.hpp"
#include "training/workload/fit.hpp"

namespace command {
namespace {

ExportsSpec resolve_exports(const ExportOptions& typed, const FittedRun& run, bool reaches_end) {
  const Workload& workload = run.workload;
  const bool is_enabled = typed.type != ExportType::none;
  const DType type = typed.type && is_enabled ? weights_type(*typed.type) : workload.precision.dtype;
  ExportsSpec exports{.is_enabled = is_enabled,
                      .merges = !typed.no_merge,
                      .choices = {.type = type,
                                  .byte_level = run.data.is_byte_level(),
                                  .threads = workload.hardware.threads()},
                      .snapshot_every = typed.every.value_or(0),
                      .keeps_best = typed.keep_best};
  if (is_enabled && reaches_end) {
    if (workload.model->has_adapters())
      exports.at_end.push_back(export_of(workload, exports.choices, ExportKind::adapter));
    if (exports.merges) exports.at_end.push_back(export_of(workload, exports.choices, ExportKind::model));
  }
  if (typed.every || typed.keep_best)
    exports.snapshot = export_of(workload, exports.choices, trained_kind(*workload.model));
  return exports;
}

/// This takes the config and the tokenizer from the model's folder now, since that may go while the run
/// lasts.
CheckpointSpec resolve_checkpoints(const CheckpointOptions& typed, const FittedRun& run,
                                   const ExportsSpec& exports, Listener& listener) {
  const Workload& workload = run.workload;
  CheckpointSpec checkpoints{.every = typed.save_every.value_or(0),
                             .at_last_step = typed.save_every || typed.stop_after,
                             .minutes = typed.save_minutes,
                             .keep = typed.keep,
                             .bytes = checkpoint_bytes(workload)};
  try {
    // Preparing an export goes through all tensors, so the run's own serves if it has the same files.
    const DType type = workload.precision.dtype;
    const auto same = std::ranges::find_if(exports.at_end, [&](const Export& prepared) {
      return prepared.form().kind == ExportKind::model && prepared.form().type == type;
    });
    const ExportChoices choices{.type = type, .byte_level = run.data.is_byte_level()};
    checkpoints.files =
        same != exports.at_end.end() ? same->files() : Export(workload.model, choices).files();
    checkpoints.files[ModelOrigin::file_name] = workload.model->origin().to_json();
  } catch (const megatrain::Error& error) {
    // A run that exports its model was refused for this already. Any other run can still be resumed.
    listener.on_warning(text("this run's checkpoints cannot be exported: ", error.what()));
  }
  for (const auto& [name, content] : checkpoints.files) checkpoints.bytes += std::ssize(content);
  return checkpoints;
}

/// Returns the typed options with the values that `spec` has in the place of their defaults.
Options options_to_record(const Options& typed, const RunSpec& spec) {
  Options recorded = with_batch(typed, spec.workload.batch);
  recorded.model = spec.workload.model->request().source;
  if (spec.workload.answers) recorded.sampling = spec.workload.answers->sampling;
  if (spec.workload.trains)
    recorded.schedule = with_schedule(typed.schedule, choose_length(typed), spec.schedule);
  if (spec.workload.has_teacher())
    recorded.objective.distill.beta = typed.objective.distill.beta_or_default();
  if (!typed.exports.type)
    recorded.exports.type = spec.exports.choices.type == DType::fp32 ? ExportType::fp32 : ExportType::bf16;
  return recorded;
}

Provenance provenance_at_start(const RunSpec& spec, const Datasets& data, Listener& listener) {
  Provenance provenance = starting_provenance(*spec.workload.model, listener);
  provenance.run = hash_identity(spec.identity);
  provenance.setup = provenance.run;
  provenance.dtype = spec.workload.precision.dtype;
  if (data.training) provenance.data = text(std::hex, data.training->fingerprint());
  return provenance;
}

}  // namespace

ResolvedRun resolve(const Options& options, const Workload& opened, RunListener& listener) {
  // 1. If the data cannot change the batch, a run that does not fit is refused before any data is tokenized.
  //    The data does decide how many sequences a batch of other records than plain samples fills.
  const bool counts_rows = traits_of(opened.objective).records == RecordKind::samples;
  if (options.batch.seq_len && options.batch.batch_size && counts_rows) require_fit(opened);

  // 2. Open the data. It settles the batch, the trained token rows and the number of steps.
  FittedRun fitted = fit_to_data(options, opened, listener);
  const Workload& workload = fitted.workload;
  const Datasets& data = fitted.data;
  listener.on_data_opened(workload, data);
  const megatrain::Forecast forecast = require_fit(workload);
  RunSpec spec{.workload = workload,
               .disk_bytes = forecast.disk_bytes,
               .step_seconds = forecast.step_seconds,
               .steps = fitted.steps,
               .last_step = std::min(fitted.steps, options.checkpoints.stop_after.value_or(fitted.steps)),
               .evaluation = {.every = options.data.eval_every.value_or(0)},
               .resume = {.is_asked = options.checkpoints.resume,
                          .allows_changes = options.checkpoints.allow_changes,
                          .keeps_plan = options.machine.deterministic}};

  // 3. Choose the learning rates, which depend on the number of steps.
  if (workload.trains) {
    if (!data.training) throw UsageError("name the data with --data FILE");
    spec.schedule = choose_schedule(options.schedule, workload, spec.steps, listener);
    listener.on_schedule_chosen(spec.schedule, workload, *data.training);
  }

  // 4. Prepare the exports, so that a model which cannot be written is refused before it is trained.
  spec.exports = resolve_exports(options.exports, fitted, spec.last_step == spec.steps);

  // 5. Identify the run. This comes last, since it reads all weights and all data.
  spec.recorded_options = options_to_record(options, spec);
  spec.identity = identify_run(spec.recorded_options, workload, data, spec.steps, listener);
  spec.starting_provenance = provenance_at_start(spec, data, listener);
  if (data.held_out) spec.evaluation.fingerprint = identify_evaluation(*data.held_out, workload, listener);
  spec.checkpoints = resolve_checkpoints(options.checkpoints, fitted, spec.exports, listener);
  return {.spec = std::move(spec), .data = std::move(fitted.data)};
}

Export export_of(const Workload& workload, ExportChoices choices, ExportKind kind) {
  choices.kind = kind;
  return {workload.model, choices};
}

ExportKind trained_kind(const ModelSource& model) {
  return model.has_adapters() ? ExportKind::adapter : ExportKind::model;
}

}  // namespace command
