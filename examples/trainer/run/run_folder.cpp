#include "run/run_folder.hpp"

#include <unistd.h>
#include <iomanip>

#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

#include "job/exports.hpp"
#include "options/objectives.hpp"
#include "reports/command_lines.hpp"
#include "reports/records.hpp"
#include "reports/text.hpp"
#include "run/export_lock.hpp"
#include "run/ownership.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;
using megatrain::IoError;

constexpr const char* lock_name = ".lock";
constexpr const char* record_name = "run.json";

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
    if (!holds_run() && !fs::exists(path_ / lock_name)) return;
    lock();
    check_earlier_run(options);
    for (const fs::path& folder : {model(), adapter(), best()}) {
      const ExportLock no_other_export(folder);
      Export::remove_leftovers(folder);
    }
  }
}

fs::path RunFolder::export_of(Index step) const {
  return exports() / text("step-", std::setfill('0'), std::setw(8), step);
}

bool RunFolder::has_model() const { return has_export(model()) || has_export(adapter()); }

bool RunFolder::holds_run() const {
  return (fs::is_regular_file(metrics()) && !fs::is_empty(metrics())) || has_model() ||
         has_checkpoints(checkpoints());
}

void RunFolder::refuse_earlier_run(const std::string& difference) const {
  throw IoError(text(path_.string(), " holds an earlier run",
                     difference.empty() ? "" : " (" + difference + ')', "; choose another --out, or add ",
                     has_checkpoints(checkpoints()) ? "--resume to go on with it or " : "",
                     "--overwrite to replace it"));
}

void RunFolder::lock() {
  const fs::path file = path_ / lock_name;
  const FileLock::State state = lock_.emplace(file).state();
  if (state == FileLock::State::busy)
    throw IoError(path_.string() + " is in use by another run; wait for it to end, or choose another --out");
  if (state == FileLock::State::unsupported)
    warn("the file system cannot lock " + file.string() + ", so start no other run there");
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
  if (!exports_model(options) && !options.resume && has_export(model()))
    warn(model().string() + " stays the earlier run's model, since this run exports none");
  const bool exports_adapter = options.export_type != "none" && (options.lora || !options.adapter.empty());
  if (!exports_adapter && !options.resume && has_export(adapter()))
    warn(adapter().string() + " stays the earlier run's adapter, since this run exports none");
  for (const fs::path& folder : {best(), exports()}) {
    if (!options.resume && fs::exists(folder))
      warn(folder.string() + " has the earlier run's weights, which stay unless this run replaces them");
  }
  const auto warn_if_replaced = [](const std::string& start, const fs::path& folder) {
    if (std::error_code missing; fs::equivalent(start, folder, missing))
      warn("the export will replace " + folder.string() +
           ", which this run starts from; another --out keeps it");
  };
  if (exports_model(options)) warn_if_replaced(options.model, model());
  if (options.keep_best) warn_if_replaced(options.adapter.empty() ? options.model : options.adapter, best());
  if (exports_adapter) warn_if_replaced(options.adapter, adapter());
}

void RunFolder::create() {
  // Creating a folder claims its name, so runs that start together get one each.
  while (!fs::create_directories(path_) && !stem_.empty()) path_ = unused_name(stem_);
  if (lock_) return;
  lock();
  if (holds_run()) throw IoError("another run has written to " + path_.string() + " while this one started");
}

std::optional<RunRecord> read_run_record(const fs::path& run) {
  std::error_code missing;
  if (fs::file_size(run / record_name, missing) > 64 * megatrain::MiB) return std::nullopt;
  try {
    const auto root = nlohmann::json::parse(std::ifstream(run / record_name));
    return RunRecord{root.at("identity"), root.at("finished"), root.at("exported")};
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

void RunFolder::write_record(const RunRecord& record) const {
  const nlohmann::json root{
      {"identity", record.identity}, {"finished", record.finished}, {"exported", record.exported}};
  OutputFile file(path_ / text(record_name, ".partial"));
  file.write(root.dump(1) + '\n');
  file.rename(path_ / record_name);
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
