// Has an engine answer some prompts, within the model's positions.
#pragma once

#include <vector>

#include "training/engine/engine.hpp"
#include "training/events/listener.hpp"
#include "training/events/stop_request.hpp"
#include "training/generation/prompts.hpp"

namespace command {

/// Returns the work for which an engine is planned if it is to draw so many `samples` of each prompt.
megatrain::GenerationOptions generation_options(const Prompts& prompts, Index samples, Index max_new_tokens,
                                                const ModelSource& model);

/// Returns the request for one prompt, whose completions end where the model's positions do. `number` keys
/// its noise. The prompt must have passed `require_room`.
megatrain::Prompt request_for(const PromptRecord& prompt, Index number, Index samples, Index max_new_tokens,
                              const ModelSource& model);

struct Generated {
  /// They are ordered by prompt, and then by sample. Some are unfinished if a stop was requested.
  std::vector<megatrain::Completion> completions{};
  megatrain::GenerationProgress progress{};
  double seconds = 0;

  [[nodiscard]] bool is_whole() const;
};

/// Runs `call`, reports its progress to the listener, and ends it early if a stop is requested. The call's
/// own `on_progress` is not used.
Generated run_generation(Engine& engine, calls::Generate call, Listener& listener, const StopRequest& stop);

}  // namespace command
