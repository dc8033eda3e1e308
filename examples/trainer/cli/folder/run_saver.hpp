// Keeps a run's work: it saves checkpoints, writes the final exports, and rescues what it can after a
// failure.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "cli/folder/disk_room.hpp"
#include "cli/folder/metrics_file.hpp"
#include "cli/folder/save_clock.hpp"
#include "cli/verbs/checked_run.hpp"

namespace command {

/// Each member works on the weights that `CheckedRun::provenance` describes.
class RunSaver {
 public:
  /// Both must outlive it.
  RunSaver(CheckedRun& run, MetricsFile& metrics)
      : run_(&run), metrics_(&metrics), clock_(run.job.options.save_minutes, run.checkpoints->bytes()) {}

  /// Training begins now, from the checkpoint of `saved_step` if there is one.
  void start(std::optional<Index> saved_step);
  [[nodiscard]] bool has_checkpoint() const { return saved_step_.has_value(); }
  /// A line for the user.
  [[nodiscard]] std::string describe_clock() const;

  /// Why a checkpoint should follow this step, if one should. A run that ends early is saved by `stop`.
  [[nodiscard]] std::optional<RunCheckpoints::Cause> cause_to_save() const;
  /// A failure gets a warning, since ending the run would lose the very work that was to be saved.
  void try_to_save(Engine& engine, RunCheckpoints::Cause cause);

  /// Saves a run that ends before its last step, and tells the user how to go on.
  void stop(Engine& engine);
  /// Writes the final exports, and marks the run as finished.
  void finish(Engine& engine);
  /// Throws if the last checkpoint that was asked for, or some of the metrics, could not be written.
  void check_all_written();

  /// Keeps the finished steps after a failure, as well as the disk allows. Returns what to tell the user.
  std::string rescue(Engine& engine);

  /// The command line that resumes the run, behind a line break.
  std::string resume_line();

 private:
  void save(Engine& engine, RunCheckpoints::Cause cause);
  void save_unless_saved(Engine& engine);

  CheckedRun* run_;
  MetricsFile* metrics_;
  SaveClock clock_;
  WaitForRoom wait_for_room_;
  std::optional<Index> saved_step_;
  std::string save_failure_;
};

/// A finished run that lacks only its merged model gets it from its adapter, and needs no engine.
void merge_finished_adapter(const CheckedRun& run);

/// Once a run's exports are complete, its timed checkpoint and an earlier run's model are of no more use.
void remove_superseded(CheckedRun& run);

}  // namespace command
