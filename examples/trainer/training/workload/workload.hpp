// A workload is all that decides what one step computes and costs: the model, the batch, the optimizer and
// the hardware. Training, evaluating and planning each resolve the options into one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>

#include "training/engine/engine_options.hpp"
#include "training/model/model_source.hpp"
#include "training/options/options.hpp"
#include "training/workload/hardware.hpp"

namespace command {

struct BatchSpec {
  Index seq_len = 0;
  Index batch_size = 0;             ///< Counts sequences, or the objective's records.
  bool keeps_tail = false;          ///< Whether the tokens after a text's last whole sequence are used.
  Index sequences = 0;              ///< The most sequences that a step can have. A pair fills up to two.
  megatrain::BatchMakeup makeup{};  ///< What the batches are like on average, for predicting their time.
};

/// How the engine is to arrange a step. None of this changes the mathematics.
struct PlacementSpec {
  megatrain::PlanChoices choices{};
  bool overlaps_updates = true;
  bool records_timeline = false;
};

/// How the model answers its prompts, under an objective that learns from those answers.
struct AnswerSpec {
  Index per_prompt = 1;
  SamplingOptions sampling{};  ///< It always has a length and a temperature.
  /// The loss divides the logits by this, so that its log-probabilities are those of the sampling.
  float loss_temperature = 1;
  /// Whether the engine keeps the trained weights of the starting model, as the reference of a KL term.
  bool keeps_starting_weights = false;
};

/// A value that is cheap to copy, and that nothing writes to once it is made. To ask what another batch or
/// another optimizer would cost, make a copy that has it.
struct Workload {
  std::shared_ptr<const ModelSource> model;
  Hardware hardware;
  BatchSpec batch{};
  bool trains = false;  ///< Whether any weight is updated. If not, the engine has no optimizer state.
  ObjectiveOptions objective{};
  OptimizerOptions optimizer{};
  PrecisionOptions precision{};
  std::uint64_t seed = 0;
  PlacementSpec placement{};
  std::optional<AnswerSpec> answers{};
  /// A second model that is never updated, or null: the teacher, or a copy of the model as the run began.
  std::shared_ptr<const ModelSource> frozen_model{};
  /// If the engine is to generate, this has it planned for that too.
  std::optional<megatrain::GenerationOptions> generation{};
  /// The most that a batch has of images, if any data or prompts have some. `with_images` sets this.
  std::optional<megatrain::ImageLimits> images{};

  [[nodiscard]] bool has_teacher() const { return objective.distill.has_teacher(); }
  [[nodiscard]] bool only_generates() const { return !trains && generation; }
  /// Returns the number of token ids that a batch may have. A teacher's table may be the shorter one.
  [[nodiscard]] Index vocabulary() const {
    return std::min(model->shape().vocabulary, (frozen_model ? frozen_model : model)->shape().vocabulary);
  }

  /// Returns the stored run that this workload goes on with, or null.
  [[nodiscard]] const StoredRun* resumed() const { return model->request().resumed.get(); }
};

megatrain::PlanChoices plan_choices(const PlannerOptions& options);

/// Returns what the library's trainer and planner take for this workload.
EngineOptions engine_options(const Workload& workload);

/// Returns the size of a checkpoint without its tokenizer files. It errs a little on the high side.
Index checkpoint_bytes(const Workload& workload);

}  // namespace command
