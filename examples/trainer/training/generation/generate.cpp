#include "training/generation/generate.hpp"

#include <algorithm>
#include <utility>

#include "training/support/stopwatch.hpp"

namespace command {

megatrain::GenerationOptions generation_options(const Prompts& prompts, Index samples, Index max_new_tokens,
                                                const ModelSource& model) {
  const Index count = std::max<Index>(std::ssize(prompts.all), 1);
  Index tokens = 0;
  for (const PromptRecord& prompt : prompts.all) tokens += std::ssize(prompt.tokens);
  const Index mean_length = std::max<Index>((tokens + count - 1) / count, 1);
  const Index longest = std::min(prompts.longest() + max_new_tokens, model.shape().longest_sequence());
  return {.sequences = count * samples,
          .prompt_tokens = mean_length,
          .new_tokens = std::min(max_new_tokens, std::max<Index>(longest - mean_length, 1)),
          .longest = longest,
          .samples_per_prompt = samples};
}

megatrain::Prompt request_for(const PromptRecord& prompt, Index number, Index samples, Index max_new_tokens,
                              const ModelSource& model) {
  const Index room = model.shape().longest_sequence() - std::ssize(prompt.tokens);
  return {.tokens = prompt.tokens,
          .max_new_tokens = std::min(max_new_tokens, room),
          .samples = samples,
          .number = number};
}

bool Generated::is_whole() const {
  return std::ranges::none_of(completions, [](const megatrain::Completion& completion) {
    return completion.finish_reason == megatrain::FinishReason::unfinished;
  });
}

Generated run_generation(Engine& engine, calls::Generate call, Listener& listener, const StopRequest& stop) {
  const ScopedTask reports_end(listener, "");
  const Stopwatch clock;
  Generated generated;
  call.callbacks.on_progress = [&](const megatrain::GenerationProgress& progress) {
    generated.progress = progress;
    listener.on_generation_progress(progress, clock.seconds());
    return !stop.is_requested();
  };
  generated.completions = engine.run(std::move(call));
  generated.seconds = clock.seconds();
  return generated;
}

}  // namespace command
