#include "app/folder/run_folder.hpp"

#include <algorithm>
#include <iomanip>
#include <set>
#include <system_error>
#include "app/folder/completions_file.hpp"

#include "app/folder/export_lock.hpp"
#include "app/folder/ownership.hpp"
#include "app/folder/samples_file.hpp"
#include "app/options/options_record.hpp"
#include "app/reports/terminal.hpp"
#include "training/data/objectives.hpp"
#include "training/model/model_identity.hpp"
#include "training/support/output_file.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

bool exports_anything(const ExportOptions& exports) { return exports.type != ExportType::none; }
bool exports_model(const ExportOptions& exports) { return exports_anything(exports) && !exports.no_merge; }

fs::path default_folder(const ModelOptions& source) {
  return "runs" / last_name(fs::absolute(source.name.empty() ? source.preset : source.name));
}

void refuse_as_data(const fs::path& metrics, const Words& names) {
  for (const std::string& name : names) {
    if (is_same_file(name, metrics))
      throw megatrain::IoError("the run would overwrite its own data, " + name + "; choose another --out");
  }
}

}  // namespace

RunFolder::RunFolder(const Options& options, const ModelOptions& source)
    : path_(options.output.folder), path_in_options_(path_) {
  if (path_.empty()) {
    stem_ = default_folder(source);
    require_writable(stem_.parent_path(), "--out");
    path_ = unused_name(stem_);
    return;
  }
  require_writable(path_, "--out");
  refuse_foreign_records(path_, traits_of(options.objective).keeps_reference);
  if (traits_of(options.objective).records == RecordKind::prompts) refuse_foreign_completions(path_);
  refuse_foreign_checkpoints(checkpoints(), options.checkpoints.resume);
  if (!options.data.sample_prompts.empty()) refuse_foreign_samples(samples(), options.data.sample_prompts);
  if (exports_model(options.exports) && !has_export(model())) refuse_foreign_model(model(), {});

  // A folder that some run has used is locked now, so that it stays as it is while this run looks at it.
  if (!holds_run() && !fs::exists(path_ / LockedFolder::lock_name)) return;
  locked_ = std::make_unique<LockedFolder>(path_);
  check_earlier_run(options, source);
  remove_leftovers();
}

void RunFolder::create() {
  if (locked_) return;
  // Creating a folder claims its name, so runs that start together get one each.
  while (!fs::create_directories(path_) && !stem_.empty()) path_ = unused_name(stem_);
  locked_ = std::make_unique<LockedFolder>(path_);
  if (holds_run())
    throw megatrain::IoError("another run has written to " + path_.string() + " while this one started");
}

void RunFolder::write_record(const RunSpec& spec, const Provenance& weights, bool is_finished) const {
  replace_file(path() / RunRecord::file_name, run_record(spec, weights, is_finished).to_json());
}

void RunFolder::write_options(const Options& recorded) {
  path_in_options_ = path();
  OutputFile(options()).write(to_toml(recorded, path_in_options_));
}

void RunFolder::refresh_options(const Options& recorded) {
  if (path() == path_in_options_ && fs::exists(options())) return;
  path_in_options_ = path();  // The folder's old name may be another run's by now.
  replace_file(options(), to_toml(recorded, path_in_options_));
}

void RunFolder::refuse_earlier_run(const std::string& difference) const {
  throw megatrain::IoError(text(
      path().string(), " holds an earlier run", difference.empty() ? "" : " (" + difference + ')',
      "; choose another --out, or add ",
      has_checkpoints(checkpoints()) ? "--resume to go on with it or " : "", "--overwrite to replace it"));
}

fs::path RunFolder::snapshot_of(Index step) const {
  return exports() / text("step-", std::setfill('0'), std::setw(8), step);
}

bool RunFolder::holds_run() const {
  const bool has_metrics = fs::is_regular_file(metrics()) && !fs::is_empty(metrics());
  return has_metrics || has_checkpoints(checkpoints()) ||
         std::ranges::any_of(export_folders(path()), has_export);
}

void RunFolder::check_earlier_run(const Options& options, const ModelOptions& source) const {
  if (!holds_run()) return;
  if (!options.output.overwrite && !options.checkpoints.resume) refuse_earlier_run("");
  refuse_as_data(metrics(), options.data.names);
  refuse_as_data(metrics(), options.data.eval_names);
  if (options.checkpoints.resume) return;

  // The user has asked to overwrite the run, but may not expect what that does to its two final exports.
  const std::string& trained_further = source.adapter.empty() ? source.name : source.adapter;
  for (const fs::path& folder : {model(), adapter()}) {
    const bool is_replaced =
        folder == model() ? exports_model(options.exports) : exports_anything(options.exports);
    if (!exports_anything(options.exports) && has_export(folder)) {
      warn(folder.string() + " stays the earlier run's, since this run exports none");
    } else if (is_replaced && !options.tuning.lora && is_same_file(trained_further, folder)) {
      warn("the export will replace " + folder.string() +
           ", which this run starts from; another --out keeps it");
    }
  }
}

/// A killed export leaves a folder whose name is that of its destination, with an extension.
void RunFolder::remove_leftovers() const {
  std::set<fs::path> destinations{model(), adapter(), best()};
  for (const fs::path& parent : {path(), exports()}) {
    std::error_code missing;
    for (const fs::directory_entry& entry : fs::directory_iterator(parent, missing)) {
      const std::string stem = entry.path().stem();
      const bool is_export =
          stem.starts_with("step-") || stem.starts_with("model-step-") || stem.starts_with("adapter-step-");
      if (is_export && entry.path().has_extension()) destinations.insert(parent / stem);
    }
  }
  for (const fs::path& folder : destinations) {
    const ExportLock no_other_export(folder);
    Export::remove_leftovers(folder);
  }
}

RunRecord run_record(const RunSpec& spec, const Provenance& weights, bool is_finished) {
  RunRecord record{
      .identity = spec.identity, .config = config_text(*spec.workload.model), .finished = is_finished};
  record.identity[provenance_note] = weights.to_json();
  if (is_finished) record.exported = spec.exports.is_enabled ? dtype_name(spec.exports.choices.type) : "none";
  return record;
}

}  // namespace command
