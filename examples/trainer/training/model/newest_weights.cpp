#include "training/model/newest_weights.hpp"

#include <algorithm>
#include <fstream>
#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "megatrain/io/models/export_ownership.hpp"
#include "training/support/suggested_commands.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

struct RunExport {
  fs::path folder;
  Index step = 0;
  bool is_adapter = false;
  bool has_provenance = true;
};

/// Returns the exports in the folder that this very run has written. The exports of version 0.1 have no
/// provenance, but its run.json says whether model/ and adapter/ are those of the last step.
std::vector<RunExport> exports_of(const fs::path& run, const RunRecord& record) {
  const std::optional<Provenance> own = provenance_in(record.identity);
  const bool is_old_and_exported = !own && record.finished && record.exported != "none";
  std::vector<RunExport> found;
  for (const fs::path& folder : export_folders(run)) {
    const std::optional<Provenance> claimed = claimed_provenance(folder);
    const bool is_final = folder.filename() == "adapter" || folder.filename() == "model";
    if (own && claimed && claimed->run == own->run) {
      found.push_back({.folder = folder, .step = claimed->step, .is_adapter = claimed->is_adapter()});
    } else if (is_old_and_exported && is_final && megatrain::holds_export(folder)) {
      found.push_back({.folder = folder,
                       .step = integer_note(record.identity, "--steps").value_or(0),
                       .is_adapter = folder.filename() == "adapter",
                       .has_provenance = false});
    }
  }
  return found;
}

/// Returns nothing if a checkpoint has newer or better weights than every export.
std::optional<RunExport> newest_export(const fs::path& run, const RunRecord& record,
                                       const ExportOptions& wanted, ModelUse use) {
  // A checkpoint has more bits than an export of the same step, so it wins a tie. But a new run cannot start
  // from a checkpoint.
  const std::vector<Index> checkpoint_steps = megatrain::CheckpointFolder(run / "checkpoints").steps();
  const Index newest_checkpoint = checkpoint_steps.empty() ? -1 : checkpoint_steps.back();
  const Index least_step = use == ModelUse::training ? newest_checkpoint : newest_checkpoint + 1;

  // An adapter has more bits than its merge, but it needs its base. So it wins a tie only where that matters.
  const bool prefers_adapter = use == ModelUse::exporting && (wanted.no_merge || wanted.type);
  std::vector<RunExport> exports = exports_of(run, record);
  std::ranges::stable_sort(exports, std::greater{}, [&](const RunExport& each) {
    return std::pair(each.step, each.is_adapter == prefers_adapter);
  });

  for (const RunExport& each : exports) {
    if (each.step < least_step) break;
    if (!each.has_provenance || verified_provenance(each.folder)) return each;
    if (each.step > newest_checkpoint) {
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

std::optional<ModelOptions> newest_weights_of_run(const Options& options, ModelUse use) {
  const ModelOptions& typed = options.model;
  const fs::path run = typed.checkpoint.empty() ? typed.name : typed.checkpoint;
  if (run.empty()) return std::nullopt;
  const std::optional<RunRecord> record = read_run_record(run);
  std::error_code missing;
  if (!record || fs::exists(run / "config.json", missing)) return std::nullopt;

  ModelOptions newest = typed;
  // A run that replaces the run that it starts from must find the same model when it resumes.
  if (use == ModelUse::training && is_same_file(run, options.output.folder)) {
    newest.name = run / "model";
    return newest;
  }

  const std::optional<RunExport> found = newest_export(run, *record, options.exports, use);
  if (!found) return std::nullopt;
  newest.checkpoint.clear();
  if (!found->is_adapter) {
    newest.name = found->folder;
    return newest;
  }
  if (options.tuning.lora || !typed.adapter.empty()) {
    throw UsageError(text("the newest weights of ", run.string(),
                          " are an adapter. This merges it, for --model:",
                          suggested_command({"export", run, "--out", unused_name(run / "merged")})));
  }
  newest.adapter = found->folder;
  newest.name = typed.base.empty() ? base_of_adapter(found->folder) : typed.base;
  return newest;
}

}  // namespace command
