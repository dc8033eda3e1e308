#include "run/snapshots.hpp"

#include "reports/text.hpp"
#include "run/export_lock.hpp"
#include "run/ownership.hpp"

namespace command {

void export_from(Engine& engine, const Export& result, const std::filesystem::path& folder) {
  const ExportLock lock(folder);
  refuse_foreign_model(folder, result.files());  // It may have come while the run lasted.
  engine.read([&](const megatrain::ParameterStore& store) { print(result.write(folder, &store)); });
}

bool Snapshots::try_export(Engine& engine, const std::filesystem::path& folder) const {
  try {
    export_from(engine, *format_, folder);
    return true;
  } catch (const megatrain::IoError& error) {
    warn(text(folder.string(), " was not written: ", error.what()));
    return false;
  }
}

void Snapshots::write_best(Engine& engine, Index step, double loss) {
  if (try_export(engine, folder_->best())) best_loss_ = loss, best_step_ = step;
}

/// A run that had no --keep-best before has only the weights that are still to come.
void Snapshots::remember(Index step, double loss) {
  if (step == 0) {
    starting_loss_ = loss;
  } else if (is_best(loss) && has_export(folder_->best())) {
    best_loss_ = loss, best_step_ = step;
  }
}

std::string Snapshots::describe_best() const {
  if (best_step_ == 0) return "";
  const std::string remark =
      starting_loss_ < best_loss_ ? "; the starting model was better, at " + fixed(starting_loss_, 4) : "";
  return field("best", text(folder_->best().string(), ", of step ", best_step_, " with eval loss ",
                            fixed(best_loss_, 4), remark));
}

}  // namespace command
