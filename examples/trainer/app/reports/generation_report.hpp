// Describes what `megatrain generate` is about to do, and what it has done.
#pragma once

#include <string>

#include "app/reports/json_line.hpp"
#include "training/generation/generate.hpp"
#include "training/generation/sampling.hpp"
#include "training/workload/workload.hpp"

namespace command {

// These return whole lines.

/// `count` is the number of prompts, which in a plan may be more than stand in for them.
std::string describe_prompts(const Prompts& prompts, Index count, Index samples);
std::string describe_sampling(const AnswerSettings& settings);
/// Describes the batch, the cache, where the weights are, and the predicted speed.
std::string describe_generation_plan(const Workload& workload, const megatrain::GenerationForecast& forecast);
std::string describe_generated(const Generated& generated);
/// Says how many completions were cut off, and where. It returns an empty text if none was.
std::string describe_cuts(const Generated& generated, Index max_new_tokens);

/// Returns the start of a generated text, on one line and without a line break.
std::string excerpt_of_text(const std::string& generated);

/// Returns a status for a terminal's last line, without a line break.
std::string generation_status(const megatrain::GenerationProgress& progress, double seconds);

/// Returns the plan for generating, as `plan --json` and --summary have it.
OrderedJson generation_plan_json(const megatrain::GenerationForecast& planned);

/// The figures of --summary that `Generated` lacks.
struct GenerationCosts {
  Index prompts = 0;
  Index prompt_tokens = 0;
  double start_up_seconds = 0;
  Usage usage{};
};

/// Returns the content of --summary. `forecast` must have a plan for generating.
std::string generation_summary_json(const Generated& generated, const GenerationCosts& costs,
                                    const megatrain::Forecast& forecast);

}  // namespace command
