// Training for a caller who has a loop of their own, and brings the samples, the learning rate and perhaps
// the loss of each step. A `TrainingRun` takes all three from its options instead.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "training/data/packed_samples.hpp"
#include "training/events/stop_request.hpp"
#include "training/generation/generate.hpp"
#include "training/run/step_record.hpp"
#include "training/saving/exports.hpp"
#include "training/support/field_hash.hpp"
#include "training/workload/workload.hpp"

namespace command {

/// What tokenizing has learnt of some samples.
struct SampleNotes {
  std::map<Index, std::string> markers{};  ///< The tokenizer's added tokens that they hold, by id.
  megatrain::ChatSettings chat{};
  bool is_byte_level = false;  ///< Whether they are texts whose bytes are their tokens.
};

/// How a caller wants some prompts answered. What is empty comes from the model's generation_config.json.
struct AnswerRequest {
  SamplingOptions sampling{};
  Index samples = 1;
  /// Without a seed of its own, a call takes the trainer's, and draws other noise than the calls before it.
  std::optional<Index> seed{};
};

/// Owns a model's engine. Making one only opens the model, and checks that it fits. The first samples decide
/// which rows of a frozen token table are trained (untrained_markers.hpp), and whether the model has its
/// tower. So the memory is allocated when those come.
///
///     SampleTrainer trainer(options, listener, stop);
///     for (const auto& samples : batches) trainer.step(samples, notes, 1e-4, {});
///     trainer.export_to(trainer.prepare_export(ExportKind::model), "tuned");
///
/// Among several ranks, only rank 0 has this object.
class SampleTrainer {
 public:
  /// `listener` and `stop` must outlive the trainer. Of the `options`, those of the data's files, the
  /// schedule, the objective, the output and the checkpoints have no effect.
  SampleTrainer(const Options& options, Listener& listener, StopRequest& stop);

  [[nodiscard]] const Workload& workload() const { return workload_; }
  /// Returns --lr, or the peak learning rate that a run would choose.
  [[nodiscard]] double usual_learning_rate() const { return usual_learning_rate_; }
  [[nodiscard]] Index steps_taken() const { return provenance_.step; }

  /// Takes one step on samples that fit the batch together. Without an `objective`, the loss is the mean
  /// cross-entropy of their targets. An objective is called once. If it throws, so does this, and no weight
  /// has changed.
  StepRecord step(const std::vector<TokenSample>& samples, const SampleNotes& notes, double learning_rate,
                  const SampleObjective& objective);

  /// Returns the log-probability of each target, sample after sample. There may be any number of samples. If
  /// a stop is requested between two batches, it returns nothing.
  std::optional<std::vector<float>> log_probabilities(const std::vector<TokenSample>& samples,
                                                      const SampleNotes& notes);

  /// Answers the prompts with the weights as they are now. If a stop is requested, the result is not whole.
  /// `images` has an entry for each prompt, with the views of its pictures.
  Generated generate(const Prompts& prompts, const AnswerRequest& request, PromptImages images);

  /// Returns an export with the chat template and the stop tokens of the steps so far.
  [[nodiscard]] Export prepare_export(ExportKind kind) const;
  void export_to(const Export& format, const std::filesystem::path& folder);

 private:
  Engine& engine_for(const SampleNotes& notes, bool has_images = false);
  void require_trained_markers(const SampleNotes& notes);
  [[nodiscard]] PackedSamples pack(const std::vector<TokenSample>& samples) const;
  void count_step(const megatrain::Batch& batch, double learning_rate, const SampleNotes& notes);

  Listener* listener_;
  StopRequest* stop_;
  Workload workload_;
  std::shared_ptr<const ModelSource> opened_model_;  // It is the model before any samples have adapted it.
  DType export_type_;
  double usual_learning_rate_;
  bool expects_images_;  // --max-pixels says that images will come, although the first samples may have none.
  std::unique_ptr<Engine> engine_;  // It comes after `workload_`, whose device must outlive it.

  Index answered_prompts_ = 0;  // It numbers the next prompt that has no seed of its own.
  bool has_generated_ = false;

  SampleNotes learnt_;  // The markers that have been checked, and the chat settings of all steps.
  FieldHash history_;   // It covers the setup and all steps, and so stands for the run in the provenance.
  Provenance provenance_;
  bool is_within_step_ =
      false;  // A failure leaves it set, since it may have updated some tiles and not others.
};

}  // namespace command
