// The lines of JSON in which completions are written: a prompt's record, with four more fields.
#pragma once

#include <string>

#include "megatrain/engine/generation/prompts.hpp"
#include "training/generation/prompts.hpp"
#include "training/support/text.hpp"

namespace command {

/// Returns the names of the fields that a line adds to its record.
Words completion_fields();

/// Returns what every line of this prompt begins with, whatever its completion.
std::string start_of_line(const PromptRecord& prompt);

/// Returns the last three fields of a line, without braces.
std::string token_fields_of(const megatrain::Completion& completion);

/// Returns a whole line, with its line break. `text` is what the completion's tokens decode to.
std::string completion_line(const PromptRecord& prompt, const megatrain::Completion& completion,
                            const std::string& text);

}  // namespace command
