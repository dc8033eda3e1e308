#include "cli/folder/run_folder.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <iomanip>
#include <set>
#include <system_error>

#include "cli/folder/export_lock.hpp"
#include "cli/folder/ownership.hpp"
#include "cli/reports/records.hpp"
#include "training/data/objectives.hpp"
#include "training/model/newest_weights.hpp"
#include "training/saving/exports.hpp"
#include "training/support/suggested_commands.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;
using megatrain::IoError;

bool exports_model(const Options& options) { return options.export_type != "none" && !options.no_merge; }

fs::path default_stem(const Options& options) {
  const fs::path model =
      fs::absolute(options.model.empty() ? options.preset : options.model).lexically_normal();
  return "runs" / (model.has_filename() ? model : model.parent_path()).filename();
}

}  // namespace

RunFolder::RunFolder(const Options& options) : path_(options.out) {
  if (options.out.empty()) {
    stem_ = default_stem(options);
    require_writable(stem_.parent_path(), "--out");
    path_ = unused_name(stem_);
  } else {
    require_writable(path_, "--out");
    refuse_foreign_records(path_, chosen_objective(options).keeps_reference);
    refuse_foreign_checkpoints(checkpoints(), options.resume);
    if (exports_model(options) && !has_export(model())) refuse_foreign_model(model(), {});
    if (!holds_run() && !fs::exists(path_ / LockedFolder::lock_name)) return;
    locked_ = std::make_unique<LockedFolder>(path_);
    check_earlier_run(options);
    remove_leftovers();
  }
}

/// A killed export leaves a folder whose name is that of its destination, a dot and more.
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

fs::path RunFolder::export_of(Index step) const {
  return exports() / text("step-", std::setfill('0'), std::setw(8), step);
}

bool RunFolder::holds_run() const {
  return (fs::is_regular_file(metrics()) && !fs::is_empty(metrics())) || has_checkpoints(checkpoints()) ||
         std::ranges::any_of(export_folders(path()), has_export);
}

void RunFolder::refuse_earlier_run(const std::string& difference) const {
  throw IoError(text(path().string(), " holds an earlier run",
                     difference.empty() ? "" : " (" + difference + ')', "; choose another --out, or add ",
                     has_checkpoints(checkpoints()) ? "--resume to go on with it or " : "",
                     "--overwrite to replace it"));
}

void RunFolder::check_earlier_run(const Options& options) const {
  if (!holds_run()) return;
  if (!options.overwrite && !options.resume) refuse_earlier_run("");
  for (const auto* files : {&options.data, &options.eval_data}) {
    for (const std::string& file : *files) {
      std::error_code missing;
      if (!fs::equivalent(file, metrics(), missing)) continue;
      throw IoError("the run would overwrite its own data, " + file + "; choose another --out");
    }
  }
  if (options.resume) return;
  for (const fs::path& folder : {model(), adapter()}) {
    std::error_code missing;
    const bool is_replaced = folder == model() ? exports_model(options) : options.export_type != "none";
    if (options.export_type == "none" && has_export(folder)) {
      warn(folder.string() + " stays the earlier run's, since this run exports none");
    } else if (is_replaced && !options.lora &&
               fs::equivalent(options.adapter.empty() ? options.model : options.adapter, folder, missing)) {
      warn("the export will replace " + folder.string() +
           ", which this run starts from; another --out keeps it");
    }
  }
}

void RunFolder::create() {
  if (locked_) return;
  // Creating a folder claims its name, so runs that start together get one each.
  while (!fs::create_directories(path_) && !stem_.empty()) path_ = unused_name(stem_);
  locked_ = std::make_unique<LockedFolder>(path_);
  if (holds_run()) throw IoError("another run has written to " + path_.string() + " while this one started");
}

void RunFolder::write_record(const RunRecord& record) const {
  replace_file(path() / RunRecord::file_name, record.to_json());
}

fs::path nearest_existing(const fs::path& path) {
  fs::path existing = fs::absolute(path);
  for (std::error_code ignored; !fs::exists(existing, ignored);) existing = existing.parent_path();
  return existing;
}

void require_writable(const fs::path& folder, const std::string& option) {
  const fs::path existing = nearest_existing(folder);
  const bool is_folder = fs::is_directory(existing);
  if (is_folder && ::access(existing.c_str(), W_OK | X_OK) == 0) return;
  const std::string cause = is_folder ? std::generic_category().message(errno) : "it is not a folder";
  throw IoError(text("cannot write in ", existing.string(), ": ", cause, "; choose another ", option));
}

}  // namespace command
