// The loop of `megatrain train`: it steps a `TrainingRun`, and keeps the run's folder and the user up to
// date.
#pragma once

#include <optional>

#include "app/folder/completions_file.hpp"
#include "app/folder/earlier_outputs.hpp"
#include "app/folder/metrics_file.hpp"
#include "app/folder/metrics_relay.hpp"
#include "app/folder/run_saver.hpp"
#include "app/folder/snapshots.hpp"
#include "app/reports/console.hpp"
#include "app/reports/trace_file.hpp"
#include "training/run/training_run.hpp"

namespace command {

/// Points to the objects through which a run reaches its folder. It owns none of them.
struct RunPlaces {
  RunFolder* folder;
  CheckpointStore* checkpoints;
  const EarlierOutputs* earlier;
};

/// Once the exports of a run's `final_weights` are complete, this removes what they make useless: the run's
/// timed checkpoint, and an earlier run's model.
void remove_superseded(const RunSpec& spec, const Provenance& final_weights, const RunPlaces& places);

class TrainingLoop {
 public:
  /// All that is passed by reference or by pointer must outlive the loop. With a `checkpoint_step`, the run
  /// resumes from the checkpoint that it has found.
  TrainingLoop(TrainingRun& run, const RunPlaces& places, std::optional<Index> checkpoint_step,
               const OutputOptions& output, Console& console, StopRequest& stop);

  /// Takes the run to its end, or saves it when it is to stop earlier, and returns the exit status. After a
  /// failure, it saves what it can before it throws. `start_up` has been running since the command began.
  int execute(const Stopwatch& start_up);

 private:
  bool begin();
  void open_folder();
  void take_steps();
  void append_to_trace();
  void save_what_is_due();
  void answer_sample_prompts_if_due();
  void print_sample();
  [[nodiscard]] int status_after_stop() const;

  TrainingRun* run_;
  RunPlaces places_;
  bool resumes_;
  const OutputOptions* output_;
  Console* console_;
  StopRequest* stop_;

  MetricsFile metrics_;
  CompletionsFile completions_;
  RunSaver saver_;
  Snapshots snapshots_;
  std::optional<MetricsRelay> relay_;  // It is empty without --report-to.
  std::optional<TraceFile> trace_;     // It is empty without --trace, and after a write to it has failed.
  double step_seconds_ = 0;            // The time of the latest step, or the predicted one before the first.
};

}  // namespace command
