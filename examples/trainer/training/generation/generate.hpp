// Has an engine answer some prompts, within the model's positions.
#pragma once

#include <functional>
#include <vector>

#include "training/engine/engine.hpp"
#include "training/events/listener.hpp"
#include "training/events/stop_request.hpp"
#include "training/generation/prompts.hpp"

namespace command {

/// Returns the work for which an engine is planned if it is to draw so many `samples` of each prompt.
megatrain::GenerationOptions generation_options(const Prompts& prompts, Index samples, Index max_new_tokens,
                                                const ModelSource& model);

/// Returns `work` with room for the images of these prompts too. The mean number of image tokens stays that
/// of `work`, unless that has no images.
megatrain::GenerationOptions with_images_of(megatrain::GenerationOptions work, const Prompts& prompts);

/// Returns the request for one prompt, whose completions end where the model's positions do. `number` keys
/// its noise. The prompt must have passed `require_room`. Its images get their pixels from `pixels_of`.
megatrain::Prompt request_for(const PromptRecord& prompt, Index number, Index samples, Index max_new_tokens,
                              const ModelSource& model);

/// Returns the `fetch_pixels` of a call that asks for the prompts at these `places`, or without those for all
/// in their order. It decodes a bounded number of pictures ahead. `prompts` must outlive it.
std::function<void(Index, std::vector<megatrain::Image>&)> pixels_of(const Prompts& prompts,
                                                                     std::vector<Index> places = {});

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
