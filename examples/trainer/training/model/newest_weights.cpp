#include "training/model/newest_weights.hpp"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <system_error>

#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "megatrain/io/models/export_ownership.hpp"
#include "training/stored/provenance.hpp"
#include "training/stored/stored_run.hpp"
#include "training/support/suggested_commands.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

struct RunExport {
  fs::path folder;
  Index step = 0;
  bool is_adapter = false;
  bool is_recorded = true;
};

/// Version 0.1 left no records, but its run.json says whether model/ and adapter/ are those of the last step.
std::vector<RunExport> exports_of(const fs::path& run, const RunRecord& record) {
  std::vector<RunExport> found;
  const std::optional<Provenance> own = provenance_in(record.identity);
  for (const fs::path& folder : export_folders(run)) {
    const std::optional<Provenance> claimed = claimed_provenance(folder);
    const bool is_adapter = folder.filename() == "adapter";
    if (own && claimed && claimed->run == own->run) {
      found.push_back({folder, claimed->step, claimed->kind == "adapter"});
    } else if (!own && record.finished && record.exported != "none" &&
               (is_adapter || folder.filename() == "model") && megatrain::holds_export(folder)) {
      found.push_back({folder, integer_note(record.identity, "--steps").value_or(0), is_adapter, false});
    }
  }
  return found;
}

/// Empty if no export is as new as the newest checkpoint.
std::optional<RunExport> newest_export(const fs::path& run, const RunRecord& record, const Options& options) {
  const std::vector<Index> saved = megatrain::CheckpointFolder(run / "checkpoints").steps();
  // Of one step, the checkpoint has the most bits, but a run cannot start from one. An adapter has more than
  // its merge, but needs its base.
  const Index least = saved.empty() ? 0 : saved.back() + (options.verb == Verb::train ? 0 : 1);
  const bool prefers_adapter =
      options.verb == Verb::export_checkpoint && (options.no_merge || !options.export_type.empty());
  std::vector<RunExport> exports = exports_of(run, record);
  std::ranges::stable_sort(exports, std::greater{}, [&](const RunExport& each) {
    return std::pair(each.step, each.is_adapter == prefers_adapter);
  });
  for (const RunExport& each : exports) {
    if (each.step < least) break;
    if (!each.is_recorded || verified_provenance(each.folder)) return each;
    if (saved.empty() || each.step > saved.back()) {
      throw megatrain::IoError(text(each.folder.string(),
                                    " has the run's newest weights, but they are not as ",
                                    "they were written; --resume exports them again, or name older ones"));
    }
  }
  return std::nullopt;
}

std::string base_of_adapter(const fs::path& adapter) {
  const auto config = nlohmann::json::parse(std::ifstream(adapter / "adapter_config.json"), nullptr, false);
  const auto base = config.find("base_model_name_or_path");
  if (base != config.end() && base->is_string()) return *base;
  throw UsageError(adapter.string() + " names no base; give it as --adapter, with the options of its model");
}

}  // namespace

std::vector<fs::path> export_folders(const fs::path& run) {
  std::vector<fs::path> snapshots;
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(run / "exports", missing)) {
    if (entry.path().filename().string().starts_with("step-") && !entry.path().has_extension())
      snapshots.push_back(entry.path());
  }
  std::ranges::sort(snapshots);
  snapshots.insert(snapshots.begin(), {run / "model", run / "adapter", run / "best"});
  return snapshots;
}

Options with_newest_weights(Options options) {
  const fs::path run = options.checkpoint.empty() ? options.model : options.checkpoint;
  std::error_code missing;
  const std::optional<RunRecord> record = run.empty() ? std::nullopt : read_run_record(run);
  if (!record || fs::exists(run / "config.json", missing)) return options;
  // A run that replaces the one that it starts from must find the same model when it resumes.
  if (options.verb == Verb::train && fs::equivalent(run, options.out, missing)) {
    options.model = run / "model";
    return options;
  }
  const std::optional<RunExport> newest = newest_export(run, *record, options);
  if (!newest) return options;
  options.checkpoint.clear();
  options.stands_for_run = true;
  options.model = newest->folder;
  if (!newest->is_adapter) return options;

  if (options.lora || !options.adapter.empty()) {
    throw UsageError(text("the newest weights of ", run.string(),
                          " are an adapter. This merges it, for --model:",
                          command_line({"export", run, "--out", unused_name(run / "merged")})));
  }
  options.adapter = newest->folder;
  options.model = options.base.empty() ? base_of_adapter(newest->folder) : options.base;
  return options;
}

}  // namespace command
