// Batches of samples that a caller holds in memory, and losses that the caller computes on them.
#pragma once

#include <functional>
#include <vector>

#include "megatrain/core/batch.hpp"

namespace command {

using megatrain::Index;

/// One sample. Its inputs and its targets have the same length, which is at least 1.
struct TokenSample {
  std::vector<megatrain::Token> inputs{};
  std::vector<megatrain::Token> targets{};  ///< What to predict at each input, or `megatrain::no_target`.
  std::vector<megatrain::Image> images{};   ///< Their tokens are counted from the sample's first.
};

/// The images of each of some prompts, with their pixels.
using PromptImages = std::vector<std::vector<megatrain::Image>>;

struct SampleLoss {
  double loss = 0;
  std::vector<double> slopes{};  ///< The derivative of the loss by each log-probability that it was given.
};

/// A function of the log-probabilities of all targets, sample after sample.
using SampleObjective = std::function<SampleLoss(const std::vector<float>&)>;

/// Packs samples into as few rows as it can find, and remembers where their targets have gone. It never takes
/// more rows than there are samples.
///
///     PackedSamples packed(samples, 512);
///     const std::vector<float> of_tokens = engine.run(calls::ScoreTokens{packed.take_batch(0,
///     packed.rows())}); const std::vector<float> of_targets = packed.gather(of_tokens);
class PackedSamples {
 public:
  /// Throws `InvalidArgument` if there are no samples, or if one is empty or longer than `seq_len`.
  PackedSamples(std::vector<TokenSample> samples, Index seq_len);

  [[nodiscard]] Index rows() const { return std::ssize(filled_); }
  /// Returns `count` rows, from `first` on. It gives their pixels away, so each row can be taken only once.
  [[nodiscard]] megatrain::Batch take_batch(Index first, Index count);

  /// Takes a value for each token of all rows, and returns those of the targets, sample after sample.
  [[nodiscard]] std::vector<float> gather(const std::vector<float>& of_tokens) const;
  /// Does the reverse. Tokens without a target get 0.
  [[nodiscard]] std::vector<double> scatter(const std::vector<double>& of_targets) const;

 private:
  void place(TokenSample& sample, Index start);

  Index seq_len_;
  std::vector<Index> filled_;  // The tokens of samples in each row. The rest of a row is padding.
  std::vector<megatrain::Token> tokens_;
  std::vector<megatrain::Token> targets_;
  std::vector<megatrain::Token> positions_;
  std::vector<megatrain::Image> images_;  // They are in the order of their tokens.
  std::vector<Index> target_places_;      // For each target, sample after sample, its place among the tokens.
};

}  // namespace command
