#include "cli/folder/earlier_outputs.hpp"

#include <algorithm>
#include <cstdlib>
#include <system_error>

#include "cli/folder/export_lock.hpp"
#include "cli/folder/ownership.hpp"
#include "training/model/newest_weights.hpp"
#include "training/stored/provenance.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

bool is_same_folder(const std::filesystem::path& one, const std::filesystem::path& other) {
  std::error_code missing;
  return std::filesystem::equivalent(one, other, missing);
}

bool belongs_to(const std::filesystem::path& folder, const std::string& run) {
  const std::optional<Provenance> provenance = claimed_provenance(folder);
  return provenance && provenance->run == run;
}

void remove_locked(const std::filesystem::path& folder) {
  const ExportLock no_other_export(folder);
  remove_export(folder);
}

}  // namespace

void refuse_replacing_base(const ModelSource& model, const std::filesystem::path& folder) {
  const ModelOrigin& origin = model.origin();
  // Frozen weights are in no checkpoint and in no adapter. Some of an adapter's own may be frozen too.
  const bool needs_base = model.has_frozen_weights() && is_same_folder(origin.model, folder);
  const bool has_frozen_part =
      !origin.tuning.freeze.empty() || !origin.extras.replaced.empty() || origin.extras.untied;
  const bool needs_adapter = has_frozen_part && is_same_folder(origin.adapter, folder);
  if (!needs_base && !needs_adapter) return;
  throw UsageError(text("the export would replace ", folder.string(),
                        ", whose frozen weights the adapter and the checkpoints need; choose another --out"));
}

bool EarlierOutputs::is_input(const std::filesystem::path& folder) const {
  return is_same_folder(folder, options_->model) || is_same_folder(folder, model_->origin().adapter) ||
         is_same_folder(folder, options_->preparation.chat_template);
}

void EarlierOutputs::refuse_replacing_inputs(Index last_step) const {
  const auto refuse_if_input = [&](const std::filesystem::path& folder, const char* option) {
    if (!is_input(folder)) return;
    throw UsageError(text(option, " would replace ", folder.string(),
                          ", which this run starts from and needs to resume; choose another --out"));
  };
  if (options_->keep_best) refuse_if_input(folder_->best(), "--keep-best");
  if (!options_->export_every) return;
  const Index every = *options_->export_every;
  // No folder exists for most steps, and a long run has too many to look for each.
  for (const std::filesystem::path& folder : export_folders(folder_->path())) {
    const std::string name = folder.filename();
    const Index step = std::strtoll(name.substr(name.find('-') + 1).c_str(), nullptr, 10);
    if (step > 0 && step <= last_step && step % every == 0) refuse_if_input(folder, "--export-every");
  }
}

bool EarlierOutputs::has_other_than(const std::string& run) const {
  return std::ranges::any_of(export_folders(folder_->path()), [&](const std::filesystem::path& folder) {
    return has_export(folder) && !belongs_to(folder, run);
  });
}

std::vector<std::filesystem::path> EarlierOutputs::snapshots() const {
  std::vector<std::filesystem::path> folders = export_folders(folder_->path());
  std::erase_if(folders, [&](const std::filesystem::path& folder) {
    return folder == folder_->model() || folder == folder_->adapter() || is_input(folder) ||
           !has_export(folder);
  });
  return folders;
}

void EarlierOutputs::remove_snapshots_and_scores() const {
  if (holds_reference_scores(folder_->reference())) std::filesystem::remove(folder_->reference());
  for (const std::filesystem::path& folder : snapshots()) remove_locked(folder);
  std::error_code not_empty;
  if (!std::filesystem::is_symlink(folder_->exports()) && std::filesystem::is_directory(folder_->exports()))
    std::filesystem::remove(folder_->exports(), not_empty);
}

void EarlierOutputs::remove_other_than(const std::string& run) const {
  for (const std::filesystem::path& folder : {folder_->model(), folder_->adapter()}) {
    if (has_export(folder) && !belongs_to(folder, run) && !is_input(folder)) remove_locked(folder);
  }
}

}  // namespace command
