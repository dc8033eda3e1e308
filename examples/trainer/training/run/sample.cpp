#include "training/run/sample.hpp"

#include <algorithm>
#include <cstddef>
#include <vector>

#include "training/support/stopwatch.hpp"

namespace command {
namespace {

constexpr Index sample_prompt_bytes = 16;
constexpr Index most_sampled_bytes = 240;
constexpr double most_sampling_seconds = 3;
constexpr double sampling_temperature = 0.7;

}  // namespace

std::optional<ByteSample> sample_bytes(TrainingRun& run, double step_seconds) {
  const Workload& workload = run.spec().workload;
  // A training step costs at least as much as three forward passes for each of its sequences.
  const double pass_seconds = step_seconds / static_cast<double>(3 * workload.batch.batch_size);
  if (pass_seconds > most_sampling_seconds) return std::nullopt;

  const Index prompt = std::min(sample_prompt_bytes, workload.batch.seq_len);
  std::vector<megatrain::Token> tokens = run.data().training->first_tokens();
  tokens.resize(static_cast<std::size_t>(prompt));

  // The model has learnt no position beyond the run's length. So whenever the text reaches that, it goes on
  // from its own second half.
  const Index window = std::clamp<Index>(workload.batch.seq_len, 2, prompt + most_sampled_bytes);
  const Stopwatch clock;
  const auto has_time = [&] { return clock.seconds() < most_sampling_seconds; };
  for (Index drawn = 0; drawn < most_sampled_bytes && has_time(); drawn = std::ssize(tokens) - prompt) {
    const Index context = std::ssize(tokens) < window ? std::ssize(tokens) : window / 2;
    const megatrain::Prompt request{.tokens = {tokens.end() - context, tokens.end()},
                                    .max_new_tokens = std::min(window - context, most_sampled_bytes - drawn),
                                    .number = drawn};
    const std::vector<megatrain::Completion> completions = run.engine().run(calls::Generate{
        .prompts = {request},
        .sampling = {.temperature = sampling_temperature,
                     .seed = workload.seed,
                     .vocabulary = std::min<Index>(256, workload.model->shape().vocabulary)},
        .callbacks = {.on_progress = [&](const megatrain::GenerationProgress&) { return has_time(); }},
        // The engine may be planned for --sample-prompts, whose sequences can be shorter than this one.
        .work = megatrain::GenerationOptions{
            .sequences = 1, .prompt_tokens = context, .new_tokens = request.max_new_tokens}});
    tokens.insert(tokens.end(), completions.front().tokens.begin(), completions.front().tokens.end());
  }
  return ByteSample{.prompt = std::string(tokens.begin(), tokens.begin() + prompt),
                    .continuation = std::string(tokens.begin() + prompt, tokens.end())};
}

}  // namespace command
