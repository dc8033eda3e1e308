// What GRPO knows of one batch of answers, from when they are scored until the last update on them.
#pragma once

#include <string>
#include <vector>

#include "training/data/prompt_data.hpp"

namespace command {

/// A checkpoint between two updates on the same answers has this as a file, which docs/formats.md describes.
/// The weights that drew those answers are gone by then, so nothing else could give them again.
struct GrpoRound {
  /// Names the batch and all settings that the rest depends on. A resume that has changed any draws new
  /// answers.
  std::string key{};
  Answers answers{};                 ///< They may lack the completions that add nothing to the loss.
  std::vector<double> advantages{};  ///< One for each of those completions.
  Index targets = 0;                 ///< The tokens of all completions that were drawn.
  Figures figures{};                 ///< These describe all completions too.
  // Both lists have a value for each token of the completions. They are empty before the first update.
  std::vector<float> old_log_probabilities{};
  std::vector<float> reference_log_probabilities{};

  [[nodiscard]] std::string to_json() const;
  /// Throws `InvalidArgument` if the text is not what `to_json` writes.
  static GrpoRound from_json(const std::string& json);
};

}  // namespace command
