// What `train` is to do, settled before anything large is allocated or anything is replaced.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/folder/earlier_outputs.hpp"
#include "cli/folder/run_folder.hpp"
#include "megatrain/optim/schedule.hpp"
#include "training/run/datasets.hpp"
#include "training/saving/checkpoint_store.hpp"
#include "training/saving/exports.hpp"
#include "training/workload/workload.hpp"

namespace command {

class CheckedRun {
 public:
  /// Describes the run to the user, and refuses all that can be refused, the quickest checks first.
  explicit CheckedRun(const Options& given);

  [[nodiscard]] bool byte_level() const { return lessons.data && lessons.data->byte_level; }
  [[nodiscard]] bool asks_for_checkpoints() const { return job.options.save_every || job.options.stop_after; }
  /// With --export none, that of the weights which are exported to rescue them.
  [[nodiscard]] std::string export_type() const {
    return job.options.export_type == "none" ? job.options.dtype : job.options.export_type;
  }
  [[nodiscard]] ExportChoices export_choices(bool adapter) const;
  /// Of the final exports together.
  [[nodiscard]] Index export_bytes() const;
  /// What run.json says of this run.
  [[nodiscard]] RunRecord record(bool is_finished) const;

  Job job;
  RunFolder folder;
  EarlierOutputs earlier;
  Lessons lessons;
  std::vector<Export> exports;     ///< The adapter first. None unless this process is to reach the run's end.
  std::optional<Export> snapshot;  ///< What --export-every and --keep-best write.
  megatrain::Schedule schedule{};
  Notes identity;
  Provenance provenance;                      ///< Of the weights that the engine has, or will start with.
  std::string held_out_fingerprint;           ///< For `RecordedEvaluation::data`.
  std::optional<RunCheckpoints> checkpoints;  ///< Never empty after the constructor.

  Index steps = 0;                       ///< Of the whole run.
  Index last_step = 0;                   ///< That this process is to take.
  std::optional<Index> checkpoint_step;  ///< Of the newest checkpoint that --resume has found.

  /// What --resume has found in the folder, besides a checkpoint.
  enum class Found : std::uint8_t {
    work_to_do,
    finished,          ///< This run, with all of its exports.
    finished_adapter,  ///< This run, whose model only has to be merged from its adapter.
    other_run          ///< A finished one that --overwrite replaces. This one has wrongly taken its values.
  };
  Found found = Found::work_to_do;

 private:
  void look_back();
  [[nodiscard]] Found look_at_end(const RunRecord& record);
  [[nodiscard]] bool starts_from_own_export(const RunRecord& record) const;
  void check_outputs() const;
  void check_room(Index tier_bytes);
};

}  // namespace command
