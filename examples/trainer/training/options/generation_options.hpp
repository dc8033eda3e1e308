// The options for generating text. docs/generation.md gives the meaning of each.
#pragma once

#include <optional>
#include <string>

#include "training/support/text.hpp"

namespace command {

class OptionSet;

/// How each token is chosen. The default of an empty member depends on what the text is generated for.
struct SamplingOptions {
  std::optional<Index> max_new_tokens{};
  std::optional<double> temperature{};
  std::optional<Index> top_k{};
  std::optional<double> top_p{};
  std::optional<double> min_p{};
  std::optional<double> repetition_penalty{};

  bool operator==(const SamplingOptions&) const = default;
};

/// What `megatrain generate` is to answer, besides the files of --data.
struct PromptOptions {
  std::string text{};  ///< --prompt.
  Words images{};      ///< The files of --image.
  std::string system{};
  bool raw = false;
  Index samples = 1;
  bool ignore_eos = false;
};

/// What stands in for the prompts in `megatrain plan generate`, if they are not at hand.
struct AssumedPromptOptions {
  std::optional<Index> count{};         ///< --prompts.
  std::optional<Index> tokens{};        ///< --prompt-tokens.
  std::optional<Index> image_tokens{};  ///< --image-tokens, which a plan of training takes too.
};

/// Where `megatrain generate` writes its lines of JSON, and its figures.
struct GeneratedFileOptions {
  std::string file{};  ///< --out.
  bool resume = false;
  bool allow_changes = false;
  std::string summary{};
};

/// The choices for generating that the user takes out of the planner's hands.
struct DecoderOptions {
  std::optional<Index> batch_size{};
  std::optional<Index> cache_tokens{};
  std::optional<Index> pass_tokens{};
  bool stream_weights = false;
  bool no_graphs = false;
};

void declare_sampling_section(OptionSet& set, SamplingOptions& sampling);
void declare_decoder_section(OptionSet& set, DecoderOptions& decoder);

}  // namespace command
