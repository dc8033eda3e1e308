// The chat in the terminal, which `megatrain generate` holds if it is given no prompts.
#pragma once

#include "training/events/stop_request.hpp"
#include "training/run/generator.hpp"

namespace command {

/// Starts `generator`, and answers each line of standard input until that ends.
void hold_chat(Generator& generator, const PromptOptions& options, StopRequest& stop);

}  // namespace command
