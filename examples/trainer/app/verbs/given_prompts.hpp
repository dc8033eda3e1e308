// Reads the prompts that the options of `megatrain generate` give.
#pragma once

#include "training/generation/prompt_tokenizer.hpp"
#include "training/options/options.hpp"

namespace command {

/// Returns whether there is a --prompt or any --data.
bool has_given_prompts(const Options& options);

/// Returns the prompt of --prompt, or those of the files of --data.
Prompts read_given_prompts(const Options& options, PromptTokenizer& tokenizer, Listener& listener);

}  // namespace command
