// The weights that a run exports on its way: every so many steps, and the best so far.
#pragma once

#include <filesystem>
#include <limits>
#include <optional>
#include <string>

#include "engine/engine.hpp"
#include "job/exports.hpp"
#include "run/run_folder.hpp"

namespace command {

/// Writes an engine's weights, and tells the user.
void export_from(Engine& engine, const Export& result, const std::filesystem::path& folder);

/// One that cannot be written gets a warning, since ending the run would lose more.
class Snapshots {
 public:
  /// All three must outlive it. `format` is empty if the options ask for none.
  Snapshots(const Options& options, const RunFolder& folder, const std::optional<Export>& format)
      : options_(&options), folder_(&folder), format_(format ? &*format : nullptr) {}

  [[nodiscard]] bool is_due(Index step) const {
    return options_->export_every && step % *options_->export_every == 0;
  }
  void write(Engine& engine, Index step) const { try_export(engine, folder_->export_of(step)); }

  [[nodiscard]] bool is_best(double loss) const { return options_->keep_best && loss < best_loss_; }
  void write_best(Engine& engine, Index step, double loss);
  /// Takes an evaluation from before a resume, or the starting model's as step 0.
  void remember(Index step, double loss);
  /// A line for the user, or nothing.
  [[nodiscard]] std::string describe_best() const;

 private:
  bool try_export(Engine& engine, const std::filesystem::path& folder) const;

  const Options* options_;
  const RunFolder* folder_;
  const Export* format_;
  double best_loss_ = std::numeric_limits<double>::infinity();
  double starting_loss_ = best_loss_;
  Index best_step_ = 0;
};

}  // namespace command
