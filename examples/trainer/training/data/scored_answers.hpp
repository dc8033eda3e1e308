// Answers together with their texts and rewards, and what a run reports of them.
#pragma once

#include <string>
#include <vector>

#include "training/data/prompt_data.hpp"
#include "training/data/reward_functions.hpp"

namespace command {

/// Gathers the rewards of one or more batches, for the metrics of a step or of an evaluation.
class RewardSums {
 public:
  /// Each `group_size` completions in a row answer one prompt. `names` are those of the reward functions.
  RewardSums(Words names, Index group_size);

  void add(const Answers& answers, const RewardTable& table);

  /// Returns the mean of the completions' total rewards, or NaN if none has any.
  [[nodiscard]] double mean_reward() const;
  [[nodiscard]] Index new_tokens() const { return all_.new_tokens(); }
  [[nodiscard]] Figures figures() const;

 private:
  Words names_;
  Index group_size_;
  Answers all_;
  RewardTable table_;
};

/// Decodes the completions, and has the run's reward functions score them.
struct ScoredAnswers {
  /// `columns` are the fields of the records that the functions get. Throws `RewardFailure`.
  ScoredAnswers(Answers drawn, const PromptSource& source, const Words& columns);

  /// Returns a line of JSON for each completion, as completions.jsonl has them.
  [[nodiscard]] std::string log_lines(Index step, const PromptSource& source,
                                      const std::vector<double>& advantages) const;

  Answers answers;
  std::vector<std::string> texts;
  RewardTable rewards;
};

}  // namespace command
