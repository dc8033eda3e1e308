// What all objectives share that learn from the model's own answers: the prompts, their order, and
// generating.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "megatrain/io/data/prompt_order.hpp"
#include "training/data/data.hpp"
#include "training/data/packed_samples.hpp"
#include "training/generation/prompt_tokenizer.hpp"

namespace command {

class RewardFunctions;

/// What the training prompts and the held-out ones share, so that a run starts each Python process only once.
struct PromptTools {
  /// `reported_to` must outlive this object.
  PromptTools(std::shared_ptr<const ModelSource> source, const PreparationOptions& preparation,
              Listener& reported_to)
      : model(std::move(source)), tokenizer(*model, preparation, reported_to), listener(&reported_to) {}

  std::shared_ptr<const ModelSource> model;
  PromptTokenizer tokenizer;
  Listener* listener;
  std::shared_ptr<RewardFunctions> rewards;  ///< The first data that needs them loads them.
};

/// The prompts of --data or of --eval-data, and how the model is to answer them.
struct PromptSource {
  std::string option{};  ///< The option that has named them, for messages.
  Prompts prompts{};
  Index answers_per_prompt = 1;
  Index max_new_tokens = 0;
  megatrain::Sampling sampling{};  ///< It has the stop tokens, but no seed yet.
  std::shared_ptr<PromptTools> tools{};

  /// Returns the places in a row that a prompt takes with its longest answer, whose last token is only a
  /// target. An answer ends where the model's positions do.
  [[nodiscard]] Index needed_length(const PromptRecord& prompt) const;
};

/// The model's answers to one batch of prompts.
struct Answers {
  std::vector<Index> prompts{};  ///< The place of each prompt in the source.
  /// They are ordered by prompt, and `Completion::prompt` is a place in `prompts`.
  std::vector<megatrain::Completion> completions{};
  double seconds = 0;  ///< Generating took so long.

  /// Returns the tokens of all completions, with their stop tokens.
  [[nodiscard]] Index new_tokens() const;
};

/// Returns the completions' mean length, and the share that did not reach a stop token.
Figures length_figures(const Answers& answers);

/// An objective derives from this, and adds its `step` and its `evaluate`. --batch-size counts prompts.
class PromptData : public Data {
 public:
  [[nodiscard]] const megatrain::DatasetOptions& options() const final { return options_; }
  [[nodiscard]] const megatrain::DatasetSummary& summary() const final { return summary_; }
  [[nodiscard]] std::vector<std::string> describe() const override;
  [[nodiscard]] Notes notes_on_evaluation() const override;
  [[nodiscard]] std::vector<Token> first_tokens() const final;
  [[nodiscard]] Index most_sequences(Index steps) const final;
  [[nodiscard]] megatrain::BatchMakeup makeup() const final;
  [[nodiscard]] std::optional<megatrain::GenerationOptions> generation() const final;
  void begin(const RunStart& start) override { stop_ = start.stop; }

 protected:
  /// Throws if the sequence length leaves a prompt no room for an answer.
  explicit PromptData(const DataSource& source);

  [[nodiscard]] const PromptSource& prompt_source() const { return *source_; }
  [[nodiscard]] const std::vector<Index>& prompt_numbers() const { return order_.numbers(); }
  [[nodiscard]] const PromptRecord& prompt_of(const Answers& answers,
                                              const megatrain::Completion& completion) const;

  /// Answers the prompts of batch `number`, counted from 1. The noise is a function of the seed and that
  /// number, so a resumed run draws the same answers. This and the next throw `WorkAbandoned` if a stop is
  /// requested.
  [[nodiscard]] Answers answer_batch(Index number, Engine& engine) const;
  /// These batches count from 0. Every evaluation has the same noise, so that only the weights tell two
  /// apart.
  [[nodiscard]] Answers answer_evaluation_batch(Index index, Engine& engine) const;
  [[nodiscard]] Index evaluation_batches() const { return order_.evaluation_batches(); }

  /// Puts each completion behind its prompt. The targets are the completion's tokens.
  [[nodiscard]] PackedSamples pack(const Answers& answers) const;

 private:
  [[nodiscard]] std::uint64_t whole_fingerprint() const final;
  [[nodiscard]] Answers answer(std::vector<Index> numbers, const std::vector<Index>& next_numbers,
                               megatrain::Random noise, Index first_key, Engine& engine,
                               const StopRequest* stop) const;
  [[nodiscard]] Index length_in_row(const PromptRecord& prompt) const;
  [[nodiscard]] Index most_answers() const;

  std::shared_ptr<const PromptSource> source_;
  megatrain::DatasetOptions options_;
  megatrain::PromptOrder order_;
  const StopRequest* stop_ = nullptr;
  // Its tokens and its targets are those of one longest answer to each prompt.
  megatrain::DatasetSummary summary_;
};

}  // namespace command
