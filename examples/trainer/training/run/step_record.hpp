// All that is known of one training step. The command writes it as a line of metrics.jsonl.
#pragma once

#include <exception>
#include <optional>
#include <string>

#include "megatrain/models/mixture.hpp"
#include "training/data/data.hpp"
#include "training/engine/engine.hpp"
#include "training/support/stopwatch.hpp"

namespace command {

struct Workload;

struct StepRecord {
  Index step = 0;  ///< Counts from 1.
  double learning_rate = 0;
  megatrain::StepResult result{};
  Figures figures{};          ///< The objective's own numbers, such as DPO's reward margin.
  std::string completions{};  ///< The lines for completions.jsonl, if the step has drawn answers.
  std::optional<megatrain::ExpertLoad> experts{};

  double seconds = 0;  ///< The wall time, which includes building the batch, but not an evaluation.
  Usage usage{};

  // These four are what the planner predicted.
  double flops_per_token = 0;
  double predicted_seconds = 0;
  Index planned_gpu_bytes = 0;
  Index planned_host_bytes = 0;

  std::optional<Scores> evaluation{};          ///< The scores after this step, if an evaluation was due.
  std::optional<Scores> initial_evaluation{};  ///< The scores of the starting model. Only step 1 has them.
  /// The step is whole, but the rewards have failed in its evaluation. The caller throws this once it has
  /// stored the record.
  std::exception_ptr evaluation_failure{};

  [[nodiscard]] double tokens_per_second() const { return static_cast<double>(result.tokens) / seconds; }
  [[nodiscard]] double tflops() const { return tokens_per_second() * flops_per_token / 1e12; }
};

/// Returns the record of a step that is about to be taken, with what the planner predicts of it.
StepRecord begin_record(const megatrain::Forecast& forecast, Index step, double learning_rate);
/// Completes a record that has its `result`. `clock` has been running since the step began.
void measure_step(StepRecord& record, const Workload& workload, const Stopwatch& clock);

}  // namespace command
