// The user's reward functions, which are Python. python/megatrain/rewards/judge.py is the other side.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <vector>

#include "megatrain/engine/generation/prompts.hpp"
#include "training/data/tally.hpp"
#include "training/generation/prompts.hpp"
#include "training/options/options.hpp"
#include "training/support/json_process.hpp"

namespace command {

/// The rewards have failed, or teach nothing. No weight was harmed, and the user may mend them and resume.
struct RewardFailure : megatrain::Error {
  using Error::Error;
};

/// The completions of one prompt, with their texts.
struct GroupToScore {
  const PromptRecord* prompt = nullptr;
  std::span<const megatrain::Completion> completions{};
  std::span<const std::string> texts{};
};

/// What the functions have given the completions of some groups. NaN stands for Python's None.
struct RewardTable {
  std::vector<std::vector<double>> by_function{};
  /// For each completion, the weighted sum of the rewards that it has. It is NaN if it has none.
  std::vector<double> totals{};
  Figures metrics{};  ///< The functions have passed these to `log_metric`.
  /// The functions have passed these to `log_extra`. It is a JSON object, with a list under each name.
  std::string extras{};
};

/// Owns the one process in which a run's rewards live, so their files are run once, and keep their variables.
/// Rewards that a Python program has passed as functions are called in that program instead.
class RewardFunctions {
 public:
  /// Loads the functions. Throws `UsageError` if one cannot be found, or if its file raises an exception.
  explicit RewardFunctions(const ObjectiveOptions& options);
  RewardFunctions(const RewardFunctions&) = delete;
  RewardFunctions& operator=(const RewardFunctions&) = delete;
  ~RewardFunctions();

  [[nodiscard]] const Words& names() const { return names_; }
  /// Returns the functions' names with a hash of their code.
  [[nodiscard]] std::string describe_code() const;

  /// Throws `UsageError` if a function needs a column that is not among these. Messages name the `data`.
  void require_columns(const Words& columns, const std::string& data);

  /// Calls each function once, with all completions. Throws `RewardFailure`.
  RewardTable score(const std::vector<GroupToScore>& groups, const Words& columns);

  // The functions can read these two in their `trainer_state`.
  void set_steps(Index steps) { steps_ = steps; }
  void set_steps_taken(Index steps) { steps_taken_ = steps; }

 private:
  nlohmann::json ask(const nlohmann::json& request, const std::string& task);

  ObjectiveOptions::AskCaller ask_caller_;
  std::unique_ptr<JsonProcess> process_;  // It is null if the caller has the functions.
  Words names_;
  std::string code_;
  std::vector<double> weights_;
  Index steps_ = 0;
  Index steps_taken_ = 0;
};

}  // namespace command
