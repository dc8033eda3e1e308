// The prompts of --sample-prompts, which a run answers as it goes, to show what it has learnt.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "training/generation/generate.hpp"
#include "training/generation/prompt_tokenizer.hpp"
#include "training/generation/sampling.hpp"

namespace command {

/// What the model answers after some step.
struct StepSamples {
  std::string lines{};       ///< Each is what `megatrain generate` would write, with a first field `step`.
  std::string first_text{};  ///< The completion of the first prompt.
};

/// Owns the prompts, and the process that decodes their completions. Every step samples with the same noise,
/// so that its answers differ from an earlier step's only by what the model has learnt.
class SamplePrompts {
 public:
  /// Reads the prompts, and refuses those that are too long. `model` is the one that the run trains.
  /// `sampling` has what was typed, and the defaults of an objective that generates.
  SamplePrompts(const Options& options, const SamplingOptions& sampling,
                std::shared_ptr<const ModelSource> model, Listener& listener);

  [[nodiscard]] Index count() const { return std::ssize(prompts_.all); }

  /// Returns the work for which the run's engine must be planned, if its objective asks for `other` work.
  [[nodiscard]] megatrain::GenerationOptions work_with(
      const std::optional<megatrain::GenerationOptions>& other) const;

  /// Returns nothing if a stop is requested before all are answered.
  std::optional<StepSamples> answer(Engine& engine, Index step, const StopRequest& stop);

 private:
  std::shared_ptr<const ModelSource> model_;
  Listener* listener_;
  PromptTokenizer tokenizer_;
  Prompts prompts_;
  AnswerSettings settings_;
};

}  // namespace command
