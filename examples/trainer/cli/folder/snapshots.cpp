#include "cli/folder/snapshots.hpp"

#include <cmath>

#include "cli/folder/disk_room.hpp"
#include "cli/folder/export_lock.hpp"
#include "cli/folder/ownership.hpp"
#include "training/support/suggested_commands.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

/// Moves a folder out of the way whose weights may be better than, or other than, those that come.
void set_aside(const std::filesystem::path& folder) {
  if (!std::filesystem::exists(folder) || std::filesystem::is_empty(folder)) return;
  const std::filesystem::path aside = unused_name(folder.string() + "-earlier");
  std::filesystem::rename(folder, aside);
  print(field("kept", text(aside.string(), ", which is not of this run, or was evaluated on other data")));
}

}  // namespace

void export_from(Engine& engine, const Export& result, const std::filesystem::path& folder,
                 const Provenance& provenance) {
  const ExportLock lock(folder);
  refuse_foreign_model(folder, result.files());  // It may have come while the run lasted.
  engine.read(
      [&](const megatrain::ParameterStore& store) { print(result.write(folder, provenance, &store)); });
}

void Snapshots::find_best(const std::string& run, const std::string& data) {
  if (!options_->keep_best) return;
  best_ = verified_provenance(folder_->best());
  if (best_ && (best_->run != run || !best_->evaluation || best_->evaluation->data != data)) best_.reset();
}

bool Snapshots::is_periodic(const Provenance& weights) const {
  return options_->export_every && weights.step % *options_->export_every == 0;
}

bool Snapshots::is_best(const Provenance& weights) const {
  if (!options_->keep_best || !weights.evaluation || !std::isfinite(weights.evaluation->loss)) return false;
  return !best_ || weights.evaluation->loss < best_->evaluation->loss;
}

void Snapshots::write_due(Engine& engine, const Provenance& weights) {
  write_if_best(engine, weights);
  if (!is_periodic(weights)) return;
  const std::filesystem::path folder = folder_->export_of(weights.step);
  const std::optional<Provenance> there = claimed_provenance(folder);
  try_export(engine, folder, weights, there && there->run == weights.run);
}

void Snapshots::write_missing(Engine& engine, const Provenance& weights) {
  if (has_export(folder_->export_of(weights.step))) return write_if_best(engine, weights);
  write_due(engine, weights);
}

void Snapshots::write_if_best(Engine& engine, const Provenance& weights) {
  if (is_best(weights) && try_export(engine, folder_->best(), weights, best_.has_value())) best_ = weights;
}

bool Snapshots::try_export(Engine& engine, const std::filesystem::path& folder, const Provenance& weights,
                           bool may_replace) const {
  const auto fail = [&](const std::exception& error) {
    warn(text(folder.string(), " was not written: ", error.what()));
    return false;
  };
  try {
    require_room_besides(folder, format_->bytes() - (may_replace ? bytes_in(folder) : 0), reserved_bytes_);
    if (!may_replace) set_aside(folder);
    export_from(engine, *format_, folder, weights);
    return true;
  } catch (const megatrain::IoError& error) {
    return fail(error);
  } catch (const megatrain::NumericError& error) {
    return fail(error);
  } catch (const std::filesystem::filesystem_error& error) {
    return fail(error);
  }
}

std::string Snapshots::describe_best() const {
  if (!best_) return "";
  const double loss = best_->evaluation->loss;
  const std::optional<RecordedEvaluation>& initial = best_->initial_evaluation;
  const bool was_better = initial && initial->data == best_->evaluation->data && initial->loss < loss;
  return field("best",
               text(folder_->best().string(), ", of step ", best_->step, " with eval loss ", fixed(loss, 4),
                    was_better ? "; the starting model was better, at " + fixed(initial->loss, 4) : ""));
}

}  // namespace command
